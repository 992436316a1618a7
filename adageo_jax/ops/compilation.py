"""Defines which functions compile to separate XLA executables.

A `CompiledFunction` is one XLA executable when Python calls it, and is inlined when another traced
function calls it. Code that only passes arrays between such functions can therefore run as many
small executables, as one large executable, or on shapes alone under `record_calls`.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from adageo_jax.ops.target import Target, get_compilation_target

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


@dataclasses.dataclass
class RecordedCall:
    """One executable, and the number of times that the recorded code would run it."""

    name: str
    key: Any  # equal for calls of the same executable
    traced: jax.stages.Traced
    call_count: int = 0


CallHandler = Callable[[Any, tuple[Any, ...]], Any]  # takes a jitted function and its arguments

_call_handler = contextvars.ContextVar[CallHandler | None]("call_handler", default=None)


@contextlib.contextmanager
def patch_calls(handler: CallHandler) -> Iterator[None]:
    """In this thread, `handler` replaces each call of an executable."""
    token = _call_handler.set(handler)
    try:
        yield
    finally:
        _call_handler.reset(token)


@contextlib.contextmanager
def record_calls(sharding: jax.sharding.Sharding | None = None) -> Iterator[list[RecordedCall]]:
    """Traces compiled functions without running them, and yields the list of distinct calls."""
    calls, calls_by_key = list[RecordedCall](), dict[Any, RecordedCall]()

    def to_abstract(leaf: Any) -> Any:
        if not hasattr(leaf, "dtype"):  # a static argument
            return leaf
        weak_type = getattr(leaf, "weak_type", False)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak_type)

    def record_call(jitted: Any, arguments: tuple[Any, ...]) -> Any:
        leaves, structure = jax.tree.flatten(jax.tree.map(to_abstract, arguments))
        if (key := (jitted, structure, *leaves)) not in calls_by_key:
            traced = jitted.trace(*jax.tree.unflatten(structure, leaves))
            calls_by_key[key] = RecordedCall(jitted.__name__, key, traced)
            calls.append(calls_by_key[key])
        calls_by_key[key].call_count += 1
        return calls_by_key[key].traced.out_info

    with patch_calls(record_call):
        yield calls


class CompiledFunction:
    """A jitted function with positional arguments only. See `compile_function` for the options."""

    def __init__(
        self, function: Callable[..., Any], by_layer_on_cpu: bool, autotune: bool, **jit_kwargs: Any
    ) -> None:
        functools.update_wrapper(self, function)
        self.function, self._by_layer_on_cpu, self._autotune = function, by_layer_on_cpu, autotune
        self._jit = functools.partial(jax.jit, function, **jit_kwargs)
        self._nested = self._jit()  # XLA accepts compiler options only at the top level
        self._top_level: dict[Target, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        if get_opaque_trace_state() != _TOP_LEVEL:
            return self._nested(*arguments)
        target = get_compilation_target()
        if self._by_layer_on_cpu and target.platform == "cpu":
            return self.function(*arguments)
        if target not in self._top_level:
            options = target.get_inference_options(self._autotune)
            self._top_level[target] = self._jit(compiler_options=options)
        if handler := _call_handler.get():
            return handler(self._top_level[target], arguments)
        return self._top_level[target](*arguments)


def compile_function(
    static: Sequence[str] = (),
    donated: Sequence[str] = (),
    by_layer_on_cpu: bool = False,
    autotune: bool = False,
) -> Callable[[Callable[..., Any]], CompiledFunction]:
    """`static` and `donated` name parameters. Convolutions need `autotune` on a GPU.

    With `by_layer_on_cpu`, a CPU runs the function in Python, so that its layers share executables
    and compile once. On an accelerator, the per-layer dispatch overhead would be too high.
    """
    jit_kwargs = {"static_argnames": tuple(static), "donate_argnames": tuple(donated)}
    return lambda function: CompiledFunction(function, by_layer_on_cpu, autotune, **jit_kwargs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatModule:
    """A module's parameters as a tuple. Flattening a module in Python at every call is slow."""

    parameters: tuple[Any, ...]
    structure: Any = dataclasses.field(metadata={"static": True})

    def to_module(self) -> Any:
        return self.structure.unflatten(self.parameters)


def flatten_module(module: Any) -> FlatModule:
    parameters, structure = jax.tree.flatten(module)
    return FlatModule(tuple(parameters), _deduplicate_structure(structure))


@functools.cache
def _deduplicate_structure(structure: Any) -> Any:
    """Interns `structure`: jit compares by identity in O(1), but by equality node by node."""
    return structure
