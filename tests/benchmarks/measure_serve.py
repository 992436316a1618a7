"""Measures the server's overhead and reliability for the docs. It is not a pytest test.

export PYTHONPATH=client
python -m tests.benchmarks.measure_serve overhead
python -m tests.benchmarks.measure_serve rejections
python -m tests.benchmarks.measure_serve soak [CHECKPOINT]
python -m tests.benchmarks.measure_serve houses CHECKPOINT DATA PYTHON_3_8
"""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import adageo_jax
from adageo_client import Client
from adageo_jax.core.subprocesses import run_commands_concurrently
from adageo_jax.settings import Camera, Motion, Settings
from adageo_jax.sim.scenes import find_scene_directory, open_simulator
from tests.support import soak
from tests.support.agents import write_random_checkpoint
from tests.support.generated import (
    SPLIT,
    build_eval_arguments,
    get_house_dataset,
    iterate_episode_cases,
    read_result_rows,
)
from tests.support.serving import TOKEN, encode_test_image, run_robot_episodes, send_request

# Runs `adageo` with a zero-latency fake policy.
FAKE_POLICY_PROGRAM = """
import sys
from adageo_jax.cli.main import main
from adageo_jax.policy import replica
from tests.support.serving import HashingPolicy
replica.load_replicas = HashingPolicy().load_replicas
sys.exit(main())
"""


@contextlib.contextmanager
def start_server_process(*flags, program=("-m", "adageo_jax"), **environment):
    """Yields a ready `adageo serve` subprocess, with a `url` attribute."""
    command = [sys.executable, *program, "serve", "--port=0", *map(str, flags)]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(command, env=os.environ | environment, **options) as process:
        try:
            log = ""
            while not (match := re.search(r"ready at (\S+),", log)):
                log += (line := process.stderr.readline())
                assert line, log
            threading.Thread(target=process.stderr.read, daemon=True).start()
            process.url = match[1]
            yield process
        finally:
            process.terminate()
        assert process.wait() == 0


def start_fake_server(temporary_directory, *flags):
    checkpoint = temporary_directory / "tiny"
    size = "--config.camera.width=640", "--config.camera.height=480", "--config.max_steps=400"
    if not checkpoint.exists():
        write_random_checkpoint(checkpoint)
    flags = "--checkpoint", checkpoint, *size, *flags
    return start_server_process(*flags, program=("-c", FAKE_POLICY_PROGRAM), ADAGEO_TOKEN=TOKEN)


def render_test_image(width, height, image_format="JPEG"):
    """Renders a generated house with sensor noise, so that it compresses like a photo."""
    _, episode, _ = next(iterate_episode_cases())
    camera = Camera(width=width, height=height)
    with open_simulator(
        find_scene_directory(get_house_dataset()), camera, Motion(), None
    ) as simulator:
        simulator.reset(episode)
        rgb = simulator.render() + np.random.default_rng(0).normal(0, 6, (height, width, 3))
    return encode_test_image(
        Image.fromarray(rgb.clip(0, 255).astype(np.uint8)), image_format, quality=90
    )


def time_steps(label, url, upload, step_count, hfov=None):
    """Prints the serving overhead: the client's latency minus the policy's `step` time."""
    times = []
    with Client(url, TOKEN, timeout=60).open("Walk on.", hfov) as episode:
        for _ in range(step_count):
            start_time = time.perf_counter()
            timings = episode.step(upload).timings
            latency_ms = 1000 * (time.perf_counter() - start_time)
            times.append([latency_ms - timings["policy_ms"], *timings.values()])
    overhead_ms, decode_ms, policy_ms, record_ms = np.median(times, axis=0)
    print(
        f"{label}, {len(upload) // 1024} KiB: adds {overhead_ms:.2f} ms "
        f"(decoding {decode_ms:.2f}, recording {record_ms:.2f}) to {policy_ms:.1f}; "
        f"99th percentile {np.percentile(times, 99, 0)[0]:.2f}"
    )


