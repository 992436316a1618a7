"""A convolutional text encoder, and an LSTM decoder that attends to the text and the views."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from adageo_jax.core.schema import FrozenSchema
from adageo_jax.rxr.agent.batched_graphs import ANGLE_ENCODING_SIZE, Observation
from adageo_jax.rxr.agent.config import AgentConfig

STOP = 0  # the action index; action i + 1 moves to neighbour i
MASKED_LOGIT = -1e9  # its softmax probability is 0


class AgentMetadata(FrozenSchema):
    """The hyperparameters and vocabulary that determine an agent's weight shapes."""

    config: AgentConfig
    words: tuple[str, ...]  # the vocabulary; unknown words use embedding 0
    text_width: int  # the width of precomputed text features, or 0
    view_width: int


class TextBatch(NamedTuple):
    tokens: Int[Array, "batch tokens"] | Float[Array, "batch tokens width"]
    mask: Bool[Array, "batch tokens"]


class RecurrentState(NamedTuple):
    lstm: tuple[Float[Array, "batch width"], Float[Array, "batch width"]]
    context: Float[Array, "batch width"]  # the hidden state combined with the attended text
    previous_action: Float[Array, "batch width"]


class StepOutput(NamedTuple):
    action_embeddings: Float[Array, "batch actions width"]
    action_logits: Float[Array, "batch actions"]
    view_logits: Float[Array, "batch 36"]
    text_logits: Float[Array, "batch tokens"]
    value: Float[Array, " batch"]


class Agent(nnx.Module):
    def __init__(self, metadata: AgentMetadata, rngs: nnx.Rngs) -> None:
        config, observation_width = metadata.config, metadata.view_width + ANGLE_ENCODING_SIZE
        self.width = width = config.width
        if config.text == "features":
            self.embed: nnx.Linear | nnx.Embed = nnx.Linear(metadata.text_width, width, rngs=rngs)
        else:
            word_count = len(metadata.words) + 1
            self.embed = nnx.Embed(word_count, width, embedding_init=jax.random.normal, rngs=rngs)
        self.convolutions = nnx.List(
            [nnx.Conv(width, width, config.kernel, rngs=rngs) for _ in range(config.convolutions)]
        )
        self.text_norm = nnx.LayerNorm(width, rngs=rngs)
        self.text_query = nnx.Linear(width, width, rngs=rngs)
        self.view_query = nnx.Linear(width, observation_width, rngs=rngs)
        self.lstm = nnx.OptimizedLSTMCell(2 * width + observation_width, width, rngs=rngs)
        self.intend = nnx.Linear(2 * width, width, rngs=rngs)
        self.move = nnx.Linear(observation_width, width, rngs=rngs)
        self.stop = nnx.Param(jnp.zeros(width))
        self.choice_query = nnx.Linear(width, width, rngs=rngs)
        self.value = nnx.Linear(width, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def encode_text(self, text: TextBatch, dropout: float, key: jax.Array) -> TextBatch:
        """Encodes `text`. Position encodings let the convolutions tell repeated phrases apart."""
        mask = text.mask[..., None]
        hidden = apply_dropout(self.embed(text.tokens), dropout, key)
        hidden += _compute_position_encoding(hidden.shape[1], self.width)
        for convolution in self.convolutions:
            hidden += nnx.relu(convolution(hidden * mask))
        return TextBatch(self.text_norm(hidden), text.mask)

    def initialize_state(self, batch_size: int) -> RecurrentState:
        zeros = jnp.zeros((batch_size, self.width))
        return RecurrentState((zeros, zeros), zeros, zeros)

    def run_step(
        self,
        state: RecurrentState,
        text: TextBatch,
        observation: Observation,
        dropout: float,
        key: jax.Array,
    ) -> tuple[RecurrentState, StepOutput]:
        """Runs one decoder step. The caller must set `previous_action` in the returned state."""
        view_logits = _compute_logits(self.view_query(state.context), observation.views)
        inputs = state.previous_action, state.context, _attend(view_logits, observation.views)
        lstm, hidden = self.lstm(state.lstm, jnp.concatenate(inputs, axis=-1))

        text_logits = _compute_logits(self.text_query(hidden), text.tokens)
        text_logits = jnp.where(text.mask, text_logits, MASKED_LOGIT)
        combined_state = jnp.concatenate([hidden, _attend(text_logits, text.tokens)], axis=-1)
        context = jnp.tanh(self.intend(apply_dropout(combined_state, dropout, key)))

        stop = jnp.broadcast_to(self.stop[...], (len(context), 1, self.width))
        action_embeddings = jnp.concatenate([stop, nnx.relu(self.move(observation.moves))], axis=1)
        action_mask = jnp.pad(observation.move_mask, ((0, 0), (1, 0)), constant_values=True)
        action_logits = _compute_logits(self.choice_query(context), action_embeddings)
        action_logits = jnp.where(action_mask, action_logits, MASKED_LOGIT)
        value = self.value(jax.lax.stop_gradient(context))[:, 0]
        output = StepOutput(action_embeddings, action_logits, view_logits, text_logits, value)
        return RecurrentState(lstm, context, state.previous_action), output


def apply_dropout(values: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    return nnx.Dropout(rate, deterministic=False)(values, rngs=key)


def _compute_logits(
    query: Float[Array, "batch width"], keys: Float[Array, "batch items width"]
) -> Float[Array, "batch items"]:
    return jnp.einsum("bw,biw->bi", query, keys) / query.shape[-1] ** 0.5


def _attend(
    logits: Float[Array, "batch items"], values: Float[Array, "batch items width"]
) -> Float[Array, "batch width"]:
    return jnp.einsum("bi,biw->bw", nnx.softmax(logits), values)


def _compute_position_encoding(token_count: int, width: int) -> Float[np.ndarray, "tokens width"]:
    phases = np.arange(token_count)[:, None] * np.geomspace(1, 1e-3, width // 2)
    return np.concatenate([np.sin(phases), np.cos(phases)], axis=1, dtype=np.float32)
