"""`adageo train` on a tiny model: its outputs, resuming, and input validation."""

import contextlib
import functools
import json
import os
import pty
import re
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from tensorboardX import record_writer

import adageo_jax
from adageo_jax.cli.main import main
from adageo_jax.core.output_directory import lock_output_directory
from adageo_jax.data.trajectories import Route, write_trajectories
from adageo_jax.settings import Camera, Motion
from adageo_jax.train import initialization, trainer
from adageo_jax.train.train_step import TrainStepFunctions
from adageo_jax.train.trainer import Trainer
from tests.support.training import (
    assert_same_weights,
    build_train_arguments,
    launch_command,
    read_curves,
    read_stored_weights,
    run_and_stop_two_hosts,
    wait_for_exit,
    write_random_dataset,
)


@pytest.fixture(scope="module", autouse=True)
def share_compiled_functions():
    """Runs with equal configs reuse their jitted functions and their initial weights."""
    cache = {}

    def get_functions(partition, prompt, mesh, step_count):
        training = partition.training.model_dump_json(exclude={"keep", "validate_every"})
        key = partition.config, partition.settings, training, step_count
        if key not in cache:
            cache[key] = TrainStepFunctions(partition, prompt, mesh, step_count)
        return cache[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "TrainStepFunctions", get_functions)
        create_weights = functools.cache(initialization.create_random_weights)
        patch.setattr(initialization, "create_random_weights", create_weights)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_random_dataset(tmp_path_factory.mktemp("data") / "noise")


@pytest.fixture(scope="module")
def reference(data, tmp_path_factory):
    """An uninterrupted run on one device."""
    directory = tmp_path_factory.mktemp("reference")
    held_out = write_random_dataset(directory / "held_out", seed=1)
    flags = "--validation", held_out
    assert main(build_train_arguments(data, directory / "run", *flags, validate_every=12)) == 0
    return directory / "run"


def list_saved_steps(directory):
    return sorted(int(path.name) for path in directory.iterdir() if path.name.isdecimal())


def test_loss_decreases_and_metrics_are_logged(reference):
    curves = read_curves(reference)
    losses = list(curves["train/loss"].values())
    assert len(losses) == 24 and losses[-1] < losses[0] / 5
    assert curves["validation/loss"][24] < curves["validation/loss"][12]
    assert {f"validation/accuracy_{action.name}" for action in adageo_jax.Action} < curves.keys()
    assert (
        curves["train/learning_rate"][2] == pytest.approx(3e-2)
        and not curves["train/learning_rate"][1]
    )
    assert min(curves["train/samples_per_second"].values()) > 0
    assert curves["fusion/gate_0"][1] == pytest.approx(1 / (1 + np.exp(-4)), abs=1e-6)
    assert curves["fusion/scale_0"][1] == 0.5 != curves["fusion/scale_0"][24]
    assert list_saved_steps(reference / "checkpoints") == [12, 18, 24]
    assert list_saved_steps(reference / "state") == [18, 24]


@pytest.mark.slow
def test_checkpoint_accuracy_matches_validation(data, reference, tmp_path, cli):
    """In the first nine steps, a window has every frame that the geometry cache has."""
    actions = tuple(map(adageo_jax.Action, [1, 2, 3, 1, 3, 2, 1, 0]))
    frames = np.random.default_rng(0).integers(0, 60, (8, 32, 32, 3), np.uint8)
    frames[..., 0] += np.uint8([60, 120, 60, 60, 180, 0, 120, 0])[:, None, None]
    route = Route(name="only", actions=actions, instructions=("go left", "stop"))
    write_trajectories(tmp_path / "few", Camera(width=32, height=32), Motion(), [(route, frames)])
    longer = {"steps": 120, "save_every": 120, "optimizer.learning_rate": 5e-3}
    validation = "--validation", tmp_path / "few"
    train_result = cli.json(*build_train_arguments(data, tmp_path / "run", *validation, **longer))

    policy = adageo_jax.load(train_result["checkpoint"], {"memory.kind": "full"})
    assert (policy.settings.camera.width, policy.settings.camera.height) == (32, 32)
    predictions = []
    for text in route.instructions:
        episode = policy.start(text)
        predictions.append([episode.step(frame).action for frame in frames])
    assert len(np.unique(predictions)) > 1
    for action in adageo_jax.Action:
        is_correct = np.array(predictions)[:, np.array(actions) == action] == action
        accuracy = train_result["figures"][f"validation/accuracy_{action.name}"]
        assert 100 * is_correct.mean() == pytest.approx(accuracy)


