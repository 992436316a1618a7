"""The compiled functions of a training step: gradient accumulation, then one optimizer update."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float

from adageo_jax.ops.target import get_compilation_target
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.train.layouts import select_training_layout
from adageo_jax.train.loss import LossInputs, MetricTotals, compute_loss
from adageo_jax.train.optimizer import create_relative_schedule, make_optimizer
from adageo_jax.train.parameters import ParameterPartition, Weights
from adageo_jax.train.sharding import BATCH_PARTITION, shard_shapes


class TrainState(NamedTuple):
    weights: Weights  # the trainable weights only
    optimizer: optax.OptState


class UpdateMetrics(NamedTuple):
    is_finite: Bool[Array, ""]  # if false, the update was skipped
    gradient_norm: Float[Array, ""]
    learning_rate: Float[Array, ""]


class TrainStepFunctions:
    """The jitted training functions. `state_shapes` and `frozen_shapes` carry input shardings."""

    def __init__(
        self, partition: ParameterPartition, prompt: PromptTokenizer, mesh: Mesh, step_count: int
    ) -> None:
        forward_class = select_training_layout(partition.training).forward_class
        self.forward = forward = forward_class(partition, prompt, mesh)
        config = partition.training.optimizer
        optimizer = make_optimizer(config, step_count)

        def initialize_state(weights: Weights) -> TrainState:
            return TrainState(weights, optimizer.init(weights))

        def accumulate_gradients(
            gradients: Weights, carry: Any, trained: Weights, inputs: LossInputs
        ) -> tuple[Weights, MetricTotals, Any]:
            compute_gradients = jax.grad(compute_loss, argnums=1, has_aux=True)
            new_gradients, (totals, carry) = compute_gradients(forward, trained, inputs, carry)
            return optax.tree.add(gradients, new_gradients), totals, carry

        def compute_totals(carry: Any, trained: Weights, inputs: LossInputs) -> Any:
            return compute_loss(forward, trained, inputs, carry)[1]

        def apply_gradients(
            state: TrainState, gradients: Weights, totals: MetricTotals
        ) -> tuple[TrainState, Weights, UpdateMetrics]:
            """Applies one update, and returns zeroed gradients that reuse the donated buffers."""
            mean_gradients = optax.tree.scale(1 / totals.label_count, gradients)
            norm = optax.tree.norm(mean_gradients)
            is_finite = jnp.isfinite(norm + totals.loss)
            (_, count), *_ = optax.tree.get_all_with_path(state.optimizer, "count")
            rate = config.learning_rate * create_relative_schedule(config, step_count)(count)
            state = update_if_finite(optimizer, state, mean_gradients, is_finite)
            zeros = optax.tree.zeros_like(gradients)
            return state, zeros, UpdateMetrics(is_finite, norm, jnp.asarray(rate))

        state_shapes = jax.eval_shape(initialize_state, partition.trained)
        self.state_shapes: TrainState = shard_shapes(state_shapes, mesh)
        self.frozen_shapes: Weights = shard_shapes(forward.select_frozen_shapes(), mesh)
        self.batch_sharding = row_sharding = NamedSharding(mesh, BATCH_PARTITION)
        state = jax.tree.map(lambda shape: shape.sharding, self.state_shapes)
        replicated = NamedSharding(mesh, PartitionSpec())

        self.initialize_state = _compile(initialize_state, state, 1)
        self.create_zeros = _compile(optax.tree.zeros_like, state.weights, 0)
        self.initialize_slots = _compile(forward.initialize_slots, row_sharding, 0)
        self.compute_features = _compile(forward.compute_features, row_sharding, 1)
        gradient_shardings = state.weights, replicated, row_sharding
        self.accumulate_gradients = _compile(accumulate_gradients, gradient_shardings, 2)
        self.apply_gradients = _compile(apply_gradients, (state, state.weights, replicated), 2)
        self.compute_totals = _compile(compute_totals, (replicated, row_sharding), 1)


def update_if_finite(
    optimizer: optax.GradientTransformation,
    state: TrainState,
    gradients: Weights,
    is_finite: Bool[Array, ""],
) -> TrainState:
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.weights)
    updated_state = TrainState(optax.apply_updates(state.weights, updates), optimizer_state)
    return optax.tree.where(is_finite, updated_state, state)


def _compile(function: Callable[..., Any], out_shardings: Any, donated_count: int) -> Any:
    return jax.jit(
        function,
        out_shardings=out_shardings,
        donate_argnums=tuple(range(donated_count)),
        compiler_options=get_compilation_target().compiler_options,
    )


class MicrobatchRunner:
    """Runs consecutive microbatches, with their gradient sum, geometry caches and carry."""

    def __init__(self, functions: TrainStepFunctions, trained: Weights, frozen: Weights) -> None:
        self.functions, self.frozen = functions, frozen
        self._is_initialized = False
        self.gradients = functions.create_zeros(trained)
        self.geometry_cache: Any = None
        self.carry: Any = None

    def accumulate_gradients(self, trained: Weights, local_batch: Any) -> MetricTotals:
        inputs = self.compute_loss_inputs(trained, local_batch)
        self.gradients, totals, self.carry = self.functions.accumulate_gradients(
            self.gradients, self.carry, trained, inputs
        )
        return totals

    def compute_totals(self, trained: Weights, local_batch: Any) -> MetricTotals:
        inputs = self.compute_loss_inputs(trained, local_batch)
        totals, self.carry = self.functions.compute_totals(self.carry, trained, inputs)
        return totals

    def compute_loss_inputs(self, trained: Weights, local_batch: Any) -> LossInputs:
        """Runs the frozen encoders. `local_batch` is this host's shard of the microbatch."""
        batch = jax.make_array_from_process_local_data(self.functions.batch_sharding, local_batch)
        if not self._is_initialized:
            self.geometry_cache, self.carry = self.functions.initialize_slots(batch)
            self._is_initialized = True
        features, self.geometry_cache = self.functions.compute_features(
            self.geometry_cache, trained, self.frozen, batch
        )
        return LossInputs(self.frozen, batch, features)
