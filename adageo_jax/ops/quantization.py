"""Matrices stored in 8 bits, with one scale for each output."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8

from adageo_jax.ops.linear_algebra import compute_einsum, matmul
from adageo_jax.ops.target import get_compilation_target

_FP8 = jnp.float8_e4m3fn


class Int8Matrix(NamedTuple):
    """Weight-only int8 quantization: activations and matmuls keep their dtype."""

    values: Int8[Array, "inputs outputs"]
    scales: Float[Array, " outputs"]

    def project(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        return (matmul(x, self.values) * self.scales).astype(x.dtype)


class Fp8Matrix(NamedTuple):
    """E4M3 matmuls. Activations are quantized at each call, with one scale for each token."""

    values: Float[Array, "outputs inputs"]  # cuBLAS needs the summed axis last in both operands
    scales: Float[Array, " outputs"]

    def project(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        rows, row_scales = _quantize_rows(x, _FP8)
        if get_compilation_target().cuda_generation:
            product = jnp.einsum("ti,oi->to", rows, self.values, preferred_element_type=x.dtype)
        else:  # bfloat16 represents every E4M3 value
            product = compute_einsum("ti,oi->to", rows.astype(jnp.bfloat16), self.values, x.dtype)
        return (product * row_scales[:, None] * self.scales).astype(x.dtype)


QuantizedMatrix = Int8Matrix | Fp8Matrix


def get_output_count(matrix: Float[Array, "inputs outputs"] | QuantizedMatrix) -> int:
    return len(matrix.scales) if isinstance(matrix, QuantizedMatrix) else matrix.shape[1]


@jax.jit
def concatenate_matrices(matrices: list[Any]) -> Any:
    """Concatenates matrices along the output axis. All must have the same quantization."""
    axis = 0 if isinstance(matrices[0], Fp8Matrix) else -1
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *matrices)


@jax.jit
def quantize_int8(matrix: Float[Array, "inputs outputs"]) -> Int8Matrix:
    values, scales = _quantize_rows(matrix.T, jnp.int8)
    return Int8Matrix(values.T, scales)


@jax.jit
def quantize_fp8(matrix: Float[Array, "inputs outputs"]) -> Fp8Matrix:
    return Fp8Matrix(*_quantize_rows(matrix.T, _FP8))


def _quantize_rows(
    x: Float[Array, "rows columns"], dtype: DTypeLike
) -> tuple[Array, Float[Array, " rows"]]:
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    max_value = float((jnp.iinfo if is_integer else jnp.finfo)(dtype).max)
    x = x.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(x).max(axis=1) / max_value, jnp.finfo(jnp.float32).tiny)
    values = x / scales[:, None]
    return (jnp.round(values) if is_integer else values).astype(dtype), scales
