"""The policy's training task."""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from etils import epath

from adageo_jax.core.signals import defer_stop_signals
from adageo_jax.policy.compilation import enable_compilation_cache
from adageo_jax.policy.engine import use_device_context
from adageo_jax.train.checkpointing import CheckpointSaver
from adageo_jax.train.config import AuxiliaryTrainingConfig
from adageo_jax.train.initialization import ModelInitializer
from adageo_jax.train.input_pipeline.window import MicrobatchSplit, WindowPipeline
from adageo_jax.train.job import TrainingJob
from adageo_jax.train.layouts import select_training_layout
from adageo_jax.train.loop import LoopConfig, StepOutput, run_training_loop
from adageo_jax.train.loss import compute_fusion_metrics, compute_scores, sum_totals
from adageo_jax.train.parameters import ParameterPartition, Weights
from adageo_jax.train.sharding import create_device_mesh, from_host
from adageo_jax.train.train_step import MicrobatchRunner, TrainState, TrainStepFunctions

logger = logging.getLogger(__name__)


def train_policy(job: TrainingJob, initializer: ModelInitializer) -> dict[str, Any]:
    """Starts the run or resumes it, and returns a summary. Raises `StoppedBySignal` if stopped."""
    with contextlib.ExitStack() as stack:
        # A host that exited alone would leave the others blocked in a collective operation.
        is_distributed = jax.distributed.is_initialized()
        stop_request = stack.enter_context(defer_stop_signals()) if is_distributed else None
        trainer, training = Trainer(job, initializer), job.experiment.train
        stack.enter_context(job.lock_directory(is_primary_host=jax.process_index() == 0))
        enable_compilation_cache()
        logger.info("settings: %s", initializer.metadata.settings)
        stack.enter_context(use_device_context("a smaller train.micro_batch or train.remat=layers"))
        intervals = training.log_every, training.save_every, training.validate_every
        config = LoopConfig(job.directory.path, trainer.restore(), trainer.step_count, *intervals)
        summary = run_training_loop(trainer, config, stop_request)
    return summary.to_json() | {
        "checkpoint": str(trainer.get_checkpoint_path(summary.saved_step)),
        "trained_parameters": sum(weight.size for weight in trainer.partition.trained.values()),
    }


def create_initializer(job: TrainingJob) -> ModelInitializer:
    """Creates the initializer and validates the datasets, without initializing a device."""
    initializer = ModelInitializer(job.experiment, job.datasets, job.init)
    if job.directory.format_version == 1:  # format 1 stores the first dataset's camera
        settings = ModelInitializer(job.experiment, job.datasets[:1], job.init).metadata.settings
        initializer.metadata = initializer.metadata.model_copy(update={"settings": settings})
    initializer.validate_datasets([*job.datasets, *job.validation_datasets])
    return initializer


class Trainer:
    """The policy's `TrainingTask`. A batch iterates over this host's microbatch shards."""

    def __init__(self, job: TrainingJob, initializer: ModelInitializer) -> None:
        """Validates the job before anything is loaded, compiled or written."""
        self.training = training = job.experiment.train
        self.directory, self.initializer = job.directory.path, initializer
        self.split = MicrobatchSplit.from_config(training, jax.device_count())
        metadata, prompt = initializer.metadata, initializer.prompt

        self.layout = select_training_layout(training)
        create_pipeline = self.layout.pipeline_class
        self.pipeline = create_pipeline(job.datasets, job.weights, metadata, prompt, training)
        self.validation = None
        if datasets := job.validation_datasets:
            validation_config = training.model_copy(update={"aids": AuxiliaryTrainingConfig()})
            self.validation = create_pipeline(datasets, None, metadata, prompt, validation_config)
        row_count = training.epochs * self.pipeline.epoch_size
        self.step_count = training.steps or math.ceil(row_count / training.batch_size)
        self.partition = ParameterPartition(metadata.model, job.experiment)
        mesh = create_device_mesh(jax.devices())
        self.functions = TrainStepFunctions(self.partition, prompt, mesh, self.step_count)

    def restore(self) -> int:
        """Loads the saved or initial state onto the devices, and returns its step."""
        partition, functions = self.partition, self.functions
        initial_weights = self.initializer.load_weights()

        def load_shards(shapes: Weights) -> Weights:
            return {
                name: from_host(partition.get_initial_weight(name, initial_weights), shape)
                for name, shape in shapes.items()
            }

        self.saver = CheckpointSaver(self.directory, self.initializer, partition, initial_weights)
        shapes, frozen_weights = functions.state_shapes, load_shards(functions.frozen_shapes)
        restored = self.saver.restore(shapes)
        self.state: TrainState
        step, self.state = restored or (0, functions.initialize_state(load_shards(shapes.weights)))
        self.runner = MicrobatchRunner(functions, self.state.weights, frozen_weights)
        self._microbatches = self._iterate_microbatches(self.pipeline, range(step, self.step_count))
        logger.info(
            f"{'resuming' if step else 'starting'} at step {step} of {self.step_count}; a step is "
            f"{self.split.microbatch_count} x {self.split.rows_per_device} {self.layout.row_name} "
            f"on each of {jax.device_count()} devices"
        )
        return step

    def load_batch(self, step_index: int) -> Iterator[Any]:
        microbatch_count = self.pipeline.count_microbatches(step_index, self.split)
        return itertools.islice(self._microbatches, microbatch_count)

    def run_train_step(self, batch: Iterator[Any]) -> StepOutput:
        self.saver.raise_if_failed()
        runner, weights = self.runner, self.state.weights
        totals = sum_totals([runner.accumulate_gradients(weights, shard) for shard in batch])
        self.state, runner.gradients, update = self.functions.apply_gradients(
            self.state, runner.gradients, totals
        )
        return StepOutput(update.is_finite, totals.loss / totals.label_count, (totals, update))

    def summarize_steps(self, step_metrics: Sequence[Any], seconds: float) -> dict[str, float]:
        totals, updates = zip(*step_metrics, strict=True)
        total = sum_totals(totals)
        return {
            **compute_scores(total, "train"),
            "train/samples_per_second": float(total.sample_counts.sum() / seconds),
            "train/learning_rate": float(updates[-1].learning_rate),
            "train/gradient_norm": float(updates[-1].gradient_norm),
            **compute_fusion_metrics(total, self.state.weights),
        }

    def run_validation(self) -> dict[str, float]:
        """Returns the validation metrics, computed on the same samples at every call."""
        if not (pipeline := self.validation):
            return {}
        max_batch_count = math.ceil(pipeline.epoch_size / self.training.batch_size)
        step_indices = range(min(self.training.validation_batches, max_batch_count))
        totals = [
            jax.device_get(self.runner.compute_totals(self.state.weights, microbatch))
            for microbatch in self._iterate_microbatches(pipeline, step_indices)
        ]
        return compute_scores(sum_totals(totals), "validation")

    def save_checkpoint(self, step: int) -> None:
        self.saver.save(step, self.state)

    def get_checkpoint_path(self, step: int) -> epath.Path:
        return self.saver.get_checkpoint_path(step)

    def close(self) -> None:
        self.saver.close()

    def _iterate_microbatches(self, pipeline: WindowPipeline, step_indices: range) -> Iterator[Any]:
        # A generator, so that no loader thread starts before the first microbatch is requested.
        yield from pipeline.iterate_microbatches(
            step_indices, self.split, jax.process_index(), jax.process_count()
        )
