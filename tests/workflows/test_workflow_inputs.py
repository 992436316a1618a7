"""The settings and inputs of the stages of `adageo dagger` and `adageo demo`.

Training is replaced by a copy of a tiny checkpoint, and the policy is scripted.
"""

import json
import shutil
from pathlib import Path

import pytest

from adageo_jax.cli.config_flags import read_config
from adageo_jax.cli.main import main
from adageo_jax.core.file_io import read_json, write_json
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.policy.policy import Policy
from adageo_jax.train.config import Experiment
from adageo_jax.workflows import dagger, demo
from tests.eval.test_eval_inputs import SCENE, edit_scene
from tests.support.agents import ScriptedPolicy
from tests.support.generated import SPLIT, copy_house_dataset, get_house_dataset
from tests.support.training import write_random_dataset

LOOP = "dagger", "--out=loop", "--data=data", "--split", SPLIT, "--limit=1", "--workers=1"
ONE_ROUND = "--config.train.dagger.rounds=1"


@pytest.fixture
def stages(monkeypatch, capsys, tiny_checkpoint, tmp_path):
    """Runs stages in this process, in a directory with `data` and `init`, and lists them."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(get_house_dataset(), "data")
    shutil.copytree(tiny_checkpoint, "init")
    executed_commands = []

    def run_stage(command):
        executed_commands.append(arguments := list(map(str, command)))
        output_directory = Path(arguments[arguments.index("--out") + 1])
        if arguments[0] == "train":
            path = output_directory.absolute() / "checkpoints/1"
            shutil.copytree(tiny_checkpoint, path, dirs_exist_ok=True)
            return {"checkpoint": str(path), "figures": {}}
        status = main([*arguments, "--json"])
        stdout, stderr = capsys.readouterr()
        if status:
            raise OSError(stderr.replace("adageo: error: ", ""))
        return json.loads(stdout)

    def run_stages(commands):
        return list(map(run_stage, commands))

    monkeypatch.setattr(Policy, "from_checkpoint", lambda *_: ScriptedPolicy())
    monkeypatch.setattr(dagger, "run_commands_concurrently", run_stages)
    monkeypatch.setattr(demo, "_run_stages", run_stages)
    return executed_commands


def test_every_dagger_stage_gets_checkpoint_settings(cli, stages):
    cli.json(*LOOP, ONE_ROUND, "--init=init", "--config=lora", "--config.max_steps=120")
    expected = Checkpoint("init").manifest.settings.override({"max_steps": 120})
    for directory in ("loop/round0", "loop/round1"):
        assert Trajectories(f"{directory}/data").camera == expected.camera
        assert read_json(Path(directory, "data/command.json"))["max_steps"] == 120
        experiment = Experiment().override(read_config(f"{directory}/train_config.py"))
        assert (experiment.settings, experiment.train.lora.rank) == (expected, 32)


def test_dagger_rejects_motion_that_checkpoint_was_not_trained_for(cli, stages):
    message = cli.error(*LOOP, "--checkpoint=init", "--config.motion.turn=30")
    assert "was trained for" in message and "--allow-other-motion" not in message
    assert not stages


def test_dagger_identifies_inputs_by_content(cli, stages):
    write_random_dataset(Path("expert"), routes=1, seed=1)
    flags = *LOOP, "--checkpoint=init", "--config.max_steps=120"
    cli.json(*flags, ONE_ROUND, "--expert-data=expert")
    for name in ("loop", "data", "init", "expert"):
        Path(name).rename(f"moved_{name}")
    flags += "--out=moved_loop", "--data=moved_data", "--checkpoint=moved_init"
    rounds = cli.json(*flags, "--expert-data=moved_expert")["rounds"]
    assert rounds[0] == {"data": ["moved_expert"], "checkpoint": "moved_init"}
    assert "--init=moved_loop/round1/run/checkpoints/1" in stages[-1]
    assert stages[-1][-3:] == ["moved_expert", *(f"moved_loop/round{n}/data" for n in (1, 2))]

    write_random_dataset(Path("expert"), routes=1, seed=2)
    assert "expert_data was" in cli.error(*flags, "--expert-data=expert")
    flags += ("--expert-data=moved_expert",)
    copy_house_dataset(
        Path("data"), lambda episodes: episodes[0].update(start_rotation=[0, 0, 0, 1])
    )
    assert "episodes_fingerprint was" in cli.error(*flags, "--data=data")
    edit_scene(Path("moved_data"))
    assert SCENE in cli.error(*flags)


def test_format_1_loop_is_checked_against_its_stages(cli, stages):
    for seed in (1, 2):
        write_random_dataset(Path(f"expert{seed}"), routes=1, seed=seed)
    experiment = Experiment()
    stored_config = {
        "format_version": 1,
        **experiment.run_config,
        "dagger": experiment.train.dagger.model_dump(exclude={"rounds"}),
        "episodes": ["--data=/old/data", f"--split={SPLIT}", "--limit=1"],
        "expert_data": ["/old/expert"],
        "init": "/old/init",
        "trained": False,
    }
    shutil.copytree("init", "loop/round0/run/checkpoints/1")
    write_json(Path("loop/dagger.json"), stored_config)
    result = {"data": ["/old/expert"], "checkpoint": "/old/loop/round0/run/checkpoints/1"}
    write_json(Path("loop/round0/result.json"), result)
    training = {"data": [Trajectories("expert1").fingerprint], "init": 1}
    write_json(Path("loop/round0/run/run.json"), training)
    flags = *LOOP, "--init=init"
    assert "init was 1" in cli.error(*flags, "--expert-data=expert1")

    training["init"] = Checkpoint("init").storage_fingerprint
    write_json(Path("loop/round0/run/run.json"), training)
    assert "expert_data was" in cli.error(*flags, "--expert-data=expert2")
    for round_count in (1, 2):
        cli.json(*flags, "--expert-data=expert1", f"--config.train.dagger.rounds={round_count}")
    assert [command[0] for command in stages] == ["collect", "train"] * 2
    assert read_config("loop/round2/train_config.py")["memory"]["budget"] == 900_000


def test_demo_repairs_houses_and_checks_finished_evaluations(cli, stages, policy, monkeypatch):
    for name, value in {"TRAINING_SEEDS": (2,), "ROUTES_PER_HOUSE": 1, "TEST_HOUSES": 1}.items():
        monkeypatch.setattr(demo, name, value)
    monkeypatch.setattr(demo, "MAX_HOUSES", 1)
    monkeypatch.setattr(demo.os, "cpu_count", lambda: 1)
    policy.scripts = {demo.NO_INSTRUCTION: ()}
    flags = "demo", "--out=demo", "--limit=1", "--without-instructions"
    cli.json(*flags)
    [house_path] = Path("demo/test/scenes").glob("*val_unseen*/*.house.json")
    house_path.unlink()
    Path("demo/.test.partial-0").mkdir()
    cli.json(*flags)
    assert policy.load_count == 2 and not Path("demo/.test.partial-0").exists()

    house_path.write_text(house_path.read_text() + " ")
    assert house_path.parent.name in cli.error(*flags)
