"""Basic layers. Each computes in the dtype of its input, regardless of its weights' dtype."""

import functools
import math

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Shaped

from adageo_jax.ops.linear_algebra import compute_einsum, convolve, matmul
from adageo_jax.ops.quantization import QuantizedMatrix
from adageo_jax.ops.target import get_compilation_target

PROJECTED = "projected"  # the name under which rematerialisation may save a matmul's result


def create_normal_parameter(rngs: nnx.Rngs, shape: tuple[int, ...], std: float = 0.02) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape))


def create_kernel_parameter(rngs: nnx.Rngs, shape: tuple[int, ...]) -> nnx.Param:
    """Variance-preserving (fan-in) initialization. The last axis of `shape` is the output."""
    return create_normal_parameter(rngs, shape, math.prod(shape[:-1]) ** -0.5)


def create_constant_parameter(shape: int | tuple[int, ...], value: float) -> nnx.Param:
    return nnx.Param(jnp.full(shape, value, jnp.float32))


@functools.partial(jax.jit, static_argnums=1)
def apply_gelu(x: Array, approximate: bool = False) -> Array:
    if approximate and get_compilation_target().cuda_generation:
        return jax.nn.gelu(x)  # XLA fuses GELU into the matmul's float32 epilogue
    x_float32 = x.astype(jnp.float32)
    if approximate:
        return jax.nn.gelu(x_float32).astype(x.dtype)
    # `jax.nn.gelu` goes through erfc, which is several times slower than erf.
    return (0.5 * x_float32 * (1 + jax.lax.erf(x_float32 * 0.5**0.5))).astype(x.dtype)


class Linear(nnx.Module):
    """Contracts the last axis, or the last few if `inputs` is a shape."""

    def __init__(
        self, inputs: int | tuple[int, ...], outputs: int, rngs: nnx.Rngs, bias: bool = True
    ) -> None:
        input_shape = inputs if isinstance(inputs, tuple) else (inputs,)
        self.kernel = create_kernel_parameter(rngs, (*input_shape, outputs))
        self.bias = create_constant_parameter(outputs, 0) if bias else None

    def __call__(self, x: Float[Array, "..."]) -> Float[Array, "... outputs"]:
        matrix = self.kernel.get_value()
        y = matrix.project(x) if isinstance(matrix, QuantizedMatrix) else project(x, matrix)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


def project(
    x: Float[Array, "..."], matrix: Shaped[Array, "*inputs outputs"]
) -> Float[Array, "... outputs"]:
    """Contracts the last axes of `x` with all axes of `matrix` but the last."""
    *inputs, outputs = matrix.shape
    y = matmul(x.reshape(-1, math.prod(inputs)), matrix.reshape(-1, outputs))
    return checkpoint_name(y.reshape(*x.shape[: -len(inputs)], outputs), PROJECTED)


class Conv3x3(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, rngs: nnx.Rngs, stride: int = 1, bias: bool = True
    ) -> None:
        self.kernel = create_kernel_parameter(rngs, (3, 3, inputs, outputs))
        self.bias = create_constant_parameter(outputs, 0) if bias else None
        self.stride = stride

    def __call__(self, x: Float[Array, "rows columns inputs"]) -> Float[Array, "_ _ outputs"]:
        y = convolve(x, self.kernel[...], self.stride)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Upsample(nnx.Module):
    """A transposed convolution whose stride equals its size, which is one matmul."""

    def __init__(self, width: int, factor: int, rngs: nnx.Rngs) -> None:
        self.kernel = create_kernel_parameter(rngs, (width, factor, factor, width))
        self.bias = create_constant_parameter(width, 0)

    def __call__(self, x: Float[Array, "rows columns width"]) -> Float[Array, "_ _ width"]:
        blocks = compute_einsum("rci,iyxo->rcyxo", x, self.kernel[...])
        return rearrange(blocks + self.bias[...].astype(x.dtype), "r c y x o -> (r y) (c x) o")


class Mlp(nnx.Module):
    def __init__(
        self, inputs: int, hidden: int, outputs: int, rngs: nnx.Rngs, tanh_gelu: bool = False
    ) -> None:
        self.up = Linear(inputs, hidden, rngs)
        self.down = Linear(hidden, outputs, rngs)
        self.tanh_gelu = tanh_gelu

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return self.down(apply_gelu(self.up(x), self.tanh_gelu))


@functools.partial(jax.jit, static_argnums=1)
def standardize(x: Float[Array, "... width"], epsilon: float) -> Float[Array, "... width"]:
    """Normalizes the last axis to zero mean and unit variance, in float32."""
    x_float32 = x.astype(jnp.float32)
    return normalize_rms(x_float32 - x_float32.mean(-1, keepdims=True), epsilon)


@functools.partial(jax.jit, static_argnums=1)
def normalize_rms(x: Float[Array, "... width"], epsilon: float) -> Float[Array, "... width"]:
    """Normalizes the last axis to unit root mean square, in float32."""
    x_float32 = x.astype(jnp.float32)
    return x_float32 * jax.lax.rsqrt(jnp.square(x_float32).mean(-1, keepdims=True) + epsilon)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.scale = create_constant_parameter(width, 1)
        self.bias = create_constant_parameter(width, 0)
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return (standardize(x, self.epsilon) * self.scale[...] + self.bias[...]).astype(x.dtype)


class RMSNorm(nnx.Module):
    """Qwen3.5's zero-centred RMSNorm, whose gain is `1 + scale`."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.scale = create_constant_parameter(width, 0)
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        gain = 1 + self.scale[...].astype(jnp.float32)
        return (normalize_rms(x, self.epsilon) * gain).astype(x.dtype)
