"""Complete episodes, as one scan over their steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from adageo_jax.rxr.agent.batched_graphs import BatchedGraphs
from adageo_jax.rxr.agent.model import STOP, Agent, RecurrentState, TextBatch, apply_dropout

# Maps the step index, each agent's node, its action logits and a PRNG key to its action.
ActionSelector = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], Int[Array, " batch"]]
Carry = tuple[RecurrentState, Array, Array, Array]  # state, node, heading, active


class InitialState(NamedTuple):
    text: TextBatch
    node: Int[Array, " batch"]
    heading: Float[Array, " batch"]


class RolloutSteps(NamedTuple):
    """The per-step outputs of a rollout. A stopped agent keeps its node, with `active` false."""

    active: Bool[Array, "steps batch"]
    node: Int[Array, "steps batch"]  # the node reached by the step
    action: Int[Array, "steps batch"]
    logprob: Float[Array, "steps batch"]  # the selected action's log-probability
    value: Float[Array, "steps batch"]
    view_logits: Float[Array, "steps batch 36"]
    text_logits: Float[Array, "steps batch tokens"]


def run_rollout(
    agent: Agent,
    graphs: BatchedGraphs,
    start: InitialState,
    select_action: ActionSelector,
    max_steps: int,
    key: jax.Array,
    dropout: float = 0.0,
    view_dropout: float = 0.0,
) -> RolloutSteps:
    """Forces a stop at step `max_steps`. After a move, an agent's heading is that of the edge."""
    text_key, scan_key = jax.random.split(key)
    text, rows = agent.encode_text(start.text, dropout, text_key), jnp.arange(len(start.node))
    ones = jnp.ones((len(rows), 1, graphs.features.shape[-1]))
    dropout_mask = apply_dropout(ones, view_dropout, jax.random.fold_in(key, 2))

    def run_step(carry: Carry, inputs: tuple[Array, Array]) -> tuple[Carry, RolloutSteps]:
        (state, node, heading, active), (step_index, keys) = carry, inputs
        observation = graphs.observe(node, heading, dropout_mask)
        state, output = agent.run_step(state, text, observation, dropout, keys[0])
        action = select_action(step_index, node, output.action_logits, keys[1])
        is_move = active & (action != STOP) & (step_index < max_steps - 1)
        heading = jnp.where(is_move, graphs.headings[node, action - 1], heading)
        node = jnp.where(is_move, graphs.neighbours[node, action - 1], node)
        logprob = jax.nn.log_softmax(output.action_logits)[rows, action]
        state = state._replace(previous_action=output.action_embeddings[rows, action])
        return (state, node, heading, is_move), RolloutSteps(
            active, node, action, logprob, output.value, output.view_logits, output.text_logits
        )

    carry = agent.initialize_state(len(rows)), start.node, start.heading, jnp.ones(len(rows), bool)
    inputs = jnp.arange(max_steps), jax.random.split(scan_key, (max_steps, 2))
    return jax.lax.scan(run_step, carry, inputs)[1]
