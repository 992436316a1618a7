"""`run_training_loop`, with a task that only records its calls."""

import signal

import pytest
from etils import epath

from adageo_jax.core.errors import RunError
from adageo_jax.core.signals import StoppedBySignal
from adageo_jax.train.loop import LoopConfig, StepOutput, run_training_loop
from tests.support.training import read_curves


class RecordingTask:
    """A fake task that records its calls. Each step's loss equals the step number."""

    def __init__(self, non_finite_steps=(), stop_step=None):
        self.non_finite_steps, self.stop_step = non_finite_steps, stop_step
        self.step, self.saved_steps, self.is_closed = 0, [], False

    def load_batch(self, step_index):
        return step_index

    def run_train_step(self, batch):
        self.step = batch + 1
        if self.step == self.stop_step:
            signal.raise_signal(signal.SIGTERM)
        return StepOutput(self.step not in self.non_finite_steps, self.step, self.step)

    def summarize_steps(self, step_metrics, seconds):
        return {"train/loss": sum(step_metrics) / len(step_metrics)}

    def run_validation(self):
        return {"validation/loss": self.step}

    def save_checkpoint(self, step):
        self.saved_steps.append(step)

    def get_checkpoint_path(self, step):
        return f"checkpoints/{step}"

    def close(self):
        self.is_closed = True


def run_loop(task, directory, initial_step=0):
    config = LoopConfig(
        epath.Path(directory), initial_step, 10, log_every=3, save_every=4, validate_every=5
    )
    return run_training_loop(task, config)


def test_resumed_loop_follows_intervals_and_excludes_non_finite_steps(tmp_path):
    task = RecordingTask(non_finite_steps={4})
    summary = run_loop(task, tmp_path, initial_step=1)
    assert (summary.saved_step, summary.skipped_step_count) == (10, 1)
    assert task.saved_steps == [5, 8, 10] and task.is_closed
    assert summary.metrics == {"train/loss": 10, "validation/loss": 10}
    assert read_curves(tmp_path) == {
        "train/loss": {3: 2.5, 6: 5.5, 9: 8, 10: 10},
        "validation/loss": {5: 5, 10: 10},
    }


@pytest.mark.parametrize(("non_finite_steps", "expected_step"), [((), 2), ((2,), 3)])
def test_stop_signal_saves_next_finite_step(tmp_path, non_finite_steps, expected_step):
    task = RecordingTask(non_finite_steps, stop_step=2)
    with pytest.raises(StoppedBySignal, match=f"SIGTERM: {expected_step} of 10 steps saved"):
        run_loop(task, tmp_path)
    assert task.saved_steps == [expected_step] and task.is_closed


@pytest.mark.parametrize(
    ("non_finite_steps", "expected_message"),
    [
        (range(2, 7), "since step 2,.*no checkpoint was saved"),
        ([10], "since step 10,.*checkpoints/8"),
    ],
)
def test_divergence_ends_run(tmp_path, non_finite_steps, expected_message):
    task = RecordingTask(non_finite_steps)
    with pytest.raises(RunError, match=expected_message):
        run_loop(task, tmp_path)
    assert task.step == non_finite_steps[-1] and task.is_closed
