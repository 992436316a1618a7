"""The window layout's forward pass."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adageo_jax.models.navigator import Navigator
from adageo_jax.models.patches import PatchGrid
from adageo_jax.models.qwen.decoder import DecoderLayer, initialize_layer_state
from adageo_jax.sequence.tokens import compute_position_ids
from adageo_jax.sequence.window import locate_frame
from adageo_jax.train.features import EncoderFeatures, compute_window_features
from adageo_jax.train.forward import ForwardOutput, ForwardPass, HiddenStates, create_metadata
from adageo_jax.train.input_pipeline.batch import WINDOW_FRAME_COUNT, TrainingBatch
from adageo_jax.train.parameters import Weights


class WindowForwardPass(ForwardPass):
    """Runs the prompt prefix and the frames once. Each sample's text continues from that state."""

    def __call__(
        self, model: Navigator, batch: TrainingBatch, features: EncoderFeatures, carry: None
    ) -> ForwardOutput:
        no_carry = [None] * self.partition.pattern_length
        frames, hidden, _ = self._run_model(model, batch, features, no_carry, batch.frame_count)
        answer_offsets = np.arange(np.shape(batch.labels)[-1])
        indices = jnp.asarray(batch.first_label_index)[..., None] + answer_offsets
        answers = jnp.take_along_axis(hidden.text, indices[..., None], axis=2, mode="clip")
        return ForwardOutput(answers, hidden.text, frames, None)

    def compute_features(
        self, geometry_cache: None, trained: Weights, frozen: Weights, batch: TrainingBatch
    ) -> tuple[EncoderFeatures, None]:
        return compute_window_features(self.partition, self.mesh, frozen, batch), None

    def _run_layer(
        self, grid: PatchGrid, layer: DecoderLayer, hidden: HiddenStates, _: None, frame_count: Any
    ) -> tuple[HiddenStates, None]:
        """Runs one layer. The text follows `frame_count` frames, overwriting padding's keys."""
        prefix_length, text_length = len(self.prompt.prefix_ids), hidden.text.shape[1]
        text_start, text_position = locate_frame(frame_count, prefix_length, grid)
        capacity, decoder = len(hidden.frames) + text_length, self.partition.config.decoder
        state = initialize_layer_state(decoder, layer.kind, capacity, 1, self.partition.dtype)

        frame_positions = prefix_length + compute_position_ids(WINDOW_FRAME_COUNT, grid, 0)
        positions = np.concatenate([compute_position_ids(0, grid, prefix_length), frame_positions])
        frames, state = layer(hidden.frames, state, create_metadata(positions, 0, text_start))

        text_positions = text_position + compute_position_ids(0, grid, text_length)
        metadata = create_metadata(text_positions, text_start, text_length)
        text = jax.vmap(lambda text: layer(text, state, metadata)[0])(hidden.text)
        return HiddenStates(frames, text), None
