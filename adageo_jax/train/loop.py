"""The training loop: stop signals, non-finite steps, logging, saving, validation and progress.

A `step` is a number of completed steps, and a `step_index` counts from 0.
"""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, SupportsFloat

import jax
from etils import epath

from adageo_jax.core.errors import RunError
from adageo_jax.core.progress import Progress
from adageo_jax.core.signals import StoppedBySignal, StopRequest, defer_stop_signals
from adageo_jax.train.sharding import compute_max_over_hosts
from adageo_jax.train.tensorboard import TensorBoardWriter

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_SKIPS = 5


class StepOutput(NamedTuple):
    """The outputs of a training step, which the device may still be computing."""

    is_finite: jax.Array  # if false, the step must have left the task's state unchanged
    loss: SupportsFloat
    metrics: Any  # for `TrainingTask.summarize_steps`


class TrainingTask(Protocol):
    """The interface of a trainer. Metrics are keyed by TensorBoard tag, such as "train/loss"."""

    def load_batch(self, step_index: int) -> Any:
        """Loads a batch while the device runs the previous step. Indices are consecutive."""

    def run_train_step(self, batch: Any) -> StepOutput: ...

    def summarize_steps(self, step_metrics: Sequence[Any], seconds: float) -> Mapping[str, float]:
        """Aggregates the finite steps since the previous call, which took `seconds`."""

    def run_validation(self) -> Mapping[str, float]:
        """Returns the validation metrics, which are empty if the task has no validation data."""

    def save_checkpoint(self, step: int) -> None:
        """Saves the state of `step`. The write may finish in the background."""

    def get_checkpoint_path(self, step: int) -> epath.PathLike: ...

    def close(self) -> None:
        """Waits for the last save."""


class LoopConfig(NamedTuple):
    output_directory: epath.Path
    initial_step: int  # the step of the restored state, or 0 for a new run
    step_count: int
    log_every: int
    save_every: int
    validate_every: int


@dataclasses.dataclass
class TrainingSummary:
    config: LoopConfig
    saved_step: int
    skipped_step_count: int = 0
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # latest value per tag

    def to_json(self) -> dict[str, Any]:
        return {
            "out": str(self.config.output_directory),
            "step": self.saved_step,
            "steps": self.config.step_count,
            "resumed_from": self.config.initial_step,
            "finished": self.saved_step == self.config.step_count,
            "skipped_steps": self.skipped_step_count,
            "figures": self.metrics,
        }


def run_training_loop(
    task: TrainingTask, config: LoopConfig, stop_request: StopRequest | None = None
) -> TrainingSummary:
    """Trains and closes `task`. After a stop signal on any host, saves and raises.

    Pass `stop_request` if the caller already defers stop signals.
    """
    summary = TrainingSummary(config, config.initial_step)
    with contextlib.ExitStack() as stack:
        # Entered first, so that the last save finishes before a signal can end the process.
        stop_request = stop_request or stack.enter_context(defer_stop_signals())
        stack.callback(task.close)
        writer = None
        if jax.process_index() == 0:
            writer = TensorBoardWriter(config.output_directory / "logs", config.initial_step + 1)
            stack.callback(writer.close)
        loop = _TrainingLoop(task, config, stop_request, writer, summary)
        if config.initial_step < config.step_count and not loop.should_stop():
            loop.run_steps()
        if not loop.should_stop():
            loop.log_metrics(config.step_count, task.run_validation())
    if summary.saved_step < config.step_count:
        progress = f"{summary.saved_step} of {config.step_count} steps saved"
        raise StoppedBySignal(stop_request.signal_number, f"{progress}; the same command resumes")
    return summary


@dataclasses.dataclass
class _TrainingLoop:
    task: TrainingTask
    config: LoopConfig
    stop_request: StopRequest
    writer: TensorBoardWriter | None
    summary: TrainingSummary

    def run_steps(self) -> None:
        task, config = self.task, self.config
        initial_step, step_count = config.initial_step, config.step_count
        unlogged_metrics, log_time = [], time.monotonic()
        last_finite_step, is_save_due = initial_step, False
        with Progress(
            "training",
            step_count,
            "step",
            initial=initial_step,
            startup_message="compiling the first step",
            enabled=jax.process_index() == 0,
        ) as progress:
            batch = task.load_batch(initial_step)
            for step in range(initial_step + 1, step_count + 1):
                output = task.run_train_step(batch)
                is_last_step = self.should_stop() or step == step_count
                if step < step_count:
                    batch = task.load_batch(step)
                if output.is_finite:  # waits for the device
                    last_finite_step = step
                    unlogged_metrics.append(output.metrics)
                else:
                    self._record_skipped_step(step, last_finite_step)

                if unlogged_metrics and (step % config.log_every == 0 or is_last_step):
                    seconds = time.monotonic() - log_time
                    self.log_metrics(step, task.summarize_steps(unlogged_metrics, seconds))
                    unlogged_metrics, log_time = [], time.monotonic()
                progress.update(1, **self._get_losses(output))
                # A due save waits for a finite step, so that diverged weights are never saved.
                is_save_due |= step % config.save_every == 0 or is_last_step
                if is_save_due and step == last_finite_step:
                    task.save_checkpoint(step)
                    self.summary.saved_step, is_save_due = step, False
                    if is_last_step:
                        break
                if step % config.validate_every == 0:
                    self.log_metrics(step, task.run_validation())

    def should_stop(self) -> bool:
        """Copies any host's stop signal into `stop_request`. Every host must call it."""
        if signal_number := compute_max_over_hosts(self.stop_request.signal_number):
            self.stop_request.signal_number = signal_number
        return bool(signal_number)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self.summary.metrics |= {tag: x for tag, x in metrics.items() if math.isfinite(x)}
        if metrics and self.writer:
            self.writer.write_metrics(step, metrics)

    def _get_losses(self, output: StepOutput) -> dict[str, float]:
        metrics = self.summary.metrics
        losses = {"loss": metrics.get("train/loss", float(output.loss))}
        if "validation/loss" in metrics:
            losses["validation_loss"] = metrics["validation/loss"]
        return losses

    def _record_skipped_step(self, step: int, last_finite_step: int) -> None:
        self.summary.skipped_step_count += 1
        logger.warning("step %d is skipped: its loss or gradient is non-finite", step)
        if step - last_finite_step == MAX_CONSECUTIVE_SKIPS or step == self.config.step_count:
            detail = "no checkpoint was saved"
            if saved_step := self.summary.saved_step:
                detail = f"the last checkpoint is {self.task.get_checkpoint_path(saved_step)}"
            raise RunError(
                f"the loss or its gradient has been non-finite since step {last_finite_step + 1}, "
                f"and has changed no weight; {detail}. Try a lower train.optimizer.learning_rate"
            )