def test_run_directory_contains_no_absolute_path(reference):
    assert (reference / "state/24/commit_success.txt").exists()
    paths = [path for path in reference.rglob("*") if path.is_file()]
    assert not [path for path in paths if bytes(reference) in path.read_bytes()]


def test_only_vggt_is_frozen(reference):
    early, late = (read_stored_weights(reference / "checkpoints" / step) for step in ("12", "24"))
    same = {name for name in early if np.array_equal(early[name], late[name])}
    assert same == {name for name in early if name.startswith("geometry.") and "fusion" not in name}


@pytest.mark.slow
def test_killed_runs_resume_to_the_same_weights(data, reference, tmp_path, cli):
    command = build_train_arguments(data, tmp_path)
    for trigger in ("kill within the first checkpoint", "kill at step 9"):
        wait_for_exit(launch_command(trigger, command), -signal.SIGKILL)
    wait_for_exit(launch_command("kill within the second state", command), -signal.SIGKILL)
    for step in list_saved_steps(tmp_path / "checkpoints"):
        read_stored_weights(tmp_path / "checkpoints" / str(step))  # raises if it is incomplete
    assert 6 <= cli.json(*command)["resumed_from"] < 24
    assert_same_weights(tmp_path / "checkpoints" / "24", reference / "checkpoints" / "24")
    assert read_curves(tmp_path)["train/loss"][24] == read_curves(reference)["train/loss"][24]
    assert not [
        path for path in tmp_path.rglob("*") if "partial" in path.name or "tmp" in path.name
    ]


def test_finished_run_rewrites_missing_checkpoint(data, reference, tmp_path, cli):
    run = shutil.copytree(reference, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "24")
    assert cli.json(*build_train_arguments(data, run))["resumed_from"] == 24
    assert_same_weights(run / "checkpoints" / "24", reference / "checkpoints" / "24")


def assert_same_curve(run, reference):
    actual, expected = (read_curves(directory)["train/loss"] for directory in (run, reference))
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_eight_devices_stop_on_sigterm_and_one_resumes(data, reference, tmp_path, cli):
    command = build_train_arguments(data, tmp_path, micro_batch=1, remat="layers")
    errors = wait_for_exit(launch_command("term at step 9", command, JAX_NUM_CPU_DEVICES="8"), 143)
    assert "2 x 1 windows on each of 8 devices" in errors and "9 of 24 steps saved" in errors
    assert list_saved_steps(tmp_path / "checkpoints") == [6, 9]
    assert cli.json(*build_train_arguments(data, tmp_path))["resumed_from"] == 9
    assert_same_curve(tmp_path, reference)


@pytest.mark.slow
def test_two_processes_stop_together_and_one_resumes(data, reference, tmp_path, cli):
    errors = run_and_stop_two_hosts(build_train_arguments(data, tmp_path, remat="none"))
    assert all("9 of 24 steps saved" in stderr for stderr in errors)
    assert list_saved_steps(tmp_path / "checkpoints") == [6, 9]
    assert cli.json(*build_train_arguments(data, tmp_path))["resumed_from"] == 9
    assert_same_curve(tmp_path, reference)


@pytest.mark.slow
def test_two_processes_stop_while_loading(data, tmp_path):
    errors = run_and_stop_two_hosts(build_train_arguments(data, tmp_path), "term while loading")
    assert all("stopped by SIGTERM: 0 of 24 steps saved" in stderr for stderr in errors)


