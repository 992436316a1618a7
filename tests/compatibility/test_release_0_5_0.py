"""Files, unfinished runs and documented examples of release 0.5.0, through public interfaces only.

The tests share one module so that `--dist loadfile` compiles the policy in one worker only.
A failure means that users' files or code would break: do not write the fixtures again to fix it.
"""

import _thread
import itertools
import json
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import trustme
from safetensors.numpy import load_file

import adageo_client
import adageo_jax
from adageo_jax.data.trajectories import Route, Trajectories, write_trajectories
from adageo_jax.policy.checkpoint import Checkpoint
from tests.compatibility import scenarios
from tests.compatibility.assertions import assert_files_retained, assert_matches
from tests.compatibility.scenarios import read_json, read_json_lines

pytestmark = pytest.mark.usefixtures("release_files")

WEIGHT_TOLERANCE = 1e-3  # one update changes a weight by about 1e-2


def assert_rows_match(path, expected_rows):
    assert_matches(read_json_lines(path), expected_rows)


# Opening each format


@pytest.mark.parametrize(("name", "format_version"), [("checkpoint", 1), ("stream_checkpoint", 2)])
def test_checkpoint_gives_recorded_episode(expected, name, format_version):
    assert read_json(f"{name}/adageo.json")["format_version"] == format_version
    episode = scenarios.record_episode(adageo_jax.load(name))
    assert_matches(episode, expected[name])
    # The budget of 150 slots has forced an eviction, and the 9-frame window has moved.
    assert episode["step_count"] == 14
    assert len(episode["steps"][-1]["kept_tokens"][0]) == 150 < 14 * 29


@pytest.mark.parametrize("format_version", [1, 2])
def test_trajectories_hold_recorded_routes_and_frames(expected, format_version):
    name = f"trajectories_{format_version}"
    assert read_json(f"{name}/manifest.json")["format_version"] == format_version
    routes = (
        expected["trajectories_1"] if format_version == 1 else expected["served"]["trajectories"]
    )
    assert_matches(scenarios.summarize_trajectories(Trajectories(name)), routes)


@pytest.mark.parametrize("format_version", [1, 2])
def test_report_opens_evaluation_run(cli, expected, format_version):
    name = f"evaluation_{format_version}"
    assert read_json(f"{name}/summary.json")["format_version"] == format_version
    assert_matches(cli.json("report", name, "--out=report")["runs"], [expected[name]])


def test_expert_follows_recorded_paths_in_houses(cli, expected):
    cli.json("eval", "--agent=expert", *scenarios.EVAL_SPLIT, "--out=expert")
    assert_rows_match("expert/episodes.jsonl", expected["expert"])


def test_replay_reproduces_served_episode(cli):
    [episode_directory] = Path("walks").iterdir()
    result = cli.json("replay", "--checkpoint=checkpoint", "--frames", episode_directory)
    assert_matches(result["recorded"], {"steps": 5, "same_actions": 5, "largest_difference": 0.0})


def test_report_opens_served_episode(cli, expected):
    result = cli.json("report", "walks", "--out=report")
    assert_matches(result["runs"], [expected["served"]["report"]])


def test_collect_imports_operator_labels_from_served_episode(cli, expected):
    cli.json("collect", "--recordings=walks", "--out=imported")
    dataset = Trajectories("imported")
    assert list(dataset.routes[0].actions) == [None, None, 2, None, 0]
    assert_matches(scenarios.summarize_trajectories(dataset), expected["served"]["trajectories"])


def test_replay_writes_same_signal_dump(cli, expected):
    cli.json(*scenarios.REPLAY, "--signals=new.npz")
    assert_matches(*map(scenarios.read_signal_dump, ["new.npz", "signals.npz"]))
    with np.load("new.npz") as new_dump, np.load("signals.npz") as stored_dump:
        assert_matches(*(json.loads(str(dump["settings"])) for dump in (new_dump, stored_dump)))
        # The documented way to recover the retained ids after any step.
        variables = {"np": np, "dump": new_dump, "step": 9, "frames": 14, "layer": 0}
        ids = scenarios.run_example("docs/memory.md", 2, **variables)["ids"]
    assert_matches(ids, expected["checkpoint"]["steps"][9]["kept_tokens"][0])


