"""Writes the archive and the frozen examples. It must be run under release 0.5.0.

Copy this package into a checkout of that release, and run from its root:

    JAX_PLATFORMS=cpu python -m tests.compatibility.write_fixtures

A run is left unfinished by deleting, from a complete one, what was written after some moment.
"""

import contextlib
import gzip
import importlib.metadata
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

import adageo_jax
from adageo_jax.cli.main import COMMANDS, main
from adageo_jax.data.trajectories import Trajectories
from tests.compatibility import scenarios
from tests.compatibility.scenarios import read_json, read_json_lines

REPOSITORY = scenarios.PACKAGE_DIRECTORY.parent.parent
RELEASE_0_2_0_COMMIT = "405f99a"  # 0.5.0 reads evaluation run 1, but cannot write it
FRAME_COUNT = 14  # more than the 9-frame window
SHORT_ROUTES = "--fewest-rooms=2", "--most-rooms=3", "--shortest=4"


class Cli:
    def json(self, *arguments):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(output.getvalue())

    def read_help(self, *arguments):
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
            main([*arguments, "--help"])
        return output.getvalue()


cli = Cli()


def write_examples():
    parts = [
        "# The code blocks of the 0.5.0 docs\n\nWritten by `write_fixtures.py`. Do not edit.\n"
    ]
    for page in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]:
        blocks = re.findall(r"^```(?:sh|python)\n.*?^```\n", page.read_text(), re.S | re.M)
        if blocks := [block for block in blocks if "python\n" in block or "adageo " in block]:
            parts += [f"## {page.relative_to(REPOSITORY)}\n", *blocks]
    scenarios.EXAMPLES_PATH.write_text("\n".join(parts))


def record_flags():
    from adageo_jax.cli import rxr

    commands = [*(COMMANDS.keys() - {"rxr"}), *(f"rxr {name}" for name in rxr.COMMANDS)]
    usages = {name: cli.read_help(*name.split()).split("\n\n")[0] for name in sorted(commands)}
    return {name: re.findall(r"--[\w-]+", usage) for name, usage in usages.items()}


