"""The matmuls, attention calls and convolutions of VGGT and fusion, as plain PyTorch calls.

Norms, activations, rotary embeddings, resizing, scoring and eviction are left out, which favours
the baseline. With no norm to hold values in range, every block reads the same random input.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import conv2d, conv_transpose2d, linear, scaled_dot_product_attention

from adageo_jax.bench.torch_weights import create_random_tensor
from adageo_jax.bench.workload import WINDOW_FRAME_COUNT, Workload
from adageo_jax.models.encoder_size import EncoderSize
from adageo_jax.models.vggt.config import VggtConfig

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # each is [frames, heads, tokens, width]


def select_attention_backend(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type != "cuda":
        return contextlib.nullcontext()
    order = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    return sdpa_kernel([*order, SDPBackend.MATH], set_priority=True)


class Blocks:
    def __init__(
        self, size: EncoderSize, frame_count: int, token_count: int, device: torch.device
    ) -> None:
        width, mlp_width, self.heads = size.width, size.mlp_width, size.heads
        shapes = (3 * width, width), (width, width), (mlp_width, width), (width, mlp_width)
        self.weights = [
            [create_random_tensor(device, *shape) for shape in shapes] for _ in range(size.depth)
        ]
        self.x = create_random_tensor(device, frame_count, token_count, width, std=1)

    def __call__(self, attentions: list[Attention] | None = None) -> None:
        attentions = attentions or [scaled_dot_product_attention] * len(self.weights)
        for (qkv, output, up, down), attend in zip(self.weights, attentions, strict=True):
            heads = rearrange(linear(self.x, qkv), "f t (n h d) -> n f h t d", n=3, h=self.heads)
            linear(rearrange(attend(*heads), "f h t d -> f t (h d)"), output)
            linear(linear(self.x, up), down)


class Geometry:
    def __init__(self, workload: Workload, frame_count: int, device: torch.device) -> None:
        assert workload.vggt is not None
        self.config, self.grid, self.device = workload.vggt.sizes, workload.grid, device
        config, patch_count = self.config, workload.grid[0] * workload.grid[1]
        self.dino, self.frame_blocks, self.global_blocks = (
            Blocks(size, frame_count, config.special_tokens + patch_count, device)
            for size in (config.dino, config.aggregator, config.aggregator)
        )
        group_count, group_width = frame_count * patch_count // 4, 8 * config.aggregator.width
        decoder_width = workload.qwen["text_config"]["hidden_size"]
        self.groups = create_random_tensor(device, group_count, group_width, std=1)
        self.fusion: list[list[Tensor]] = []
        for mlp_width, gate_width in workload.vggt.fusion:
            shapes = (mlp_width, group_width), (decoder_width, mlp_width), (gate_width, group_width)
            self.fusion.append([create_random_tensor(device, *shape) for shape in shapes])

    def encode(self, attentions: list[Attention]) -> None:
        with select_attention_backend(self.device):
            self.dino()
            self.frame_blocks()
            self.global_blocks(attentions)

    def fuse(self) -> Iterator[Tensor]:
        for up, down, gate in self.fusion:
            yield linear(linear(self.groups, up), down)
            yield linear(self.groups, gate)


class StreamingGeometry(Geometry):
    """Encodes one frame against a full KV cache."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        super().__init__(workload, 1, device)
        assert workload.vggt is not None
        size, lengths = self.config.aggregator, workload.vggt.attended_lengths
        shapes = ((2, 1, size.heads, length, size.head_width) for length in lengths)
        caches = (create_random_tensor(device, *shape, std=1) for shape in shapes)
        self.attentions: list[Attention] = [functools.partial(_attend_to_cache, x) for x in caches]
        self.convolutions: list[Callable[[], Tensor]] = []
        for outputs in workload.vggt.head_outputs:
            self.convolutions += _create_dense_head(self.config, self.grid, outputs, device)

    def __call__(self) -> None:
        self.encode(self.attentions)
        list(self.fuse())
        for convolve in self.convolutions:
            convolve()


def attend_to_earlier_frames(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Frame-causal attention within each window, as in training."""
    token_count = queries.shape[2]
    queries, keys, values = (
        rearrange(x, "(w f) h t d -> w h (f t) d", f=WINDOW_FRAME_COUNT)
        for x in (queries, keys, values)
    )
    outputs = [
        scaled_dot_product_attention(
            queries[:, :, end - token_count : end], keys[:, :, :end], values[:, :, :end]
        )
        for end in range(token_count, WINDOW_FRAME_COUNT * token_count + 1, token_count)
    ]
    return torch.stack(outputs, dim=1).flatten(0, 1)


def _attend_to_cache(cache: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    count = min(keys.shape[2], cache.shape[3])
    cache[0, :, :, -count:], cache[1, :, :, -count:] = keys[:, :, :count], values[:, :, :count]
    return scaled_dot_product_attention(queries, cache[0], cache[1])


def _create_dense_head(
    config: VggtConfig, grid: tuple[int, int], outputs: int, device: torch.device
) -> Iterator[Callable[[], Tensor]]:
    """Yields a DPT head's convolutions. A scale is a resolution relative to the patch grid."""

    def create_tensor(*shape: int, **options: float) -> Tensor:
        values = create_random_tensor(device, *shape, **options)
        return values.contiguous(memory_format=torch.channels_last)

    @functools.cache
    def get_features(channels: int, scale: float) -> Tensor:
        return create_tensor(1, channels, *(int(side * scale) for side in grid), std=1)

    def create_conv(inputs: int, outputs: int, size: int, scale: float, stride: int = 1) -> Any:
        x, kernel = get_features(inputs, scale), create_tensor(outputs, inputs, size, size)
        return functools.partial(conv2d, x, kernel, stride=stride, padding=size // 2)

    width = config.dense_heads.width
    for level_width, scale in zip(config.dense_heads.level_widths, (4, 2, 1, 0.5), strict=True):
        yield create_conv(2 * config.aggregator.width, level_width, 1, 1)
        if scale > 1:
            x = get_features(level_width, 1)
            kernel = create_tensor(level_width, level_width, int(scale), int(scale))
            yield functools.partial(conv_transpose2d, x, kernel, stride=int(scale))
        if scale < 1:
            yield create_conv(level_width, level_width, 3, 1, stride=2)
        yield create_conv(level_width, width, 3, scale)
        for _ in range(2 if scale < 1 else 4):  # the residual units
            yield create_conv(width, width, 3, scale)
        yield create_conv(width, width, 1, 2 * scale)
    yield create_conv(width, width // 2, 3, 8)
    yield create_conv(width // 2, 32, 3, config.patch_size)
    yield create_conv(32, outputs, 1, config.patch_size)