def test_rxr_agent_predicts_recorded_paths(cli, expected):
    scores = cli.json(*scenarios.RXR_PREDICT, "--agent=rxr/agent.safetensors", "--out=paths.jsonl")
    assert_matches(scores, expected["rxr"]["scores"])
    assert_rows_match("paths.jsonl", read_json_lines("rxr/paths.jsonl"))


# Resuming


def test_collect_resumes(cli, expected):
    with assert_files_retained("unfinished_collect/00000.*"):
        result = cli.json(*scenarios.COLLECT, "--out=unfinished_collect")
    assert (result["resumed_shards"], result["shards"]) == (1, 2)
    routes = scenarios.summarize_trajectories(Trajectories("unfinished_collect"))
    # Another CPU may round a few rendered pixels differently.
    assert_matches(routes, expected["trajectories_1"], tolerance=0.5)


def test_eval_resumes(cli):
    # A marker in the finished row shows whether its episode is run again.
    rows_path = Path("unfinished_eval/episodes.jsonl")
    first_line, partial_line = rows_path.read_text().splitlines()
    marked_row = json.loads(first_line) | {"path_length": 123.0}
    rows_path.write_text(f"{json.dumps(marked_row)}\n{partial_line}")

    result = cli.json(*scenarios.EVAL, "--out=unfinished_eval")

    assert_rows_match(rows_path, [marked_row, *read_json_lines("evaluation_2/episodes.jsonl")[1:]])
    summary = read_json("evaluation_2/summary.json")
    assert_matches(result, {key: summary[key] for key in ("complete", "sr", "ne", "ndtw")})


@pytest.mark.slow
def test_window_training_resumes(cli, expected):
    """The run stores no frozen weights, so VGGT must be initialized from the seed as in 0.5.0."""
    with assert_files_retained("unfinished_train/state/2/**/*"):
        result = cli.json(*scenarios.TRAIN, "--out=unfinished_train")
    assert (result["resumed_from"], result["step"]) == (2, 4)
    assert_matches(result["figures"], expected["train"]["metrics"], tolerance=2e-3)
    weights = scenarios.sample_checkpoint(result["checkpoint"])
    assert_matches(weights, expected["train"]["weights"], WEIGHT_TOLERANCE)


@pytest.mark.slow
def test_dagger_resumes_from_stream_lora_state(cli, expected):
    """The round has its last training state, but no checkpoint.

    Deleting `run/state/4` first also checks two training steps, but compiles for 15 s more.
    """
    round_directory = "unfinished_dagger/round1"
    patterns = f"{round_directory}/data/*.array_record", f"{round_directory}/run/state/**/*"
    with assert_files_retained("unfinished_dagger/round0/result.json", *patterns):
        result = cli.json(*scenarios.DAGGER, "--out=unfinished_dagger")
    weights = scenarios.sample_checkpoint(result["checkpoint"])
    assert_matches(weights, expected["dagger"]["weights"], WEIGHT_TOLERANCE)


@pytest.mark.slow
def test_demo_resumes(cli, expected):
    # `remove_absolute_paths` changed the checkpoint's checksums after this run had stored them.
    run_path = Path("unfinished_demo/eval/run.json")
    fingerprint = Checkpoint("unfinished_demo/run").storage_fingerprint
    run_path.write_text(json.dumps(read_json(run_path) | {"checkpoint_fingerprint": fingerprint}))
    patterns = "*/scenes/**/*", "data*/*.array_record", "run/checkpoints/**/*", "eval/*"
    with assert_files_retained(*(f"unfinished_demo/{pattern}" for pattern in patterns)):
        result = cli.json(*scenarios.DEMO, "--out=unfinished_demo")
    assert_matches(result, expected["demo"]["result"])
    rows_path = "unfinished_demo/eval_wrong_instruction/episodes.jsonl"
    assert_rows_match(rows_path, expected["demo"]["rows"])


@pytest.mark.slow
def test_rxr_training_resumes(cli, expected):
    with assert_files_retained("unfinished_rxr/state/2/**/*"):
        result = cli.json(*scenarios.RXR_TRAIN, "--out=unfinished_rxr")
    assert (result["resumed_from"], result["step"]) == (2, 4)
    assert_matches(result["figures"], expected["rxr"]["metrics"], tolerance=2e-3)
    paths = result["agent"], "rxr/agent.safetensors"
    weights = (scenarios.sample_matrices(load_file(path)) for path in paths)
    assert_matches(*weights, tolerance=2e-4)  # the RxR agent's learning rate is lower


