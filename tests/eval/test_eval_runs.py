"""Evaluation runs that are batched, sharded, resumed or interrupted."""

import errno
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from adageo_jax import InputError, RunError
from adageo_jax.cli.main import main
from adageo_jax.core.errors import WorkerError
from adageo_jax.data.frames import read_frames
from adageo_jax.eval.runs import RunWriter, StoredRun
from adageo_jax.rollout import runner
from adageo_jax.sim.houses.simulator import HouseSimulator
from tests.conftest import ROOT
from tests.support.generated import (
    build_eval_arguments,
    copy_house_dataset,
    get_house_dataset,
    read_result_rows,
)

EXPERT = "--agent", "expert"


@pytest.fixture(scope="module")
def reference_run(tiny_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    flags = "--checkpoint", tiny_checkpoint, "--in-flight=1", "--record=1"
    assert main(list(map(str, build_eval_arguments(get_house_dataset(), directory, *flags)))) == 0
    rows = read_result_rows(directory)
    assert len({str(row["logprobs"]) for row in rows}) == 12
    assert sum(row["steps"] for row in rows) > 48
    return directory


def build_reference_arguments(tiny_checkpoint, directory, *flags):
    return build_eval_arguments(
        get_house_dataset(),
        directory,
        "--checkpoint",
        tiny_checkpoint,
        "--record=1",
        "--in-flight=3",
        *flags,
    )


def test_batched_episodes_give_the_unbatched_rows(cli, tiny_checkpoint, reference_run, tmp_path):
    result = cli.json(*build_reference_arguments(tiny_checkpoint, tmp_path, "--in-flight=4"))
    for row, expected in zip(
        read_result_rows(tmp_path), read_result_rows(reference_run), strict=True
    ):
        # Batched matmuls round differently, and the rows keep four decimals.
        np.testing.assert_allclose(row.pop("logprobs"), expected.pop("logprobs"), atol=1.5e-4)
        assert row == expected
    [usage] = StoredRun(tmp_path).read_jobs()[0]["seats"]
    assert (result["in_flight"], usage["untimed_steps"]) == (4, 2)
    assert result["action_share"] < 0.5 and "WARNING: the action tokens" in cli.stderr
    assert result["cache_mib"] == 40 * 2 * 16 * 4 / 2**20  # entries of float32 keys and values


@pytest.mark.parametrize("shards", [("0/3", "2/3", "1/3"), ("2/2", "1/2")])
def test_merged_shards_give_the_unsharded_rows(
    cli, tiny_checkpoint, reference_run, tmp_path, shards
):
    for shard in shards[:-1]:
        printed = cli.text(*build_reference_arguments(tiny_checkpoint, tmp_path, "--shard", shard))
        assert "INCOMPLETE" in printed and not (tmp_path / "summary.json").exists()
    assert cli.json(*build_reference_arguments(tiny_checkpoint, tmp_path, "--shard", shards[-1]))[
        "complete"
    ]
    assert read_result_rows(tmp_path) == read_result_rows(reference_run)


@pytest.mark.slow
def test_killed_run_on_two_devices_resumes_to_the_same_rows(
    cli, tiny_checkpoint, reference_run, tmp_path
):
    arguments = list(map(str, build_reference_arguments(tiny_checkpoint, tmp_path)))
    command = [
        sys.executable,
        "-m",
        "tests.support.interrupted",
        "kill after five episodes",
        *arguments,
    ]
    killed = subprocess.run(
        [*command, "--in-flight=2"],
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
        capture_output=True,
        text=True,
    )
    assert killed.returncode == -signal.SIGKILL
    assert "4 at a time" in killed.stderr or os.environ.get("JAX_PLATFORMS") != "cpu"
    assert len(read_result_rows(tmp_path)) == 5 and not (tmp_path / "summary.json").exists()
    with (tmp_path / "episodes.jsonl").open("a") as rows:
        rows.write('{"episode_id": "12", "scene')
    assert cli.json(*arguments)["complete"] and "7 episodes to run" in cli.stderr
    assert read_result_rows(tmp_path) == read_result_rows(reference_run)


def test_recording_has_the_frames_and_retention_snapshots(reference_run):
    first, *others = read_result_rows(reference_run)
    assert {row["recording"] for row in others} == {None}
    frames = list(read_frames(reference_run / f"{first['recording']}.mp4"))
    with np.load(reference_run / f"{first['recording']}.npz") as stored:
        steps, fractions = stored["steps"], stored["shares"]
    assert len(frames) == len(steps) == len(first["logprobs"]) == 5
    assert fractions.shape == (5, 5, 1, 2) and (fractions[0, 0] == 255).all()
    assert 0 < fractions[-1].mean() < 255


@pytest.mark.slow
def test_shards_started_together_share_the_directory(tmp_path):
    command = [
        sys.executable,
        "-m",
        "adageo_jax",
        *build_eval_arguments(get_house_dataset(), tmp_path, *EXPERT),
    ]
    jobs = [subprocess.Popen([*command, f"--shard={index}/4"]) for index in range(4)]
    assert [job.wait() for job in jobs] == [0] * 4
    assert [row["episode_id"] for row in read_result_rows(tmp_path)] == list(map(str, range(1, 13)))
    assert json.loads((tmp_path / "summary.json").read_text())["sr"] == 100


def test_moved_complete_run_is_summarized_without_loading_the_policy(cli, policy, tmp_path):
    first = cli.json(
        *build_eval_arguments(get_house_dataset(), tmp_path / "run", *policy.flags, "--limit=2")
    )
    data, run = (
        shutil.copytree(get_house_dataset(), tmp_path / "data"),
        (tmp_path / "run").rename(tmp_path / "b"),
    )
    second = cli.json(*build_eval_arguments(data, run, *policy.flags, "--limit=2"))
    cli.json(*build_eval_arguments(data, run, *policy.flags, "--limit=2", "--record=1"))
    assert "1 episodes had already finished with no recording" in cli.stderr
    assert policy.load_count == 1 and second == first | {"data": str(data), "out": str(run)}


def test_resume_rejects_changed_options(cli, policy, checkpoint, tmp_path):
    run = tmp_path / "run"
    arguments = build_eval_arguments(get_house_dataset(), run, *policy.flags, "--shard=0/6")
    cli.json(*arguments)
    before = list(StoredRun(run).read_rows())
    other = copy_house_dataset(
        tmp_path / "data", lambda es: es[-1].update(start_rotation=[0, 0, 0, 1])
    )
    for flags, message in [
        (["--config.memory.budget=50"], "settings.memory.budget was 40, and is now 50"),
        (["--checkpoint", checkpoint], "checkpoint_fingerprint was"),
        (["--dtw=fastdtw"], "protocol.dtw was exact"),
        (["--data", other], "episodes_fingerprint was"),
        (["--limit=5"], "chosen_episodes was 12"),
        (["--teacher-forced"], "teacher_forced was False"),
    ]:
        assert message in cli.error(*arguments, *flags)
    assert list(StoredRun(run).read_rows()) == before and policy.load_count == 1


def test_only_one_of_two_conflicting_commands_stores_rows(tmp_path):
    first, second = (RunWriter(tmp_path, {"split_episodes": n}, f"{n}") for n in (1, 2))
    second.add({"episode_id": "1"})
    with pytest.raises(InputError, match="split_episodes was 2, and is now 1"):
        first.add({"episode_id": "2"})
    assert StoredRun(tmp_path).read_finished_ids() == {"1"}


@pytest.mark.parametrize(
    "files",
    [
        {"notes.txt": "mine"},
        {"run.json": '{"format_version": 1, "train": {}}'},
        {"episodes.jsonl": '{"episode_id": "1"}\n', "summary.json": '{"format_version": 1}'},
    ],
)
def test_unrelated_directory_is_rejected_and_unchanged(cli, tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert "not a run to resume" in cli.error(
        *build_eval_arguments(get_house_dataset(), tmp_path, *EXPERT)
    )
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_failed_episode_is_skipped_and_the_run_is_resumable(cli, tmp_path, monkeypatch):
    reset, attempts = HouseSimulator.reset, []

    def reset_or_fail(simulator, episode):
        if episode.episode_id == "8":
            attempts.append(simulator)
            raise WorkerError("it died")
        reset(simulator, episode)

    arguments = build_eval_arguments(get_house_dataset(), tmp_path, *EXPERT)
    monkeypatch.setattr(HouseSimulator, "reset", reset_or_fail)
    assert cli.error(*arguments).endswith("The first was episode 8: it died")
    assert len(set(attempts)) == 3 and len(read_result_rows(tmp_path)) == 11
    assert not (tmp_path / "summary.json").exists()
    monkeypatch.undo()
    with (tmp_path / "episodes.jsonl").open("a") as file:
        file.write('{"episode_id": "8", "scene')  # as a killed job leaves it
    assert cli.json(*arguments)["episodes"] == 12


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_stop_signal_ends_workers_and_retains_finished_rows(cli, policy, tmp_path, signal_number):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # `nohup` ignores it
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    steps, threads = itertools.count(), threading.active_count()
    policy.before_step = lambda _: next(steps) == 350 and os.kill(os.getpid(), signal_number)
    cli.text(
        *build_eval_arguments(get_house_dataset(), tmp_path, *policy.flags, "--in-flight=3"),
        status=128 + signal_number,
    )
    assert 0 < len(read_result_rows(tmp_path)) < 12 and threading.active_count() <= threads + 1
    assert (
        cli.json(*build_eval_arguments(get_house_dataset(), tmp_path, *policy.flags))["sr"] == 100
    )


def test_stop_signal_does_not_wait_for_compilation(cli, policy, tmp_path, monkeypatch):
    step_indices, compiled = itertools.count(), threading.Event()

    def wait_in_step(rgb):
        if next(step_indices) == 150:
            os.kill(os.getpid(), signal.SIGTERM)
            compiled.wait(60)

    policy.before_step = wait_in_step
    monkeypatch.setattr(runner, "STOP_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(os, "_exit", sys.exit)
    with pytest.raises(SystemExit, match="143"):
        cli.text(
            *build_eval_arguments(get_house_dataset(), tmp_path, *policy.flags, "--in-flight=1")
        )
    compiled.set()
    assert read_result_rows(tmp_path) and StoredRun(tmp_path).read_jobs()


def test_progress_is_logged_and_changes_no_result(cli, policy, tmp_path, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    policy.action_mass = 0.01
    result = cli.json(
        *build_eval_arguments(get_house_dataset(), tmp_path, *policy.flags, "--limit=2")
    )
    assert result["action_share"] == 0.01 and result["steps_per_second"] > 0
    assert re.search(r"evaluating: compiling.* 0/2 episodes.* 2/2 .*SR=100", cli.stderr, re.DOTALL)


def test_a_full_disk_names_the_file(tmp_path):
    writer = RunWriter(tmp_path, {"split_episodes": 1}, None)
    (tmp_path / "episodes.jsonl").symlink_to("/dev/full")
    with pytest.raises(RunError, match=r"episodes\.jsonl: No space .* the same command resumes"):
        writer.add({"episode_id": "1"})


@pytest.mark.parametrize(
    "name",
    ["run.json", "jobs/", ".mp4", "episodes.jsonl", "summary.json"],
)
def test_each_write_error_names_its_path(cli, tmp_path, monkeypatch, name):
    def sync_or_fail(descriptor):
        paths = (path for path in tmp_path.rglob(".partial-*") if name in str(path))
        if any(os.path.samestat(path.stat(), os.fstat(descriptor)) for path in paths):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync_or_fail)
    flags = *EXPERT, "--limit=1", "--record=1", "--config.camera.width=16"
    message = cli.error(
        *build_eval_arguments(get_house_dataset(), tmp_path, *flags, "--config.camera.height=16")
    )
    assert f"cannot write {tmp_path}/" in message and name in message
