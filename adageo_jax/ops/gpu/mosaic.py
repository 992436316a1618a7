"""Building blocks of the Mosaic GPU kernels for Hopper."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from adageo_jax.ops.buffers import ROW_ALIGNMENT
from adageo_jax.ops.target import get_compilation_target

Ref = Any  # a Pallas reference to global or shared memory

WARPGROUP_ROWS = 64  # the row count of one wgmma instruction
WGMMA = plgpu.Layout.WGMMA


def is_mosaic_supported() -> bool:
    """The kernels use Hopper's wgmma, and the Pallas API of JAX 0.11."""
    return get_compilation_target().cuda_generation == 9 and jax.__version_info__ >= (0, 11)


def create_compiler_params() -> Any:
    return plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)


def allocate_operand(shape: tuple[int, ...], dtype: DTypeLike = jnp.bfloat16) -> Any:
    """Allocates shared memory in the swizzled layout that wgmma reads."""
    tiling = plgpu.TilingTransform((ROW_ALIGNMENT, 64))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def transpose_ref(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def compute_matmul(left: Array | Ref, right: Ref) -> Float[Array, "rows columns"]:
    def accumulate(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(accumulate, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def add_matmul(
    addend: Float[Array, "rows columns"], left: Array | Ref, right: Ref
) -> Float[Array, "rows columns"]:
    """`addend + left @ right`, accumulated in the registers of `addend`."""
    accumulate = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, left, right))
    return accumulate(plgpu.ACC.init(addend))


def create_indices(shape: tuple[int, ...], axis: int) -> Int[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def load_vector(ref: Ref, axis: int) -> Float[Array, " size"]:
    """Loads values that vary along `axis` of a wgmma result."""
    return plgpu.load(ref, layout=WGMMA.reduce(1 - axis), optimized=False)


def broadcast_vector(vector: Float[Array, " size"], shape: tuple[int, ...], axis: int) -> Array:
    return jax.lax.broadcast_in_dim(vector, shape, [axis])
