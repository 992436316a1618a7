"""The loss of a microbatch, and its metrics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from adageo_jax.core.actions import Action
from adageo_jax.ops.linear_algebra import compute_einsum
from adageo_jax.sequence.action_codec import NO_LABEL
from adageo_jax.train.features import EncoderFeatures
from adageo_jax.train.forward import ForwardPass
from adageo_jax.train.parameters import Weights


class LossInputs(NamedTuple):
    frozen: Weights
    batch: Any  # a `TrainingBatch` or a `Chunk`
    features: EncoderFeatures


class MetricTotals(NamedTuple):
    """Unnormalized metric sums, which can be added across microbatches and steps."""

    loss: Float[Array, ""]  # the answer loss, without the auxiliary losses
    label_count: Float[Array, ""]  # the sum of the label weights
    sample_counts: Float[Array, " actions"]
    correct_counts: Float[Array, " actions"]
    frame_count: Float[Array, ""]
    gates: Float[Array, " branches"]  # each frame's mean gate value, summed over frames


def compute_loss(
    forward: ForwardPass, trained: Weights, inputs: LossInputs, carry: Any
) -> tuple[Float[Array, ""], tuple[MetricTotals, Any]]:
    """Returns the loss summed over tokens, the metric totals and the next microbatch's `carry`."""
    batch, codec, auxiliary = inputs.batch, forward.prompt.codec, forward.partition.training.aids
    model = forward.partition.create_model(trained | inputs.frozen)
    head = (model.embedding if model.head is None else model.head)[...]

    def compute_logits(hidden: Float[Array, "... width"], rows: Array) -> Float[Array, "... rows"]:
        return compute_einsum("...d,vd->...v", model.decoder.final_norm(hidden), rows, jnp.float32)

    answers, text, frames, carry = forward(model, batch, inputs.features, carry)
    actions, labels = jnp.asarray(batch.actions), jnp.asarray(batch.labels)
    logits = compute_logits(answers, head)
    total_loss = answer_loss = _sum_cross_entropy(logits, labels, batch.label_weights)

    if auxiliary.frame_loss:
        action_rows = head[np.array([token_ids[-1] for token_ids in codec.name_token_ids])]
        frame_logits = compute_logits(frames.mean_tokens, action_rows)
        total_loss += auxiliary.frame_loss * _sum_cross_entropy(frame_logits, actions)
    if auxiliary.text_loss:
        is_prompt = np.arange(batch.text_ids.shape[-1] - 1) < batch.first_label_index[..., None]
        next_ids = jnp.where(is_prompt, batch.text_ids[..., 1:], NO_LABEL)
        text_logits = compute_logits(text[:, :, :-1], head)
        total_loss += auxiliary.text_loss * _sum_cross_entropy(text_logits, next_ids)

    label_mask, frame_mask = labels != NO_LABEL, actions != NO_LABEL
    targets = jax.nn.one_hot(batch.target_actions, len(Action)) * label_mask[..., :1]
    predictions = codec.select_actions(logits[..., *codec.get_logit_indices()])[..., 0]
    totals = MetricTotals(
        loss=answer_loss,
        label_count=jnp.sum(label_mask * batch.label_weights),
        sample_counts=targets.sum((0, 1)),
        correct_counts=(targets * jax.nn.one_hot(predictions, len(Action))).sum((0, 1)),
        frame_count=frame_mask.sum(dtype=jnp.float32),
        gates=frames.gates.sum((0, 1), where=frame_mask[..., None]),
    )
    return total_loss, (totals, carry)


def sum_totals(totals: Sequence[MetricTotals]) -> MetricTotals:
    return jax.tree.map(lambda *values: np.sum(values, axis=0), *jax.device_get(totals))


def compute_scores(totals: MetricTotals, tag_prefix: str) -> dict[str, float]:
    """The mean loss of a labeled token, and accuracies from 0 to 100."""
    correct_counts, sample_counts = totals.correct_counts, totals.sample_counts
    scores = {"loss": totals.loss / totals.label_count}
    scores["accuracy"] = 100 * correct_counts.sum() / sample_counts.sum()
    for action in Action:
        if sample_counts[action]:
            scores[f"accuracy_{action.name}"] = 100 * correct_counts[action] / sample_counts[action]
    return {f"{tag_prefix}/{name}": float(value) for name, value in scores.items()}


def compute_fusion_metrics(totals: MetricTotals, weights: Weights) -> dict[str, float]:
    metrics = {}
    for index, gate in enumerate(totals.gates):
        metrics[f"fusion/gate_{index}"] = float(gate / totals.frame_count)
        metrics[f"fusion/scale_{index}"] = float(weights[f"geometry.fusion.{index}.scale"])
    return metrics


def _sum_cross_entropy(
    logits: Float[Array, "*positions classes"], labels: Array, weights: Array | float = 1
) -> Float[Array, ""]:
    label_mask = labels != NO_LABEL
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels * label_mask)
    return jnp.sum(losses * weights, where=label_mask)
