"""Times each interface on the `small` benchmark model, with non-default inputs.

python -m tests.benchmarks.measure_width SCRATCH_DIRECTORY [python|commands]

Not a pytest test. A command runs once to compile, and then twice on a small and a large input. The
difference gives the time per item, and the remainder is the startup time.
"""

import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
from PIL import Image

import adageo_jax
from adageo_jax.bench.full_state import wait_for_step
from adageo_jax.bench.random_checkpoint import RandomCheckpoint, create_instruction
from adageo_jax.bench.sizes import create_benchmark_experiment
from adageo_jax.models.navigator import create_abstract_navigator, get_parameters
from adageo_jax.policy.checkpoint import write_checkpoint
from adageo_jax.sim.houses.config import HouseDatasetConfig
from adageo_jax.sim.houses.dataset import write_dataset

EXPERIMENT = create_benchmark_experiment("small", None, {})
SIZE = EXPERIMENT.camera.width, EXPERIMENT.camera.height


def get_checkpoint(scratch):
    if not (out := scratch / "checkpoint").exists():
        source = RandomCheckpoint(EXPERIMENT)
        weights = dict(
            source.read_weights(get_parameters(create_abstract_navigator(source.manifest.model)))
        )
        metadata = source.manifest.model_copy(update={"settings": EXPERIMENT.settings})
        out.mkdir(parents=True)
        write_checkpoint(out, metadata, source.read_tokenizer(), weights)
    return out


def generate_frames(size, count):
    """Yields smooth images, whose decoding time is that of photographs."""
    rng = np.random.default_rng(0)
    tiles = (Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8)) for _ in range(8))
    return itertools.islice(itertools.cycle([np.asarray(c.resize(size)) for c in tiles]), count)


def measure_python_api(scratch):
    def measure_episode(policy, size=SIZE, word_count=40, step_count=41):
        """Returns each step's latency. The first includes starting the episode."""
        images, times = list(generate_frames(size, step_count)), [time.perf_counter()]
        episode = policy.start(create_instruction(word_count))
        for rgb in images:
            episode.step(rgb)
            wait_for_step(episode)
            times.append(time.perf_counter())
        return 1000 * np.diff(times)

    def report_timing(name, policy, **inputs):
        measure_episode(policy, **inputs, step_count=2)
        first_time = np.median([measure_episode(policy, **inputs, step_count=1) for _ in range(5)])
        later = measure_episode(policy, **inputs)[25:].mean()
        print(f"{name}: first step {first_time:.0f} ms, steps 25 to 40 {later:.0f} ms", flush=True)

    default_policy = adageo_jax.load(get_checkpoint(scratch))
    report_timing("default", default_policy)
    report_timing("300 words", default_policy, word_count=300)
    report_timing("1600x1120", default_policy, size=(1600, 1120))
    report_timing("217x301", default_policy, size=(217, 301))
    for kind in "window", "full", "ghost", "infinitevggt":
        report_timing(kind, adageo_jax.load(get_checkpoint(scratch), {"memory.kind": kind}))
    report_timing("int8", adageo_jax.load(get_checkpoint(scratch), {"quantization": "int8"}))
    report_timing("default again", default_policy)


def measure_commands(scratch):
    directory = get_checkpoint(scratch)
    output_paths = (scratch / f"out{time.time_ns()}" for _ in itertools.count())

    def time_command(*arguments):
        startup_seconds = time.perf_counter()
        command = [sys.executable, "-m", "adageo_jax", *map(str, arguments), "--json"]
        process = subprocess.run(command, capture_output=True, text=True)
        assert not process.returncode, process.stderr
        return time.perf_counter() - startup_seconds, json.loads(process.stdout)

    def report_timing(name, arguments, sizes, items=lambda size, result: size, compiles=False):
        if compiles:
            time_command(*arguments(sizes[0]))
        runs = [
            min((time_command(*arguments(n)) for _ in range(2)), key=lambda run: run[0])
            for n in sizes
        ]
        (small_count, small_seconds), (large_count, large_seconds) = (
            (items(size, out), seconds) for size, (seconds, out) in zip(sizes, runs, strict=True)
        )
        item_seconds = (large_seconds - small_seconds) / (large_count - small_count)
        startup_seconds = small_seconds - small_count * item_seconds
        summary = f"{startup_seconds:.1f} s + {1000 * item_seconds:.1f} ms each"
        print(f"{name}: {summary} ({small_count}, {large_count})", flush=True)

    def write_video(count):
        with av.open(path := next(output_paths).with_suffix(".mp4"), "w") as file:
            stream = file.add_stream("h264", 10, width=1600, height=1120)
            for rgb in generate_frames((1600, 1120), count):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
            file.mux(stream.encode())
        return path

    def build_replay(count):
        flags = "--checkpoint", directory, "--frames", write_video(count)
        return "replay", *flags, "--instruction", "Go."

    def build_collect(count):
        return "collect", *split, "--out", next(output_paths), "--limit", count, *camera

    def build_eval(count):
        flags = "--checkpoint", directory, "--limit", count, "--config.max_steps=12"
        return "eval", *split, "--out", next(output_paths), *flags

    def build_train(steps):
        flags = ["fusion=None", "batch_size=2", f"steps={steps}", "buckets=(192,)"]
        flags = [f"--config.train.{flag}" for flag in flags]
        return "train", "--init", directory, "--data", data, "--out", next(output_paths), *flags

    write_dataset(houses := next(output_paths), HouseDatasetConfig(train_houses=1, val_houses=4))
    split = "--data", houses, "--split", "val_unseen"
    camera = f"--config.camera.width={SIZE[0]}", f"--config.camera.height={SIZE[1]}"
    report_timing("replay, a frame", build_replay, [9, 49], compiles=True)
    report_timing("collect, a frame", build_collect, [6, 60], lambda _, result: result["frames"])
    report_timing("eval, a step", build_eval, [1, 6], count_steps, True)
    data = time_command(*build_collect(6))[1]["out"]
    report_timing("train, a sample", build_train, [1, 5], lambda count, _: 2 * count, compiles=True)
    export_path = next(output_paths)
    export_seconds, _ = time_command("export", "--checkpoint", directory, "--out", export_path)
    print(f"export: {export_seconds:.1f} s")
    sources = "--policy", export_path / "policy", "--vggt", export_path / "vggt"
    print(f"convert: {time_command('convert', *sources, '--out', next(output_paths))[0]:.1f} s")


def count_steps(_, result):
    rows = (Path(result["out"]) / "episodes.jsonl").read_text().splitlines()
    return sum(json.loads(row)["steps"] for row in rows)


if __name__ == "__main__":
    scratch, *stages = sys.argv[1:]
    for stage in stages or ["python", "commands"]:
        {"python": measure_python_api, "commands": measure_commands}[stage](Path(scratch))
