"""The stages of the training forward pass that both layouts share."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from adageo_jax.memory.rule import VGGT_HEADS
from adageo_jax.models.fusion import compute_fusion_residuals
from adageo_jax.models.layers import PROJECTED
from adageo_jax.models.navigator import Navigator
from adageo_jax.models.patches import PatchGrid
from adageo_jax.models.qwen.decoder import DecoderLayer, run_decoder
from adageo_jax.models.qwen.prefill import PrefillMetadata
from adageo_jax.ops.differentiable_attention import compute_differentiable_attention
from adageo_jax.sequence.layout import create_layout
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.sequence.tokens import EncodedFrame
from adageo_jax.train.features import EncoderFeatures
from adageo_jax.train.input_pipeline.batch import get_patch_grid
from adageo_jax.train.parameters import ParameterPartition, Weights
from adageo_jax.train.sharding import run_on_shards

_REMAT_POLICIES = {
    "layers": jax.checkpoint_policies.nothing_saveable,
    "products": jax.checkpoint_policies.save_only_these_names(PROJECTED),
}


class HiddenStates(NamedTuple):
    frames: Float[Array, "*rows tokens width"]
    text: Float[Array, "*rows text width"]


class FrameEmbeddings(NamedTuple):
    embeddings: Float[Array, "*rows tokens width"]
    residuals: dict[int, Float[Array, "*rows tokens width"]]
    mean_tokens: Float[Array, "*rows frames width"]
    gates: Float[Array, "*rows frames branches"]


class ForwardOutput(NamedTuple):
    """Hidden states before the decoder's final norm."""

    answers: Float[Array, "rows samples answer width"]  # at the tokens that predict the labels
    text: Float[Array, "*rows text width"]
    frames: FrameEmbeddings
    carry: Any  # the decoder state for the next microbatch


@dataclasses.dataclass(frozen=True)
class ForwardPass(abc.ABC):
    """The forward pass over a microbatch, whose rows are windows or chunks of episodes."""

    partition: ParameterPartition
    prompt: PromptTokenizer
    mesh: Mesh

    @abc.abstractmethod
    def __call__(
        self, model: Navigator, batch: Any, features: EncoderFeatures, carry: Any
    ) -> ForwardOutput: ...

    @abc.abstractmethod
    def compute_features(
        self, geometry_cache: Any, trained: Weights, frozen: Weights, batch: Any
    ) -> tuple[EncoderFeatures, Any]:
        """Runs the frozen encoders, and also returns the updated `geometry_cache`."""

    @abc.abstractmethod
    def _run_layer(
        self, grid: PatchGrid, layer: DecoderLayer, hidden: HiddenStates, carry: Any, offsets: Any
    ) -> tuple[HiddenStates, Any]:
        """Runs one decoder layer on one row. `grid` is the grid of image tokens."""

    @property
    def sequence_layout(self) -> Any:
        return create_layout(self.prompt, self.partition.training.stream_frames)

    def initialize_slots(self, batch: Any) -> tuple[Any, Any]:
        return None, None

    def select_frozen_shapes(self) -> Weights:
        """Returns the frozen weights' shapes, without the VGGT heads that training does not run."""
        unused = tuple(f"geometry.{head}." for head in VGGT_HEADS - self._get_vggt_heads())
        frozen_shapes = self.partition.frozen
        return {name: shape for name, shape in frozen_shapes.items() if not name.startswith(unused)}

    def _get_vggt_heads(self) -> frozenset[str]:
        return frozenset()

    def _run_model(
        self, model: Navigator, batch: Any, features: EncoderFeatures, carry: Any, offsets: Any
    ) -> tuple[FrameEmbeddings, HiddenStates, list[Any]]:
        """`carry` has arrays of shape [rows, repeats, ...] for each layer of the pattern."""
        fixed_ids = np.array(self.sequence_layout.get_training_token_ids())
        branches = model.geometry.fusion if model.geometry else ()
        weights = model.vision, branches, model.embedding[fixed_ids]
        frames = self._run_stage(self._embed_frames, weights, batch.pixels.vision, features)
        text = model.embedding[batch.text_ids].astype(self.partition.dtype)
        token_grid = get_patch_grid(batch.pixels, model.config).merged
        run_row = functools.partial(self._run_layer, token_grid)

        def run_layer(layer: DecoderLayer, hidden: HiddenStates, state: Any) -> tuple[Any, Any]:
            return self._run_stage(run_row, layer, hidden, state, offsets)

        no_text: Any = None
        swap_axes = functools.partial(jax.tree.map, lambda x: x.swapaxes(0, 1))
        layers, repeat_count = list(model.decoder.layers), self.partition.repeat_count
        hidden, carry = HiddenStates(frames.embeddings, text), swap_axes(carry)
        residuals = {index: HiddenStates(x, no_text) for index, x in frames.residuals.items()}
        hidden, states = run_decoder(run_layer, layers, hidden, carry, residuals, repeat_count)
        return frames, hidden, swap_axes(states)

    def _embed_frames(self, weights: Any, rgb: Array, features: EncoderFeatures) -> FrameEmbeddings:
        (vision, branches, fixed_embeddings), frame_count = weights, len(rgb)

        def encode(rgb: Array) -> Array:
            return vision.encode(rgb, self.partition.dtype, compute_differentiable_attention)

        if features.patches is None:
            features = features._replace(patches=jax.vmap(encode)(rgb))
        # The frames are concatenated vertically, so that each weight's gradient is one matmul.
        patches, levels = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), features)
        merged = EncodedFrame(vision.merge(patches), compute_fusion_residuals(branches, levels))
        frames = jax.tree.map(lambda x: x.reshape(frame_count, -1, x.shape[-1]), merged)
        gates = [branch.compute_gate(levels[branch.config.level]) for branch in branches]
        mean_gates = jnp.array([gate.reshape(frame_count, -1).mean(axis=1) for gate in gates])
        embeddings, residuals = self.sequence_layout.build_training_inputs(frames, fixed_embeddings)
        return FrameEmbeddings(
            embeddings, residuals, frames.tokens.mean(axis=1), mean_gates.reshape(-1, frame_count).T
        )

    def _run_stage(self, run_row: Callable[..., Any], weights: Any, *rows: Any) -> Any:
        """Maps `run_row` over `rows`, as one unit of weight gathering and rematerialization."""

        def run_rows(weights: Any, *rows: Any) -> Any:
            mapped = jax.vmap(run_row, (None, *[0] * len(rows)))
            return run_on_shards(self.mesh, mapped, self.partition.cast_parameters(weights), *rows)

        if policy := _REMAT_POLICIES.get(self.partition.training.remat):
            return jax.checkpoint(run_rows, policy=policy)(weights, *rows)
        return run_rows(weights, *rows)


def create_metadata(
    positions: Any,
    start: Any,
    length: Any,
    attend: Callable[..., Array] = compute_differentiable_attention,
) -> PrefillMetadata:
    return PrefillMetadata(
        positions=positions,
        start=start,
        length=length,
        spans=(len(positions),),
        attend=attend,
        differentiable=True,
    )