# Documented examples


@pytest.mark.parametrize(("page", "budget"), [("README.md", 600_000), ("docs/policy.md", 150)])
def test_policy_example_runs(expected, page, budget):
    variables = scenarios.run_example(page, rgb=scenarios.read_frames()[0])
    step, expected_step = variables["step"], expected["checkpoint"]["steps"][0]
    assert variables["policy"].settings.memory.budget == budget
    assert step.action is adageo_jax.Action(expected_step["action"])
    assert step.logprobs.dtype == np.float32
    assert_matches(step.logprobs, expected_step["logprobs"])


def test_actions_and_errors_keep_their_names():
    names = [adageo_jax.Action(index).name for index in range(4)]
    assert names == ["STOP", "MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT"]
    assert issubclass(adageo_jax.RunError, adageo_jax.AdaGeoError)
    assert issubclass(adageo_jax.InputError, adageo_jax.AdaGeoError)
    with pytest.raises(adageo_jax.InputError):
        adageo_jax.load("checkpoint", {"memory.no_such_setting": 1})


def test_custom_signals_read_every_frame_attribute(expected):
    policy = adageo_jax.load("checkpoint", scenarios.get_signal_overrides())
    episode = scenarios.record_episode(policy)
    assert episode["signals"].keys() >= {"nearness", *scenarios.FRAME_SIGNALS}
    assert_matches(episode, expected["examples"]["signal"])


def test_custom_rule_example_runs(cli, expected):
    assert_matches(scenarios.replay_custom_rule(cli), expected["examples"]["rule"])


def test_simulator_example_runs(expected):
    frame = scenarios.run_example("docs/simulators.md")["rgb"]
    assert (frame.shape, frame.dtype) == ((96, 128, 3), np.uint8)
    expected_means = expected["examples"]["simulator_frame_means"]
    assert_matches(frame.mean(axis=(0, 1)), expected_means, tolerance=0.5)


def test_collecting_example_runs(expected):
    result = scenarios.run_collecting_example()
    assert_matches(result, expected["examples"]["collecting"], tolerance=0.5)


def test_write_trajectories_accepts_documented_arguments():
    source, frames = Trajectories("trajectories_1"), scenarios.read_frames()[:2]
    route = Route(name="kitchen", actions=(1, 0), instructions=("Go.",))
    write_trajectories(Path("written"), source.camera, source.motion, [(route, frames)])
    np.testing.assert_array_equal(Trajectories("written").frame(route=0, step=1), frames[1])


def test_rxr_example_runs(capsys):
    scenarios.run_example("docs/rxr.md")
    assert float(capsys.readouterr().out) == pytest.approx(100 / 3)  # one of three paths succeeds


# Mocks the robot's driver and OpenCV.
ROBOT_PRELUDE = """
import glob, itertools, sys, types
paths = itertools.cycle(sorted(glob.glob("walk/*.png")))
sys.modules["cv2"] = types.SimpleNamespace(imencode=lambda suffix, frame: (True, frame))
robot = types.SimpleNamespace(
    newest_bgr_frame=lambda: open(next(paths), "rb").read(),
    walk=lambda forward_m, turn_left_deg: print([forward_m, turn_left_deg]),
    stop=lambda: print('"stop"'),
)
"""
ROBOT_EPILOGUE = """
import itertools
import json
print(json.dumps(client.request("GET", "/openapi.json")))
"""


