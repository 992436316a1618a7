"""Matmuls and convolutions, in the precision of their activations."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from adageo_jax.ops.target import get_compilation_target

_BAND_PIXELS = 1200  # pixels convolved at once, so that their input windows fit in the CPU cache


def get_matmul_precision(dtype: DTypeLike) -> jax.lax.Precision:
    """At default precision, accelerators round float32 operands to TF32 or bfloat16."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT


def compute_einsum(spec: str, x: Array, other: ArrayLike, out: DTypeLike | None = None) -> Array:
    """An einsum in the dtype of `x`, accumulated in float32. The output dtype is `out` or `x`'s."""
    out = out or x.dtype
    # XLA uses the CPU's bfloat16 instructions only when the result is float32.
    accumulator_dtype = jnp.float32 if get_compilation_target().platform == "cpu" else out
    other, precision = jnp.asarray(other, x.dtype), get_matmul_precision(x.dtype)
    y = jnp.einsum(spec, x, other, precision=precision, preferred_element_type=accumulator_dtype)
    return y.astype(out)


@functools.partial(jax.jit, static_argnums=2)
def matmul(
    x: Float[Array, "*lead rows inner"],
    other: Float[ArrayLike, "*lead inner columns"],
    out: DTypeLike | None = None,
) -> Float[Array, "*lead rows columns"]:
    """`compute_einsum` for matrices, with a fast custom bfloat16 gradient on a CPU."""
    target = get_compilation_target()
    if x.dtype == jnp.bfloat16 and target.platform == "cpu":
        return _cpu_matmul(x, jnp.asarray(other, x.dtype), out)
    is_mixed_precision = x.dtype == jnp.float32 and jnp.result_type(other) == jnp.bfloat16
    if is_mixed_precision and target.cuda_generation >= 8:
        return _compute_split_matmul(x, jnp.asarray(other)).astype(out or x.dtype)
    return _compute_matmul(x, other, out)


def _compute_split_matmul(x: Array, other: Array) -> Array:
    """A float32 `x` is exactly the sum of three bfloat16 terms, which tensor cores can multiply."""
    terms = []
    for _ in range(3):
        terms.append(jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x -= terms[-1]
    return _compute_matmul(jnp.stack(terms).astype(jnp.bfloat16), other, jnp.float32).sum(axis=0)


def _compute_matmul(x: Array, other: ArrayLike, out: DTypeLike | None) -> Array:
    return compute_einsum("...ri,...io->...ro", x, other, out)


def _compute_matmul_gradients(
    _: Any, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    """A bfloat16 VJP. By default `cotangent` is float32, and XLA upcasts a transposed `x`."""
    x, other = operands
    cotangent = cotangent.astype(x.dtype)
    x_transposed = with_layout_constraint(x.mT, Layout(tuple(range(x.ndim))))
    x_gradient = compute_einsum("...ro,...io->...ri", cotangent, other)
    return x_gradient, _compute_matmul(x_transposed, cotangent, None)


_cpu_matmul = jax.custom_vjp(_compute_matmul, nondiff_argnums=(2,))
_cpu_matmul.defvjp(
    lambda x, other, out: (_compute_matmul(x, other, out), (x, other)), _compute_matmul_gradients
)


@functools.partial(jax.jit, static_argnums=2)
def convolve(
    x: Float[Array, "rows columns inputs"],
    kernel: Float[Array, "size size inputs outputs"],
    stride: int,
) -> Float[Array, "new_rows new_columns outputs"]:
    """Pads both sides equally, as PyTorch does; "SAME" differs under a stride."""
    padding = kernel.shape[0] // 2
    if get_compilation_target().platform == "cpu" and x.dtype == jnp.bfloat16 and stride == 1:
        return _convolve_with_matmuls(jnp.pad(x, [(padding, padding)] * 2 + [(0, 0)]), kernel)
    return jax.lax.conv_general_dilated(
        x[None],
        kernel.astype(x.dtype),
        window_strides=(stride, stride),
        padding=[(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=get_matmul_precision(x.dtype),
    )[0]


def _convolve_with_matmuls(
    padded: Float[Array, "rows columns inputs"], kernel: Float[Array, "size size inputs outputs"]
) -> Float[Array, "new_rows new_columns outputs"]:
    """Uses im2col: XLA's CPU convolution runs in float32, at half the bfloat16 matmul speed."""
    size, _, _, outputs = kernel.shape
    rows, columns = (side - size + 1 for side in padded.shape[:2])
    band = max(n for n in range(1, 2 + _BAND_PIXELS // columns) if rows % n == 0)

    def convolve_band(first: Array) -> Array:
        part = jax.lax.dynamic_slice_in_dim(padded, first, band + size - 1)
        slices = [part[y : y + band, x : x + columns] for y, x in np.ndindex(size, size)]
        windows = jnp.concatenate(slices, -1)
        return compute_einsum("rci,io->rco", windows, kernel.reshape(-1, outputs))

    return jax.lax.map(convolve_band, np.arange(0, rows, band)).reshape(rows, columns, outputs)
