"""Softmax attention that never stores a whole score matrix, with the fastest kernel available."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from adageo_jax.ops.buffers import ROW_ALIGNMENT
from adageo_jax.ops.gpu import cudnn_attention, mosaic_attention
from adageo_jax.ops.gpu.mosaic import is_mosaic_supported
from adageo_jax.ops.kernel_selection import KernelSpec
from adageo_jax.ops.reference.attention import Heads, KVLength, KVRows, compute_blockwise_attention
from adageo_jax.ops.target import get_compilation_target
from adageo_jax.ops.tpu import attention as tpu_attention

KERNELS: dict[str, Callable[..., Array]] = {
    "mosaic": mosaic_attention.compute_mosaic_attention,
    "cudnn split": cudnn_attention.compute_split_attention,
    "cudnn": cudnn_attention.compute_unmasked_attention,
    "pallas": tpu_attention.compute_tpu_attention,
    "reference": compute_blockwise_attention,
}
_MIN_SPLIT_CAPACITY = 4096  # for a smaller cache, merging the splits costs more than it saves


def compute_attention(
    queries: Heads, keys: KVRows, values: KVRows, length: KVLength = None, causal: bool = False
) -> Heads:
    """Attends to the first `length` rows, or to all. Adjacent heads share a key head.

    With `causal`, the queries are the last tokens of those rows, with a causal mask.
    Keys and values are flat rows, which every kernel reads in place.
    """
    _, head_count, width = queries.shape
    is_large_cache = len(keys) >= _MIN_SPLIT_CAPACITY and len(keys) % ROW_ALIGNMENT == 0
    spec = AttentionSpec(head_count, keys.shape[1] // width, width, is_large_cache, causal)
    return KERNELS[spec.select_kernel(queries.dtype)](queries, keys, values, length, causal)


@dataclasses.dataclass(frozen=True)
class AttentionSpec(KernelSpec):
    LIBRARY_KERNELS = ("cudnn",)

    head_count: int
    key_head_count: int
    width: int
    is_large_cache: bool = False  # the capacity is at least _MIN_SPLIT_CAPACITY and row-aligned
    causal: bool = False

    def list_candidates(self, dtype: DTypeLike) -> list[str]:
        if dtype != jnp.bfloat16:
            return []
        if get_compilation_target().platform == "tpu":
            shape = self.head_count, self.key_head_count, self.width
            return ["pallas"] if tpu_attention.supports_shape(*shape) else []
        has_mosaic = is_mosaic_supported() and self.width in mosaic_attention.HEAD_WIDTHS
        has_cudnn = cudnn_attention.supports_width(self.width)
        is_supported = {
            "mosaic": has_mosaic and self.is_large_cache,
            "cudnn split": has_cudnn and (self.is_large_cache or self.causal),
            "cudnn": has_cudnn and not self.causal,
        }
        return [name for name in is_supported if is_supported[name]]

    def run_on_check_inputs(self, kernel: str, *inputs: Any) -> Array:
        return KERNELS[kernel](*inputs, causal=self.causal)

    def create_check_inputs(self) -> tuple[Any, ...]:
        rng = np.random.default_rng(0)
        cache_shape = _MIN_SPLIT_CAPACITY, self.key_head_count * self.width
        queries, keys, values = (
            rng.standard_normal(shape, np.float32).astype(jnp.bfloat16)
            for shape in ((205, self.head_count, self.width), cache_shape, cache_shape)
        )
        length = np.int32(_MIN_SPLIT_CAPACITY - 50)  # each split must reuse its pipeline stages
        # Scaled queries sharpen the softmax, so that one wrongly masked key changes the result.
        return 3 * queries, keys, values, length