def delete_paths(*patterns):
    for path in [path for pattern in patterns for path in Path().glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove_absolute_paths():
    """Orbax writes a path into a file that a checkpoint's manifest has a checksum of."""
    prefix = f"{Path.cwd()}/"
    for path in [*Path().rglob("*.json"), *Path().rglob("commit_success.txt")]:
        path.write_text(path.read_text().replace(prefix, ""))
    for path in Path().rglob("adageo.json"):
        manifest, name = read_json(path), "weights/commit_success.txt"
        manifest["checksums"][name] = zlib.crc32((path.parent / name).read_bytes())
        path.write_text(json.dumps(manifest, indent=1) + "\n")
    for path in list(Path().rglob("events.out.tfevents.*")):
        parts = path.name.split(".")
        path.rename(path.with_name(".".join([*parts[:4], "host", parts[-1]])))


def write_trajectories():
    sizes = "--train-houses=2", "--val-houses=1", "--routes=2", "--instructions=2"
    cli.json("houses", "--out=houses", *sizes, *SHORT_ROUTES)
    cli.json(*scenarios.COLLECT, "--out=trajectories_1")
    shutil.copytree("trajectories_1", "unfinished_collect")
    delete_paths(*(f"unfinished_collect/{name}" for name in ("00001.*", "manifest.*", "report.*")))

    dataset = Trajectories("trajectories_1")
    frames = [
        dataset.frame(route_index, step_index)
        for route_index, route in enumerate(dataset.routes)
        for step_index in range(len(route.actions))
    ]
    Path("walk").mkdir()
    for index, frame in enumerate(frames[:FRAME_COUNT]):
        Image.fromarray(frame).save(f"walk/{index:02}.png")
    return scenarios.summarize_trajectories(dataset)


def write_random_checkpoint(name, config_flag):
    """Adds noise to every weight, so that none is zero and each affects the log-probs."""
    # Internal modules of 0.5.0. No test imports this script.
    from adageo_jax.cli.config_flags import read_config
    from adageo_jax.policy.checkpoint import write_checkpoint
    from adageo_jax.train.config import Experiment
    from adageo_jax.train.start import Start

    config = Experiment().override(read_config(config_flag.removeprefix("--config=")))
    config = config.override({"train.vision_blocks": True, "train.lora.rank": 0})
    start = Start(config, [Trajectories("trajectories_1")], None)
    generator = np.random.default_rng(0)
    weights = {}
    for key, weight in start.weights().items():
        if key.endswith("attention_scale") or key == "geometry.fusion.0.scale":
            weight = np.full_like(weight, 2)  # so that the KV cache visibly changes the log-probs
        noisy_weight = weight + generator.normal(0, 0.15, weight.shape)
        weights[key] = np.array(np.round(64 * noisy_weight) / 64, np.float32)  # compresses well
    # STOP's logit lies between the other two, so that episodes run until max_steps.
    stop, move, turn = start.prompt.action_tokens[:3]
    weights["embedding"][stop] = weights["embedding"][[move, turn]].mean(axis=0)
    Path(name).mkdir()
    write_checkpoint(name, start.description, start.tokenizer, weights)
    remove_absolute_paths()  # before any run stores the checkpoint's fingerprint
    return scenarios.record_episode(adageo_jax.load(name))


def write_served_episode():
    from adageo_client import Client

    command = [sys.executable, "-m", "adageo_jax", "serve", "--checkpoint=checkpoint"]
    command += ["--port=0", "--record=walks"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready_line = next(line for line in server.stderr if line.startswith("ready at"))
            client = Client(re.search(r"http://[\d.:]+", ready_line)[0], timeout=60)
            openapi = client.request("GET", "/openapi.json")
            with client.open(scenarios.INSTRUCTION) as episode:
                for index, path in enumerate(sorted(Path("walk").iterdir())[:5]):
                    episode.step(path.read_bytes())
                    if label := {2: "TURN_LEFT", 4: "STOP"}.get(index):
                        episode.operator_took(label)
        finally:
            server.send_signal(signal.SIGTERM)
    cli.json("collect", "--recordings=walks", "--out=trajectories_2")
    return {
        "trajectories": scenarios.summarize_trajectories(Trajectories("trajectories_2")),
        "report": record_report("walks"),
        "schemas": {
            name: list(schema.get("properties", ()))
            for name, schema in openapi["components"]["schemas"].items()
        },
        "operations": {
            path: {method: {"operationId": item["operationId"]} for method, item in methods.items()}
            for path, methods in openapi["paths"].items()
        },
    }


def record_report(run_directory):
    [run] = cli.json("report", run_directory, "--out=report")["runs"]
    delete_paths("report")
    return {key: run[key] for key in ("episodes", "sr", "spl", "os", "ne", "ndtw", "recordings")}


def write_evaluation_run_1():
    with tempfile.TemporaryDirectory() as source:
        command = ["git", "-C", REPOSITORY, "archive", RELEASE_0_2_0_COMMIT]
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
            archive.extractall(source, filter="data")
        for name in "configs", "converters", "eval":
            Path(source, name).rename(Path(source, "adageo_jax", name))
        command = [sys.executable, "-m", "adageo_jax", "eval", "--agent=expert"]
        command += [*scenarios.EVAL_SPLIT, "--out=evaluation_1", "--config.max_steps=14"]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": source}, check=True)
    assert read_json("evaluation_1/summary.json")["format_version"] == 1
    return record_report("evaluation_1")


def write_evaluation_run_2():
    cli.json(*scenarios.EVAL, "--out=evaluation_2", "--record=1")
    shutil.copytree("evaluation_2", "unfinished_eval")
    delete_paths("unfinished_eval/summary.json", "unfinished_eval/jobs")
    rows_path = Path("unfinished_eval/episodes.jsonl")
    first_line, second_line, _ = rows_path.read_text().splitlines(keepends=True)
    rows_path.write_text(first_line + second_line[:100])  # killed during a write
    return record_report("evaluation_2")


def record_expert():
    cli.json("eval", "--agent=expert", *scenarios.EVAL_SPLIT, "--out=expert")
    rows = read_json_lines("expert/episodes.jsonl")
    delete_paths("expert")
    return rows


def truncate_training_run(run_directory):
    """Leaves the state of step 2 without its checkpoint, which resuming writes again."""
    delete_paths(f"{run_directory}/state/4", f"{run_directory}/checkpoints/*")


def write_training_run():
    result = cli.json(*scenarios.TRAIN, "--out=unfinished_train")
    weights = scenarios.sample_checkpoint(result["checkpoint"])
    truncate_training_run("unfinished_train")
    return {"metrics": scenarios.select_metrics(result["figures"]), "weights": weights}


def write_dagger_loop():
    result = cli.json(*scenarios.DAGGER, "--out=unfinished_dagger")
    weights = scenarios.sample_checkpoint(result["checkpoint"])
    delete_paths(
        "unfinished_dagger/round1/run/checkpoints/*", "unfinished_dagger/round1/result.json"
    )
    return {"weights": weights}


def write_demo():
    result = cli.json(*scenarios.DEMO, "--out=unfinished_demo")
    del result["seconds"]
    rows = read_json_lines("unfinished_demo/eval_wrong_instruction/episodes.jsonl")
    delete_paths("unfinished_demo/eval_wrong_instruction")
    # Resuming opens only these scenes.
    scenes = {Path(row["scene_id"]).stem for row in rows}
    for path in Path("unfinished_demo").glob("houses*/train/train.json.gz"):
        episodes = json.loads(gzip.decompress(path.read_bytes()))["episodes"]
        scenes |= {Path(episode["scene_id"]).stem for episode in episodes}
    delete_paths(
        *(str(p) for p in Path().glob("unfinished_demo/*/scenes/*") if p.name not in scenes)
    )
    return {"result": result, "rows": rows}


def write_rxr_run():
    cli.json("rxr", "houses", "--out=rxr", "--train-houses=1", "--val-houses=1", "--routes=3")
    Path("rxr/connectivity").rename("connectivity")
    delete_paths("rxr/scenes", "rxr/train", "rxr/val_unseen", "rxr/regions")
    result = cli.json(*scenarios.RXR_TRAIN, "--out=unfinished_rxr")
    Path(result["agent"]).rename("rxr/agent.safetensors")
    truncate_training_run("unfinished_rxr")
    scores = cli.json(
        *scenarios.RXR_PREDICT, "--agent=rxr/agent.safetensors", "--out=rxr/paths.jsonl"
    )
    return {
        "metrics": scenarios.select_metrics(result["figures"]),
        "scores": {key: scores[key] for key in ("sr", "spl", "ne", "ndtw")},
    }


def write_r2r_files():
    """Three routes in R2R's format. Only the first prediction leaves its start."""
    with gzip.open("rxr/rxr_val_unseen_guide.jsonl.gz", "rt") as lines:
        guides = list({guide["path_id"]: guide for guide in map(json.loads, lines)}.values())
    routes, predictions = [], []
    for index, guide in enumerate(guides):
        route = {key: guide[key] for key in ("scan", "path_id", "path", "heading")}
        routes.append(route | {"distance": 0.0, "instructions": [scenarios.INSTRUCTION]})
        trajectory = [[viewpoint, 0, 0] for viewpoint in guide["path"][: 1 if index else None]]
        predictions.append({"instr_id": f"{guide['path_id']}_0", "trajectory": trajectory})
    Path("R2R_val_unseen.json").write_text(json.dumps(routes))
    Path("predictions.json").write_text(json.dumps(predictions))


def record_examples():
    rule = scenarios.replay_custom_rule(cli)
    signal_policy = adageo_jax.load("checkpoint", scenarios.get_signal_overrides())
    simulator_frame = scenarios.run_example("docs/simulators.md")["rgb"]
    collected = scenarios.run_collecting_example()
    delete_paths("brightest.*", "collecting")
    return {
        "rule": rule,
        "signal": scenarios.record_episode(signal_policy),
        "simulator_frame_means": simulator_frame.mean(axis=(0, 1)),
        "collecting": collected,
    }


def write_archive():
    remove_absolute_paths()
    paths = [path for path in Path().rglob("*") if path.is_file()]
    with tarfile.open(scenarios.ARCHIVE_PATH, "w:xz", preset=9) as archive:
        for path in sorted(paths, key=lambda path: (path.suffix, path)):
            content = path.read_bytes()
            for directory in Path.cwd(), REPOSITORY, Path(sys.prefix):
                assert bytes(directory) not in content, f"{path} contains {directory}"
            member = tarfile.TarInfo(str(path))  # no owner, and a modification time of 0
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_fixtures():
    expected = {
        "flags": record_flags(),
        "trajectories_1": write_trajectories(),
        "checkpoint": write_random_checkpoint("checkpoint", scenarios.WINDOW_CONFIG),
        "stream_checkpoint": write_random_checkpoint("stream_checkpoint", scenarios.STREAM_CONFIG),
        "served": write_served_episode(),
        "evaluation_1": write_evaluation_run_1(),
        "evaluation_2": write_evaluation_run_2(),
        "expert": record_expert(),
        "examples": record_examples(),
        "train": write_training_run(),
        "dagger": write_dagger_loop(),
        "demo": write_demo(),
        "rxr": write_rxr_run(),
    }
    write_r2r_files()
    cli.json(*scenarios.REPLAY, "--signals=signals.npz")
    Path("expected.json").write_text(json.dumps(expected, default=lambda array: array.tolist()))
    write_archive()


if __name__ == "__main__":
    assert importlib.metadata.version("adageo-jax") == "0.5.0", "run this under release 0.5.0"
    sys.path.append(str(REPOSITORY / "client"))
    write_examples()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_fixtures()
