"""The gated delta rule, with the fastest kernel that the hardware and the shapes allow.

Token by token, with a state S of shape [value width, key width]:

    S <- exp(log_decay) * S
    S <- S + outer(strength * (value - S @ key), key)
    output = S @ query
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from adageo_jax.ops.gpu.mosaic import is_mosaic_supported
from adageo_jax.ops.gpu.mosaic_delta_rule import compute_mosaic_delta_rule
from adageo_jax.ops.gpu.xla_delta_rule import compute_xla_delta_rule
from adageo_jax.ops.kernel_selection import KernelSpec
from adageo_jax.ops.reference.delta_rule import OutputsAndStates, compute_reference_delta_rule
from adageo_jax.ops.target import get_compilation_target

KERNELS: dict[str, Callable[..., tuple[Array, Array]]] = {
    "mosaic": compute_mosaic_delta_rule,
    "xla": compute_xla_delta_rule,
    "reference": compute_reference_delta_rule,
}


def compute_gated_delta_rule(
    queries: Float[Array, "tokens key_heads key_width"],
    keys: Float[Array, "tokens key_heads key_width"],
    values: Float[Array, "tokens heads value_width"],
    log_decay: Float[Array, "tokens heads"],
    strength: Float[Array, "tokens heads"],
    state: Float[Array, "heads value_width key_width"],
    spans: tuple[int, ...],
    differentiable: bool = False,
) -> OutputsAndStates:
    """Returns the outputs, and the state after each of the `spans` that partition the tokens.

    Keys are scaled to length 1, and queries to length `key_width**-0.5`. Adjacent heads share a key
    head. A token with zero `log_decay` and zero `strength` leaves the state unchanged.
    """
    spec = DeltaRuleSpec(keys.shape[2], values.shape[2])
    kernel = "reference" if differentiable else spec.select_kernel(values.dtype)
    return KERNELS[kernel](queries, keys, values, log_decay, strength, state, spans)


@dataclasses.dataclass(frozen=True)
class DeltaRuleSpec(KernelSpec):
    key_width: int
    value_width: int

    def list_candidates(self, dtype: DTypeLike) -> list[str]:
        if dtype != jnp.bfloat16 or get_compilation_target().cuda_generation < 8:
            return []
        fits_registers = self.key_width in (64, 128) and self.value_width % 64 == 0
        return ["mosaic", "xla"] if is_mosaic_supported() and fits_registers else ["xla"]

    def run_on_check_inputs(self, kernel: str, *inputs: Any) -> tuple[Array, Array]:
        return KERNELS[kernel](*inputs, spans=(130, 70))

    def create_check_inputs(self) -> tuple[Any, ...]:
        rng = np.random.default_rng(0)
        queries, keys = rng.standard_normal((2, 200, 2, self.key_width))
        keys[100:] = keys[100] + 0.01 * keys[100:]  # nearly equal keys are the hardest case
        values = rng.standard_normal((200, 4, self.value_width))
        decay, strength = rng.random((2, 200, 4), np.float32)
        state = rng.standard_normal((4, self.value_width, self.key_width), np.float32)
        activations = (x.astype(jnp.bfloat16) for x in (queries, keys, values))
        return *activations, -0.05 * decay, strength, state
