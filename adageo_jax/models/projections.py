"""Linear layers that read the same input, which inference merges into one matmul.

A module lists their attribute names in `INPUT_PROJECTIONS`. Checkpoints and training keep them
separate.
"""

import itertools
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from adageo_jax.models.array_types import HiddenStates
from adageo_jax.models.layers import Linear
from adageo_jax.ops.quantization import concatenate_matrices, get_output_count


class MergedLinear(nnx.Module):
    def __init__(self, linears: list[Linear]) -> None:
        assert all(linear.bias is None for linear in linears)
        matrices = [linear.kernel.get_value() for linear in linears]
        self.split_indices = tuple(itertools.accumulate(map(get_output_count, matrices[:-1])))
        self.linear = nnx.clone(linears[0])
        self.linear.kernel.set_value(concatenate_matrices(matrices))

    def __call__(self, x: HiddenStates) -> list[Float[Array, "tokens _"]]:
        return jnp.split(self.linear(x), self.split_indices, axis=-1)


def apply_projections(module: Any, x: HiddenStates) -> list[Float[Array, "tokens _"]]:
    if hasattr(module, "merged_projections"):
        return [output for merged in module.merged_projections for output in merged(x)]
    return [getattr(module, name)(x) for name in module.INPUT_PROJECTIONS]


def merge_projections(module: Any) -> None:
    """Merges adjacent input projections of `module` that have the same quantization, in place."""
    linears = [getattr(module, name) for name in module.INPUT_PROJECTIONS]
    groups = itertools.groupby(linears, lambda linear: type(linear.kernel.get_value()))
    module.merged_projections = nnx.List(MergedLinear(list(group)) for _, group in groups)
    for name in module.INPUT_PROJECTIONS:
        delattr(module, name)
