"""`adageo eval` resumes over equal inputs, and rejects changed ones."""

import shutil
import subprocess
import sys

import pytest

from adageo_jax.cli.config_flags import read_config
from adageo_jax.core.file_io import read_json, write_json
from adageo_jax.eval.runs import RunWriter, StoredRun
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.settings import Settings
from tests.compatibility.scenarios import DEMO_CONFIG
from tests.support.agents import write_random_checkpoint
from tests.support.generated import SPLIT, build_eval_arguments, get_house_dataset

SCENE = "seed0_val_unseen_0000"


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(get_house_dataset(), tmp_path / "data")


def edit_scene(data, suffix=".house.json"):
    with (data / "scenes" / SCENE / f"{SCENE}{suffix}").open("a") as file:
        file.write(" ")


@pytest.mark.parametrize("suffix", [".house.json", ".glb", ".navmesh"])
def test_changed_scene_is_rejected_between_shards(cli, data, tmp_path, suffix):
    arguments = build_eval_arguments(data, tmp_path / "run", "--agent=expert", "--limit=2")
    cli.json(*arguments, "--shard=0/2")
    edit_scene(data, suffix)
    assert f"{SCENE}.glb has changed" in cli.error(*arguments, "--shard=1/2")
    assert cli.json(*arguments, "--shard=1/2", "--data", get_house_dataset())["complete"]


def test_scene_without_rows_may_be_repaired(cli, data, tmp_path):
    arguments = build_eval_arguments(data, tmp_path / "run", "--agent=expert", "--episodes=1,12")
    (data / "scenes" / SCENE / f"{SCENE}.house.json").write_text("{")
    cli.json(*arguments, "--shard=1/2")
    assert "cannot read" in cli.error(*arguments)
    assert cli.json(*arguments, "--data", get_house_dataset())["sr"] == 100
    assert f"{SCENE}.glb has changed" in cli.error(*arguments)


def test_concurrent_job_cannot_add_row_of_other_scene_version(tmp_path):
    descriptions = ({"split_episodes": 2, "scene_fingerprints": {"a.glb": each}} for each in "xy")
    first_job, second_job = (RunWriter(tmp_path, description, None) for description in descriptions)
    second_job.add({"episode_id": "1", "scene_id": "a.glb"})
    with pytest.raises(ValueError, match=r"scene a\.glb has changed"):
        first_job.add({"episode_id": "2", "scene_id": "a.glb"})


def test_scene_that_changes_during_job_gives_no_row(cli, policy, data, tmp_path):
    policy.before_step = lambda rgb: edit_scene(data)
    message = cli.error(*build_eval_arguments(data, tmp_path / "run", *policy.flags, "--limit=1"))
    assert f"{SCENE}.glb changed while" in message
    assert not StoredRun(tmp_path / "run").read_finished_ids()


def test_equal_weights_resume_under_other_package_versions(cli, policy, tmp_path):
    arguments = build_eval_arguments(
        get_house_dataset(), tmp_path / "run", *policy.flags, "--limit=2"
    )
    cli.json(*arguments, "--shard=0/2")
    stored_config = read_json(path := tmp_path / "run/run.json")
    write_json(path, stored_config | {"versions": dict.fromkeys(stored_config["versions"], "0.0")})
    assert cli.json(*arguments, "--checkpoint", write_random_checkpoint(tmp_path / "equal"))[
        "complete"
    ]


def test_other_habitat_version_is_rejected(tmp_path):
    old, new = ({"split_episodes": 2, "versions": {"habitat-sim": v}} for v in ("0.2.4", "0.3.3"))
    RunWriter(tmp_path, old, None).add({"episode_id": "1"})
    with pytest.raises(ValueError, match=r"habitat-sim was 0\.2\.4"):
        RunWriter(tmp_path, new, None)


def test_changed_plugin_import_is_rejected(cli, policy, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "signal_scale.py").write_text("SCALES = [1]\n")
    (tmp_path / "signal_terms.py").write_text("from signal_scale import SCALES\n")
    (tmp_path / "config.py").write_text(
        "import signal_terms\n"
        "def recency(frame): return frame.number * signal_terms.SCALES[0]\n"
        "def get_config(): return {'memory': {'signals': {'recency': recency}}}\n"
    )
    flags = *policy.flags, "--limit=2", "--config", tmp_path / "config.py"
    cli.json(*build_eval_arguments(get_house_dataset(), tmp_path / "run", *flags, "--shard=0/2"))
    (tmp_path / "signal_scale.py").write_text("SCALES = [-1]\n")
    message = cli.error(*build_eval_arguments(get_house_dataset(), tmp_path / "run", *flags))
    assert "memory.signals.recency was" in message

    # Release 0.5.0 stored a label that did not cover the imported file.
    [plugin] = Settings().override(read_config(str(tmp_path / "config.py"))).memory.plugins.values()
    assert plugin.legacy_label != plugin.label
    stored_config = read_json(path := tmp_path / "run/run.json")
    stored_config["settings"]["memory"]["signals"]["recency"] = plugin.legacy_label
    write_json(path, stored_config | {"format_version": 2})
    assert cli.json(*build_eval_arguments(get_house_dataset(), tmp_path / "run", *flags))[
        "complete"
    ]


def test_format_2_run_resumes_with_stored_settings(cli, policy, tiny_checkpoint, data, tmp_path):
    """Release 0.5.0's `--config lora` also set the memory budget to its default."""
    arguments = build_eval_arguments(
        data, tmp_path / "run", *policy.flags, "--limit=3", "--config=lora"
    )
    default_budget = Settings().memory.budget
    cli.json(*arguments, "--shard=0/3", f"--config.memory.budget={default_budget}")
    stored_config = read_json(path := tmp_path / "run/run.json")
    del stored_config["scene_fingerprints"], stored_config["settings"]["min_pixels"]
    stored_config["checkpoint_fingerprint"] = Checkpoint(tiny_checkpoint).storage_fingerprint
    write_json(path, stored_config | {"format_version": 2})

    assert f"budget was {default_budget}" in cli.error(*arguments, "--config=nav_600k")
    for shard in ("1/3", "2/3"):
        result = cli.json(*arguments, "--shard", shard)
    assert result["complete"] and result["settings"]["memory"]["budget"] == default_budget
    assert read_json(path)["format_version"] == 3
    edit_scene(data)
    assert SCENE in cli.error(*arguments)


def test_argument_errors_import_neither_jax_nor_scipy(cli, policy, tiny_checkpoint, tmp_path):
    evaluation = build_eval_arguments(
        get_house_dataset(), tmp_path / "run", *policy.flags, "--limit=1"
    )
    cli.json(*evaluation)
    dagger = (
        "dagger",
        "--data",
        get_house_dataset(),
        "--split",
        SPLIT,
        "--checkpoint",
        tiny_checkpoint,
    )
    commands = [  # each fails at its command's last check
        [*evaluation, "--config.memory.budget=50"],
        [*dagger, "--config=lora", "--out", tmp_path / "run"],
        ["demo", "--out", tmp_path / "run", DEMO_CONFIG],
    ]
    program = (
        "import sys; sys.modules.update(jax=None, scipy=None)\n"
        "from adageo_jax.cli.main import main\n"
        f"for command in {[list(map(str, command)) for command in commands]}: main(command)"
    )
    stderr = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "budget was 40" in stderr and stderr.count("is not an empty directory") == 2, stderr
