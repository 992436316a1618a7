"""A custom signal or retention rule. Settings hold its code, and serialize only its label."""

import contextlib
import functools
import hashlib
import inspect
import re
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from adageo_jax.core.errors import AdaGeoError, InputError, RunError
from adageo_jax.core.plugin_sources import iterate_docstrings, read_imported_sources, read_source

LABEL_PATTERN = re.compile(r"\S+@[0-9a-f]{12}")
_SCALAR_TYPES = (bool, int, float, str, bytes, type(None))
# Class attributes that Python sets implicitly. The last two were added in Python 3.13.
_IMPLICIT_CLASS_ATTRIBUTES = ("__module__", "_abc_", "__firstlineno__", "__static_attributes__")


class Plugin:
    """The label is `name@digest`. A plug-in created from a label has no code, and cannot run."""

    def __init__(self, source: Callable[..., Any] | str) -> None:
        self._code = None if isinstance(source, str) else source
        self.label = source if isinstance(source, str) else _compute_label(source)

    @classmethod
    def from_value(cls, value: Any) -> "Plugin | None":
        if isinstance(value, cls):
            return value
        is_label = isinstance(value, str) and LABEL_PATTERN.fullmatch(value)
        return cls(value) if is_label or callable(value) else None

    @property
    def code(self) -> Any:
        if self._code is None:
            raise InputError(
                f"{self} is only the label of a plug-in, and a label imports nothing; "
                "give the config file that defines it"
            )
        return self._code

    @property
    def legacy_label(self) -> str:
        """Release 0.5.0's label, whose digest omits imported files and global arrays."""
        return _compute_label(self._code, covers_dependencies=False) if self._code else self.label

    @contextlib.contextmanager
    def wrap_errors(self, role: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a plug-in may raise any exception
            if isinstance(error, AdaGeoError) or "RESOURCE_EXHAUSTED" in str(error):
                raise
            filenames, location = _list_filenames(_iterate_dependencies(self._code)), ""
            for frame in traceback.extract_tb(error.__traceback__):
                if frame.filename in filenames:
                    location = f" at {frame.filename}:{frame.lineno}"
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise RunError(f"{role} ({self}) failed{location}: {cause}") from error

    def __repr__(self) -> str:
        return self.label

    def __hash__(self) -> int:
        return hash(self.label)

    def __eq__(self, other: object) -> bool:
        """Compares code by identity, because equal settings share compiled functions."""
        return isinstance(other, Plugin) and self.label == other.label and self._code is other._code


def _list_filenames(parts: Iterable[Any]) -> list[str]:
    return sorted({part.co_filename for part in parts if isinstance(part, types.CodeType)})


def _compute_label(code: Any, covers_dependencies: bool = True) -> str:
    digest, parts = hashlib.sha256(), list(_iterate_dependencies(code, covers_dependencies))
    sources = {filename: read_source(filename) for filename in _list_filenames(parts)}
    docstrings = dict(pair for source in sources.values() for pair in iterate_docstrings(source))
    if covers_dependencies:
        parts += read_imported_sources(list(sources))
    for part in parts:
        if isinstance(part, types.CodeType):
            source = sources[part.co_filename]
            part = (source, part.co_firstlineno) if source else (part.co_code, part.co_names)
        elif isinstance(part, str):
            part = docstrings.get(part, part)
        digest.update(repr(part).encode())
    function = code.func if isinstance(code, functools.partial) else code
    return f"{getattr(function, '__name__', type(function).__name__)}@{digest.hexdigest()[:12]}"


def _iterate_dependencies(root: Any, covers_global_arrays: bool = True) -> Iterator[Any]:
    """Yields the code objects and scalars that determine the behaviour of `root`."""
    pending_nodes, visited_nodes = [root], {}
    while pending_nodes:
        node = pending_nodes.pop()
        if isinstance(node, _SCALAR_TYPES):
            yield node
        elif id(node) not in visited_nodes:
            visited_nodes[id(node)] = node  # the reference prevents reuse of its id
            if isinstance(node, types.CodeType):
                yield node
            pending_nodes += _list_references(node, covers_global_arrays)


def _list_references(node: Any, covers_global_arrays: bool) -> list[Any]:
    if isinstance(node, types.CodeType):
        return [constant for constant in node.co_consts if isinstance(constant, _SCALAR_TYPES)]
    if isinstance(node, types.FunctionType):
        constants = []
        for value in map(node.__globals__.get, node.__code__.co_names):
            is_array = covers_global_arrays and hasattr(type(value), "tobytes")
            if is_array or isinstance(value, (*_SCALAR_TYPES, tuple)):
                constants.append(value)
        closure_values = list(inspect.getclosurevars(node).nonlocals.values())
        return [node.__code__, node.__defaults__, node.__kwdefaults__, *constants, *closure_values]
    if isinstance(node, type):
        if node.__module__.startswith(("adageo_jax.memory", "builtins", "jax", "numpy")):
            return [node.__name__]
        names = (name for name in vars(node) if not name.startswith(_IMPLICIT_CLASS_ATTRIBUTES))
        return [node.__bases__, {name: vars(node)[name] for name in names}]
    if isinstance(node, types.ModuleType):
        return [node.__name__]
    if isinstance(node, functools.partial):
        return [node.func, node.args, node.keywords]
    if isinstance(node, types.MethodType):
        return [node.__func__, node.__self__]
    if isinstance(node, property):
        return [node.fget]
    if isinstance(node, list | tuple | dict):
        return list(node.items() if isinstance(node, dict) else node)
    if isinstance(node, set | frozenset):
        return sorted(node, key=repr)
    if hasattr(node, "__wrapped__"):
        return [node.__wrapped__]
    if hasattr(node, "tobytes"):
        return [node.tobytes()]
    return [type(node), getattr(node, "__dict__", None)]
