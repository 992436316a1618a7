"""Small datasets and runs for the tests of training."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from adageo_jax.core.actions import Action
from adageo_jax.data.trajectories import Route, write_trajectories
from adageo_jax.models.navigator import create_abstract_navigator, get_parameters
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.settings import Camera, Motion
from adageo_jax.train.config import Experiment
from adageo_jax.train.input_pipeline.batch import Window, collate_windows, prepare_frame
from adageo_jax.train.parameters import ParameterPartition
from adageo_jax.train.sharding import create_device_mesh, from_host
from adageo_jax.train.train_step import MicrobatchRunner, TrainStepFunctions
from tests.conftest import ROOT

TINY_CONFIG = Path(__file__).with_name("tiny_config.py")


def read_stored_weights(directory):
    stored = Checkpoint(directory)
    return dict(
        stored.read_weights(get_parameters(create_abstract_navigator(stored.manifest.model)))
    )


class GradientCalculator:
    """Computes a checkpoint's loss and gradients with the trainer's compiled functions."""

    def __init__(self, directory, **overrides):
        checkpoint = Checkpoint(directory)
        self.metadata = checkpoint.manifest
        self.prompt = PromptTokenizer(checkpoint.read_tokenizer())
        self.partition = ParameterPartition(self.metadata.model, Experiment().override(overrides))
        mesh, stored = create_device_mesh(jax.devices()[:1]), read_stored_weights(directory)
        self.functions = TrainStepFunctions(self.partition, self.prompt, mesh, 1)

        def load_weights(shapes):
            get_weight = self.partition.get_initial_weight
            return {name: from_host(get_weight(name, stored), shapes[name]) for name in shapes}

        self.trained = load_weights(self.functions.state_shapes.weights)
        self.frozen = load_weights(self.functions.frozen_shapes)

    def create_window(self, frames, instructions, action):
        suffixes = [self.prompt.tokenize_instruction(text).suffix_ids for text in instructions]
        pixels = [prepare_frame(frame, self.metadata) for frame in frames]
        return Window(pixels, [action] * len(frames), suffixes)

    def compute_gradients(self, microbatches, instruction_count, token_count):
        """Returns each microbatch's totals, and the mean gradients under a checkpoint's names."""
        runner = MicrobatchRunner(self.functions, self.trained, self.frozen)
        model, all_totals = self.metadata.model, []
        for windows in microbatches:
            batch = collate_windows(windows, model, self.prompt, instruction_count, token_count)
            totals = runner.accumulate_gradients(self.trained, batch)
            all_totals.append(jax.device_get(totals))
        label_count = sum(totals.label_count for totals in all_totals)
        means = {name: np.asarray(total) / label_count for name, total in runner.gradients.items()}
        return all_totals, self.partition.unstack_parameters(means)


def write_random_dataset(out, routes=6, seed=0, size=(32, 32), motion=None, words=(3, 5)):
    """Writes frames whose first pixel is (route, step, seed) and whose red encodes the action."""
    rng, (width, height) = np.random.default_rng(seed), size
    vocabulary = ["go", "left", "right", "past", "the", "sofa", "and", "stop"]

    def create_route(index):
        actions = (*map(Action, rng.integers(1, 4, rng.integers(4, 14))), Action.STOP)
        texts = [" ".join(rng.choice(vocabulary, rng.choice(words))) + f" {n}" for n in range(3)]
        frames = rng.integers(0, 60, (len(actions), height, width, 3), np.uint8)
        frames[..., 0] += 60 * np.uint8(actions)[:, None, None]
        frames[:, 0, 0] = [(index, step, seed) for step in range(len(actions))]
        return Route(name=str(index), actions=actions, instructions=texts), frames

    camera = Camera(width=width, height=height)
    write_trajectories(out, camera, motion or Motion(), map(create_route, range(routes)))
    return out


def build_train_arguments(data, out, *extra_flags, **settings):
    """The arguments of `adageo train` with the tiny config. `settings` override `train.*`."""
    flags = [f"--config.train.{key}={value}" for key, value in settings.items()]
    return list(
        map(
            str,
            ["train", "--config", TINY_CONFIG, "--data", data, "--out", out, *extra_flags, *flags],
        )
    )


def read_curves(run):
    """For each TensorBoard tag, the value at each step."""
    events = EventAccumulator(str(run / "logs")).Reload()
    return {
        tag: {event.step: event.value for event in events.Scalars(tag)}
        for tag in events.Tags()["scalars"]
    }


def assert_same_weights(directory, expected_directory, tolerance=0):
    actual, expected = map(read_stored_weights, (directory, expected_directory))
    assert actual.keys() == expected.keys()
    for name in actual:
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance, err_msg=name)


def launch_command(trigger, command, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.support.interrupted", trigger, *command],
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_exit(process, status):
    try:
        _, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, stderr
    return stderr


def run_and_stop_two_hosts(command, trigger="term at step 9"):
    """Runs two hosts, sends the second SIGTERM at `trigger`, and returns each one's stderr."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hosts = [f"--coordinator=127.0.0.1:{listener.getsockname()[1]}", "--processes=2"]
    processes = [
        launch_command(process_trigger, [*command, *hosts, f"--process-id={index}"])
        for index, process_trigger in enumerate(["never", trigger])
    ]
    try:
        return [wait_for_exit(process, 128 + signal.SIGTERM) for process in processes]
    finally:
        processes[1].kill()
