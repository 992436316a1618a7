"""The FLOPs and device memory of a training step."""

from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from adageo_jax.bench.cost.flops import count_flops
from adageo_jax.bench.cost.memory import apply_sharding, compute_memory_metrics
from adageo_jax.bench.cost.spec import CostModelSpec
from adageo_jax.train.config import Experiment
from adageo_jax.train.input_pipeline.batch import count_text_tokens, select_bucket_length
from adageo_jax.train.input_pipeline.window import MicrobatchSplit
from adageo_jax.train.layouts import select_training_layout
from adageo_jax.train.loss import LossInputs
from adageo_jax.train.parameters import ParameterPartition
from adageo_jax.train.train_step import TrainStepFunctions


class Call(NamedTuple):
    function: Any  # a jitted function
    arguments: tuple[Any, ...]  # abstract arrays with shardings

    def trace(self) -> Any:
        return self.function.trace(*self.arguments)


class TrainingPlan:
    def __init__(self, experiment: Experiment, spec: CostModelSpec, mesh: Mesh) -> None:
        self.training, self.spec, self.mesh = experiment.train, spec, mesh
        self.layout = select_training_layout(self.training)
        self.split = MicrobatchSplit.from_config(self.training, mesh.size)
        self.row_count = self.split.rows_per_device * mesh.size  # rows per microbatch
        self.partition = ParameterPartition(spec.model, experiment)
        self.functions = TrainStepFunctions(self.partition, spec.prompt, mesh, step_count=1000)
        length = count_text_tokens(range(spec.suffix_length), spec.prompt)
        self.token_count = select_bucket_length(length, self.training.buckets)

    def create_calls(self, token_count: int) -> dict[str, Call]:
        """The compiled functions of a step whose text is padded to `token_count`."""
        functions, sharding = self.functions, self.functions.batch_sharding
        state, frozen = functions.state_shapes, functions.frozen_shapes
        model, prompt, grid, _ = self.spec
        shape = self.row_count, self.layout.samples_per_row, token_count
        batch = apply_sharding(self.layout.create_empty_batch(model, prompt, grid, shape), sharding)
        cache, carry = apply_sharding(functions.initialize_slots.trace(batch).out_info, sharding)
        encode = Call(functions.compute_features, (cache, state.weights, frozen, batch))
        features, _ = apply_sharding(encode.trace().out_info, sharding)
        inputs, gradients = LossInputs(frozen, batch, features), state.weights
        accumulate = Call(functions.accumulate_gradients, (gradients, carry, state.weights, inputs))
        replicated_sharding = NamedSharding(self.mesh, PartitionSpec())
        totals = apply_sharding(accumulate.trace().out_info[1], replicated_sharding)
        update = Call(functions.apply_gradients, (state, gradients, totals))
        return {"frozen towers": encode, "gradients": accumulate, "update": update}

    def count_tflop_per_sample(self) -> float:
        calls = self.create_calls(self.token_count).values()
        flops = sum(count_flops(call.trace()) for call in calls)
        return flops / 1e12 / (self.row_count * self.layout.samples_per_row)

    def compute_metrics(self) -> dict[str, Any]:
        """Estimates memory at the longest bucket, since a batch may contain any instruction."""
        max_token_count = max([self.token_count, *self.training.buckets])
        calls, state = self.create_calls(max_token_count), self.functions.state_shapes
        _, carry, _, inputs = calls["gradients"].arguments
        resident: dict[str, Any] = {
            "trained weights": state.weights,
            "optimiser": state.optimizer,
            "gradients": state.weights,
            "frozen weights": inputs.frozen,
            "batches": [(inputs.batch, inputs.features)] * 2,  # one in use, and one queued
        }
        if carry is not None:
            resident["episodes' state"] = calls["frozen towers"].arguments[0], carry
        executables = ((name, call.trace().lower().compile()) for name, call in calls.items())
        return compute_memory_metrics(resident, executables) | {
            "tflop": self.count_tflop_per_sample(),
            "per": "sample",
            "passes": self.split.microbatch_count,
            "windows_per_device": self.split.rows_per_device,
            "text_tokens": {"tflop": self.token_count, "memory": max_token_count},
            "trained_parameters": sum(x.size for x in jax.tree.leaves(self.partition.trained)),
        }