def test_hangup_saves_without_terminal_and_log_has_timestamps(
    data, reference, tmp_path, cli, monkeypatch
):
    controller, terminal_descriptor = pty.openpty()
    run_step, step_indices = Trainer.run_train_step, iter(range(1, 25))

    def send_hangup_at_step_5(self, batch):
        if next(step_indices) == 5:
            os.close(controller)
            signal.raise_signal(signal.SIGHUP)
        return run_step(self, batch)

    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case of `nohup`
    terminal = os.fdopen(terminal_descriptor, "w", buffering=1)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_train_step", send_hangup_at_step_5)
        patch.setattr(sys, "stderr", terminal)
        status = main(build_train_arguments(data, tmp_path))
    signal.signal(signal.SIGHUP, previous_handler)
    with contextlib.suppress(OSError):  # the closed terminal cannot be flushed
        terminal.close()
    assert status == 128 + signal.SIGHUP and list_saved_steps(tmp_path / "checkpoints") == [5]

    assert cli.json(*build_train_arguments(data, tmp_path))["resumed_from"] == 5
    assert_same_weights(tmp_path / "checkpoints" / "24", reference / "checkpoints" / "24")
    lines = cli.stderr.removesuffix("\n").split("\n")
    assert all(re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [^\r]+", line) for line in lines)
    assert re.findall(r"step (\d+): saved checkpoint", cli.stderr) == ["6", "12", "18", "24"]
    assert re.search(r"compiling the first step\n.* 6/24 steps, loss=\d", cli.stderr)


def patch_infinite_gradients(monkeypatch, steps):
    """Makes a gradient infinite at `steps`, and returns the state before each step."""
    run_step, before = Trainer.run_train_step, []

    def run_with_infinite_gradient(self, batch):
        before.append(jax.tree.map(np.array, self.state))
        if len(before) in steps:
            self.runner.gradients["embedding"] += np.inf
        return run_step(self, batch)

    monkeypatch.setattr(Trainer, "run_train_step", run_with_infinite_gradient)
    return before


def test_non_finite_step_leaves_state_unchanged(data, tmp_path, cli, monkeypatch):
    before = patch_infinite_gradients(monkeypatch, {6})
    assert cli.json(*build_train_arguments(data, tmp_path, keep=9))["skipped_steps"] == 1
    jax.tree.map(np.testing.assert_array_equal, before[6], before[5])
    assert not np.array_equal(before[7].weights["embedding"], before[6].weights["embedding"])
    assert list_saved_steps(tmp_path / "checkpoints") == [7, 12, 18, 24]


@pytest.mark.slow
def test_diverged_run_stops_at_last_finite_checkpoint(data, reference, tmp_path, cli, monkeypatch):
    patch_infinite_gradients(monkeypatch, range(15, 25))
    message = cli.error(*build_train_arguments(data, tmp_path, keep=1))
    assert "non-finite since step 15" in message and "checkpoints/12" in message
    assert list_saved_steps(tmp_path / "checkpoints") == [12]
    assert_same_weights(tmp_path / "checkpoints" / "12", reference / "checkpoints" / "12")


@pytest.mark.slow
def test_full_disk_preserves_last_checkpoint(data, reference, tmp_path, cli, monkeypatch):
    run_step, limits, calls = Trainer.run_train_step, resource.getrlimit(resource.RLIMIT_FSIZE), []

    def run_and_limit_file_size(self, batch):
        calls.append(1)
        if len(calls) == 18:
            while (
                not (tmp_path / "checkpoints" / "12").exists()
                or not (tmp_path / "state/12").exists()
            ):
                time.sleep(0.01)
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
        return run_step(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_train_step", run_and_limit_file_size)
        try:
            message = cli.error(*build_train_arguments(data, tmp_path, keep=1))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot save" in message and "disk full" in message
    assert_same_weights(tmp_path / "checkpoints" / "12", reference / "checkpoints" / "12")
    assert cli.json(*build_train_arguments(data, tmp_path))["resumed_from"] == 12
    assert_same_weights(tmp_path / "checkpoints" / "24", reference / "checkpoints" / "24")


def test_log_write_error_ends_run(data, tmp_path, cli, monkeypatch):
    with Path("/dev/full").open("wb", buffering=0) as full_device:
        monkeypatch.setattr(record_writer, "open_file", lambda _: full_device)
        assert "No space left" in cli.error(*build_train_arguments(data, tmp_path))


@pytest.mark.slow
def test_recordings_then_lora_then_replay(reference, tmp_path, cli):
    """The operator turns left at a frame where the trained policy does not."""
    recording, start = tmp_path / "robot" / "walk", reference / "checkpoints" / "24"
    (recording / "frames").mkdir(parents=True)
    for step in range(3):
        Image.new("RGB", (32, 32), (90, 30, 30)).save(recording / "frames" / f"{step}.png")
    (recording / "instruction.txt").write_text("Spin round.\n")
    (recording / "actions.txt").write_text("TURN_LEFT\nTURN_LEFT\nSTOP\n")
    cli.json("collect", "--recordings", recording.parent, "--out", tmp_path / "data")
    settings = {"lora.rank": 4, "lora.alpha": 8, "vision_blocks": False, "save_every": 100}
    run = cli.json(
        *build_train_arguments(tmp_path / "data", tmp_path / "run", "--init", start, **settings)
    )

    def replay(checkpoint):
        frames = ["--frames", recording / "frames", "--instruction", "Spin round."]
        options = ["--checkpoint", checkpoint, "--config.memory.kind=full"]
        return cli.json("replay", *options, *frames)["actions"][:2]

    assert replay(start) != [2, 2] == replay(run["checkpoint"])
    before, after = read_stored_weights(start), read_stored_weights(run["checkpoint"])
    assert before.keys() == after.keys()
    changed_names = {name for name in before if not np.array_equal(before[name], after[name])}
    in_decoder = {name for name in before if name.startswith("decoder.") and "kernel" in name}
    assert {
        n for n in changed_names if not n.startswith(("vision.merger", "geometry.fusion"))
    } == in_decoder
    update = after["decoder.layers.0.up.kernel"] - before["decoder.layers.0.up.kernel"]
    assert np.linalg.matrix_rank(update, tol=1e-4) == 4


@pytest.mark.parametrize(
    "change, expected_message",
    [
        ({"sizes.decoder.width": 64}, "train.sizes.decoder.width was 32, and is now 64"),
        ({"fusion": "()"}, "train.fusion was [[0, 0]], and is now []"),
        ({"batch_size": 8}, "train.batch_size was 16, and is now 8"),
    ],
)
def test_changed_config_cannot_resume(data, reference, cli, change, expected_message):
    assert expected_message in cli.error(*build_train_arguments(data, reference, **change))


def test_changed_data_and_foreign_or_locked_directories_are_rejected(
    data, reference, tmp_path, cli
):
    assert "data was" in cli.error(*build_train_arguments(reference.parent / "held_out", reference))
    assert "not an empty directory" in cli.error(
        *build_train_arguments(data, reference / "checkpoints")
    )
    with lock_output_directory(
        reference / "run.json", json.loads((reference / "run.json").read_text())
    ):
        assert "another command is writing" in cli.error(*build_train_arguments(data, reference))


def test_incompatible_datasets_are_rejected(data, tmp_path, cli):
    out = tmp_path / "run"
    wide_dataset = write_random_dataset(tmp_path / "wide", 1, size=(64, 32))
    coarse = write_random_dataset(tmp_path / "coarse", 1, motion=Motion(turn=30))
    assert "cannot mix motions" in cli.error(*build_train_arguments(data, out, "--data", coarse))
    assert "cannot mix motions" in cli.error(
        *build_train_arguments(data, out, "--validation", coarse)
    )
    assert "--config.motion.turn=30" in cli.error(*build_train_arguments(coarse, out))
    assert "32x32 and 64x32" in cli.error(*build_train_arguments(data, out, "--data", wide_dataset))
    assert "positive number for each" in cli.error(
        *build_train_arguments(data, out, "--weights", 1, 2)
    )
    assert not out.exists()


def test_invalid_settings_are_rejected(data, tmp_path, cli, monkeypatch):
    out = tmp_path / "run"
    assert "give --init" in cli.error("train", "--data", data, "--out", out)
    assert "there are 1 levels" in cli.error(*build_train_arguments(data, out, fusion="((3,0),)"))
    assert "unknown setting 'train.batch'" in cli.error(*build_train_arguments(data, out, batch=1))
    assert "give all of --coordinator" in cli.error(
        *build_train_arguments(data, out, "--processes", 2)
    )
    monkeypatch.setattr(jax, "device_count", lambda: 3)
    assert "batch_size=16 is not divisible by 3 devices" in cli.error(
        *build_train_arguments(data, out)
    )
    assert not out.exists()


def test_corrupt_frame_error_names_file(data, tmp_path, cli):
    corrupt_dataset = shutil.copytree(data, tmp_path / "data")
    [records] = corrupt_dataset.glob("*.array_record")
    content = bytearray(records.read_bytes())
    content[50_000] ^= 1
    records.write_bytes(content)
    message = cli.error(*build_train_arguments(corrupt_dataset, tmp_path / "run"))
    assert f"{records} is damaged: cannot read step" in message and "\n" not in message