def measure_overhead(temporary_directory):
    default_image, wide_image = render_test_image(640, 480), render_test_image(1280, 720)
    with start_fake_server(temporary_directory) as server:
        time_steps("640x480 JPEG", server.url, default_image, 400)
        time_steps("640x480 JPEG, 69 degrees", server.url, default_image, 400, 69)
        time_steps("640x480 JPEG, 90 degrees", server.url, default_image, 400, 90)
        time_steps("640x480 PNG", server.url, render_test_image(640, 480, "PNG"), 100)
        time_steps("1280x720 JPEG, 69 degrees", server.url, wide_image, 100, 69)
        time_steps("1920x1080 JPEG, 69 degrees", server.url, render_test_image(1920, 1080), 100, 69)
    with start_fake_server(
        temporary_directory, "--record", temporary_directory / "recordings"
    ) as server:
        time_steps("640x480 JPEG, recorded", server.url, default_image, 100)
        time_steps("640x480 JPEG, 69 degrees, recorded", server.url, default_image, 100, 69)


def measure_rejections(temporary_directory):
    valid_image, token = render_test_image(640, 480), {"Authorization": f"Bearer {TOKEN}"}
    requests = {
        "truncated": (valid_image[: len(valid_image) // 2], token),
        "bomb of 13,000 x 13,000": (encode_test_image(Image.new("1", (13_000, 13_000))), token),
        "17 MiB": (bytes(17 * 2**20), token),
        "wrong token": (valid_image, {"Authorization": "Bearer wrong"}),
    }
    with (
        start_fake_server(temporary_directory) as server,
        Client(server.url, TOKEN).open("Walk on.") as episode,
    ):
        for label, (body, headers) in requests.items():
            path = f"/v1/episodes/{episode.id}/steps/{episode.steps}"
            start_time = time.perf_counter()
            statuses = {
                send_request(server.url, "POST", path, body, **headers)[0] for _ in range(20)
            }
            print(f"{label}: {statuses} in {(time.perf_counter() - start_time) * 50:.1f} ms")
            episode.step(valid_image)


def measure_soak(temporary_directory, checkpoint=None):
    checkpoint = checkpoint or write_random_checkpoint(temporary_directory / "tiny")
    policy = adageo_jax.load(checkpoint, {"max_steps": 60})
    camera, usage_by_step = policy.settings.camera, {}
    image_size = camera.width, camera.height
    scripts = soak.create_episode_scripts(policy, image_size, script_count=24, step_count=50)
    flags = "--config.max_steps=60", "--max-episodes=24", "--idle-timeout=5"
    with start_server_process("--checkpoint", checkpoint, *flags) as server:

        def record_usage(total_steps):
            if total_steps % 1000 == 0:
                usage_by_step[total_steps] = server.memory_info().rss // 2**20, server.num_fds()

        start_time = time.monotonic()
        counts = soak.run_soak_test(server.url, scripts, 10_000, on_step=record_usage)
        print(
            f"every response was correct, in {time.monotonic() - start_time:.0f} s: {dict(counts)}"
        )
        time.sleep(6)
        print("MiB and open files by step:", usage_by_step)
        print("open episodes afterwards:", Client(server.url).info()["open_episodes"])


def compare_with_evaluation(temporary_directory, checkpoint, data, python):
    [summary] = run_commands_concurrently(
        [build_eval_arguments(data, temporary_directory / "run", "--checkpoint", checkpoint)]
    )
    rows, settings = read_result_rows(temporary_directory / "run"), Settings(**summary["settings"])
    with start_server_process("--checkpoint", checkpoint) as server:
        trajectories = list(run_robot_episodes(python, server.url, settings, Path(data), SPLIT))
    matches = [
        trajectory.items() <= row.items()
        for trajectory, row in zip(trajectories, rows, strict=True)
    ]
    success_count = sum(row["success"] for row in itertools.compress(rows, matches))
    step_count = sum(row["steps"] for row in rows)
    print(
        f"{sum(matches)} of {len(rows)} episodes, of {step_count} steps in all, "
        f"have eval's actions and positions; SR {100 * success_count / len(rows):.1f} from those, "
        f"and {summary['sr']:.1f} in eval"
    )
    assert all(matches)


if __name__ == "__main__":
    stages = {
        "overhead": measure_overhead,
        "rejections": measure_rejections,
        "soak": measure_soak,
        "houses": compare_with_evaluation,
    }
    with tempfile.TemporaryDirectory() as directory:
        stages[sys.argv[1]](Path(directory), *sys.argv[2:])