def test_serving_example_drives_robot(cli, expected, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("cert.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("server.pem")
    monkeypatch.setenv("ADAGEO_TOKEN", "0123456789abcdef")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    [example] = scenarios.read_code_blocks("docs/serving.md", "python")
    assert "gpu.example:8000" in example
    example = example.replace("gpu.example:8000", f"127.0.0.1:{port}")
    shutil.copy(adageo_client.__file__, ".")
    Path("robot.py").write_text(ROBOT_PRELUDE + example + ROBOT_EPILOGUE)

    # The server and the example each set a signal handler, so each needs a main thread.
    server_exited = threading.Event()
    with Path("robot.jsonl").open("w") as output:
        robot = subprocess.Popen([sys.executable, "robot.py"], stdout=output)

    def stop_server_after_robot():
        robot.wait()
        if not server_exited.is_set():
            _thread.interrupt_main(signal.SIGTERM)

    threading.Thread(target=stop_server_after_robot, daemon=True).start()
    try:
        options = f"--port={port}", "--tls-cert=server.pem", "--record=new_walks"
        cli.json("serve", "--checkpoint=checkpoint", *options)
    finally:
        server_exited.set()
        robot.kill()

    assert robot.wait() == 0
    *moves, stop, openapi = read_json_lines("robot.jsonl")
    [steps_path] = Path("new_walks").glob("*/steps.jsonl")
    *actions, last_action = [step["answered"] for step in read_json_lines(steps_path)]
    assert moves and (stop, last_action) == ("stop", 0)
    assert moves == [{1: [0.5, 0], 2: [0, 30], 3: [0, -30]}[action] for action in actions]
    assert_matches(openapi["paths"], expected["served"]["operations"])
    for name, fields in expected["served"]["schemas"].items():
        assert set(fields) <= set(openapi["components"]["schemas"][name].get("properties", ()))


def read_documented_commands():
    script = "".join(scenarios.read_code_blocks(None, "sh")).replace("\\\n", " ")
    lines = re.findall(r"^\s*(?:srun )?adageo (.*?)'?$", script, re.MULTILINE)
    # One line ends in an ellipsis, which stands for its required `--out`.
    return [shlex.split(line.replace(" ...", " --out run"), comments=True) for line in lines]


def create_rxr_inputs(command):
    """`adageo rxr` checks that its inputs exist while it parses."""
    for flag, value in itertools.pairwise(command):
        if flag.startswith("--") and flag not in ("--out", "--plot"):
            path = Path(value, "agent.safetensors") if flag == "--agent" else Path(value)
            (path.parent if path.suffix else path).mkdir(parents=True, exist_ok=True)
            path.touch()


def test_documented_commands_parse(cli):
    """The parser reports unknown flags last, so one such flag checks a line without running it."""
    flag = "--no-such-flag"
    # If the flag were ignored, the lines below would download models and open ports.
    assert f"unrecognized arguments: {flag} (" in cli.error("report", "none", "--out=none", flag)
    commands = read_documented_commands()
    assert len(commands) == 61
    for command in commands:
        if command[0] == "rxr":
            create_rxr_inputs(command)
        assert f"unrecognized arguments: {flag} (" in cli.error(*command, flag), command


def test_commands_keep_their_flags_and_config_names(cli, capsys, expected):
    config_names = {}
    for command in read_documented_commands():
        if "--config" in command:
            name = " ".join(command[: 2 if command[0] == "rxr" else 1])
            config_names.setdefault(name, []).append(command[command.index("--config") + 1])
    for name, flags in expected["flags"].items():
        with pytest.raises(SystemExit):
            cli.text(*name.split(), "--help")
        words = set(re.findall(r"[\w-]+", capsys.readouterr().out))
        assert not {*flags, *config_names.get(name, ())} - words, name


# Plug-in digests. `eval` resumes only under the digest that a run stored.

NAVIGATION_SUBCLASS_CONFIG = """\
from ml_collections import ConfigDict

from adageo_jax.memory.navigation import Navigation


class Inverted(Navigation):
    def scores(self, memory, ids, filled):
        return -super().scores(memory, ids, filled)


def get_config():
    return ConfigDict({"memory": {"kind": Inverted}})
"""


def read_memory_settings(cli, config):
    arguments = "--agent=expert", *scenarios.EVAL_SPLIT, "--limit=1", "--out=expert"
    return cli.json("eval", *arguments, "--config", config)["settings"]["memory"]


def test_shipped_signal_keeps_its_digest(cli):
    assert read_memory_settings(cli, "own_signal")["signals"] == {
        "nearness": "nearness@7bda38620a8f"
    }


@pytest.mark.parametrize(
    ("source", "label"),
    [
        (scenarios.read_code_blocks("docs/memory.md", "python")[1], "Brightest@ab101184ed88"),
        (NAVIGATION_SUBCLASS_CONFIG, "Inverted@07b700952c1f"),
    ],
    ids=["BudgetedRule", "Navigation"],
)
def test_rule_subclass_keeps_its_digest(cli, source, label):
    Path("rule_config.py").write_text(source)
    assert read_memory_settings(cli, "rule_config.py")["kind"] == label
