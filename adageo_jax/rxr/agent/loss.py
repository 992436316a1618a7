"""Behaviour cloning on the first half of a batch, and the policy gradient on the second half.

The reward is each step's gain in nDTW, plus a terminal reward for the navigation error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from adageo_jax.eval.metrics import SUCCESS_DISTANCE
from adageo_jax.rxr.agent.batched_graphs import BatchedGraphs
from adageo_jax.rxr.agent.config import Experiment
from adageo_jax.rxr.agent.model import MASKED_LOGIT, STOP, Agent
from adageo_jax.rxr.agent.rollout import InitialState, RolloutSteps, run_rollout


class Batch(NamedTuple):
    start: InitialState
    path: Int[Array, "batch nodes"]  # the reference path, padded by repeating its goal
    length: Int[Array, " batch"]
    # Attention targets of the cloned half, if supervised. A step with no target is all false.
    view_mask: Bool[Array, "steps half 36"] | None = None
    text_mask: Bool[Array, "steps half tokens"] | None = None


def compute_loss(
    agent: Agent, graphs: BatchedGraphs, batch: Batch, key: jax.Array, experiment: Experiment
) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
    training, batch_size = experiment.train, len(batch.path)
    cloned, sampled = slice(batch_size // 2), slice(batch_size // 2, batch_size)

    def select_action(step: Array, node: Array, logits: Array, key: Array) -> Array:
        next_node = batch.path[:, jnp.minimum(step + 1, batch.path.shape[1] - 1)]
        move = 1 + jnp.argmax(graphs.neighbours[node] == next_node[:, None], axis=1)
        expert_action = jnp.where(step + 1 < batch.length, move, STOP)
        return expert_action.at[sampled].set(jax.random.categorical(key, logits[sampled]))

    max_steps, dropout_rates = experiment.agent.max_steps, (training.dropout, training.view_dropout)
    steps = run_rollout(agent, graphs, batch.start, select_action, max_steps, key, *dropout_rates)
    cloned_steps = RolloutSteps(*(array[:, cloned] for array in steps))
    sampled_steps = RolloutSteps(*(array[:, sampled] for array in steps))

    reward = compute_rewards(
        graphs, sampled_steps, batch.path[sampled], batch.length[sampled], training.error_scale
    )
    advantage = compute_returns(reward, training.discount) - sampled_steps.value
    policy_loss = -sampled_steps.logprob * jax.lax.stop_gradient(advantage)
    losses = {
        "cloning": _compute_masked_mean(-cloned_steps.logprob, cloned_steps.active),
        "policy_gradient": _compute_masked_mean(policy_loss, sampled_steps.active),
        "value": _compute_masked_mean(advantage**2, sampled_steps.active),
    }
    if batch.view_mask is not None:
        losses["view_attention"] = compute_attention_loss(cloned_steps.view_logits, batch.view_mask)
    if batch.text_mask is not None:
        losses["text_attention"] = compute_attention_loss(cloned_steps.text_logits, batch.text_mask)
    weights = dict(training, cloning=1.0)
    total_loss = sum((weights[name] * value for name, value in losses.items()), jnp.zeros(()))
    return total_loss, losses | {"loss": total_loss, "reward": reward.sum(axis=0).mean()}


def compute_attention_loss(
    logits: Float[Array, "steps batch items"], mask: Bool[Array, "steps batch items"]
) -> Float[Array, ""]:
    """Returns the mean negative log of the total attention probability inside `mask`."""
    masked_logits = jnp.where(mask, logits, MASKED_LOGIT)
    losses = jax.nn.logsumexp(logits, axis=-1) - jax.nn.logsumexp(masked_logits, axis=-1)
    return _compute_masked_mean(losses, mask.any(axis=-1))


def _compute_masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def compute_rewards(
    graphs: BatchedGraphs,
    steps: RolloutSteps,
    path: Int[Array, "batch nodes"],
    length: Int[Array, " batch"],
    error_scale: float,
) -> Float[Array, "steps batch"]:
    """Returns each step's reward. `path` is the reference path, padded by repeating its goal."""
    move_mask = jnp.pad(steps.active[1:], ((0, 1), (0, 0)))
    reference_distances = graphs.get_distance(steps.node[..., None], path)
    start_distances = graphs.get_distance(path[:, :1], path)
    costs = _compute_prefix_costs(start_distances, reference_distances, move_mask)
    ndtw = jnp.exp(-costs[:, jnp.arange(len(path)), length - 1] / (SUCCESS_DISTANCE * length))
    stop_reward = 1 - reference_distances[..., -1] / error_scale
    return jnp.diff(ndtw, axis=0) + jnp.where(steps.active & ~move_mask, stop_reward, 0)


def compute_returns(
    reward: Float[Array, "steps batch"], discount: float
) -> Float[Array, "steps batch"]:
    step_offsets = jnp.arange(len(reward)) - jnp.arange(len(reward))[:, None]
    return jnp.triu(discount ** jnp.abs(step_offsets)) @ reward


def _compute_prefix_costs(
    from_start: Float[Array, "batch nodes"],
    from_steps: Float[Array, "steps batch nodes"],
    moved: Bool[Array, "steps batch"],
) -> Float[Array, "steps+1 batch nodes"]:
    """Returns the rows of `eval.dtw`'s cost table in JAX, one per prefix of the trajectory."""

    def compute_row(previous_row: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        distances, is_move = step
        entries = previous_row.at[:, 1:].min(previous_row[:, :-1])
        # An alignment enters the row at some column, then accumulates each later distance.
        cumulative_costs = distances.cumsum(axis=1)
        row = cumulative_costs + jax.lax.cummin(entries - cumulative_costs + distances, axis=1)
        row = jnp.where(is_move[:, None], row, previous_row)
        return row, row

    first_row = from_start.cumsum(axis=1)
    _, rows = jax.lax.scan(compute_row, first_row, (from_steps, moved))
    return jnp.concatenate([first_row[None], rows])
