"""Settings precedence: flags override configs, which override the checkpoint."""

import argparse
import copy
import types

import pytest

from adageo_jax.cli.arguments import format_flags
from adageo_jax.cli.config_flags import (
    SHIPPED_CONFIGS,
    format_config_flags,
    parse_config_overrides,
    read_config,
)
from adageo_jax.configs import lora
from adageo_jax.core.default_config import get_assigned_values
from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.settings import Camera, Settings
from adageo_jax.train.config import Experiment
from adageo_jax.train.initialization import select_camera

STORED_SETTINGS = Settings().override(
    {
        "dtype": "float32",
        "max_steps": 100,
        "memory.budget": 150,
        "camera": {"width": 96, "height": 64, "hfov": 69, "elevation": 0.4},
        "motion": {"forward": 0.5, "turn": 30},
    }
)
STREAM_CHECKPOINT = types.SimpleNamespace(settings=STORED_SETTINGS, stream_frames=24)


def create_experiment(*configs, flags=None):
    args = argparse.Namespace(config=[*map(str, configs)], **(flags or {}))
    return Experiment.from_checkpoint(STREAM_CHECKPOINT).override(
        parse_config_overrides(args, True)
    )


def test_lora_keeps_checkpoint_layout_and_settings(tmp_path):
    user_copy = tmp_path / "my_lora.py"
    user_copy.write_text(SHIPPED_CONFIGS["lora"].read_text())
    for config in "lora", user_copy:
        experiment = create_experiment(config)
        assert experiment.settings == STORED_SETTINGS
        assert (experiment.train.stream_frames, experiment.train.lora.rank) == (24, 32)


def test_configs_apply_in_order_and_flags_last():
    training = create_experiment("lora", "stream", "tpu").train
    assert (training.lora.rank, training.layout, training.save_every) == (32, "stream", 250)
    for configs in ("no_novelty", "nav_600k"), ("nav_600k", "no_novelty"):
        memory = create_experiment(*configs).memory
        assert (memory.budget, memory.weights.novelty) == (600_000, 0)
    assert create_experiment("nav_600k", "nav_900k").memory.budget == 900_000
    assert create_experiment("nav_600k", flags={"config.memory.budget": "7"}).memory.budget == 7


def test_key_assigned_its_default_value_overrides_checkpoint():
    config = copy.deepcopy(lora.get_config()).copy_and_resolve_references()
    config.update_from_flattened_dict({"camera.hfov": 79.0})
    config.get_ref("max_steps").set(9)
    assigned_values = dict(flatten_mapping(get_assigned_values(config)))
    assert (assigned_values["camera.hfov"], assigned_values["max_steps"]) == (79, 9)
    assert "camera.width" not in assigned_values


def test_paper_resets_everything_but_the_camera_and_motion():
    stored_values = {"camera": STORED_SETTINGS.camera, "motion": STORED_SETTINGS.motion}
    assert create_experiment("paper") == Experiment(**stored_values)


@pytest.mark.parametrize("name", SHIPPED_CONFIGS)
def test_only_from_scratch_configs_assign_a_camera_or_motion(name):
    assigned_values = dict(flatten_mapping(read_config(name)))
    assigns_embodiment = any(key.startswith(("camera.", "motion.")) for key in assigned_values)
    assert assigns_embodiment == (name in ("demo", "demo_stream", "small"))


def test_configs_and_flags_pass_to_a_subcommand_in_order():
    args = argparse.Namespace(config=["lora", "stream"], **{"config.max_steps": "3"})
    assert format_config_flags(args) == ["--config=lora", "--config=stream", "--config.max_steps=3"]


def test_repeated_and_boolean_flags_pass_to_a_subcommand():
    args = argparse.Namespace(job="step", config=["lora", "stream"], cold=True, seed=0, json=True)
    flags = format_flags(args, excluded=["job"])
    assert flags == ["--config=lora", "--config=stream", "--cold", "--seed=0"]


@pytest.mark.parametrize(
    "key, value, unit",
    [
        ("camera.hfov", 1.2, "degrees"),
        ("motion.turn", 0.26, "degrees"),
        ("motion.forward", 25, "metres"),
        ("camera.elevation", 125, "metres"),
    ],
)
def test_value_in_wrong_unit_is_rejected_unless_stored(key, value, unit):
    with pytest.raises(InputError, match=f"{key}={value} .* the unit is {unit}"):
        Settings().override({key: str(value)})
    group, name = key.split(".")
    assert Settings.parse({group: {name: value}}, "stored").override({"max_steps": 3})


@pytest.mark.parametrize(
    "key, suggestion",
    [
        ("train.learning_rate", "train.optimizer.learning_rate"),
        ("budget", "memory.budget"),
        ("camera.hvof", "camera.hfov"),
    ],
)
def test_unknown_key_error_suggests_closest_key(key, suggestion):
    with pytest.raises(InputError, match=f"did you mean {suggestion}"):
        Experiment().override({key: "1"})


def test_stored_camera_is_independent_of_dataset_order():
    def create_dataset(hfov, sample_count):
        manifest = types.SimpleNamespace(samples=sample_count)
        return types.SimpleNamespace(camera=Camera(hfov=hfov), manifest=manifest)

    datasets = [create_dataset(79, 10), create_dataset(90, 30)]
    for permutation in datasets, datasets[::-1]:
        assert select_camera(Camera(hfov=79), permutation).hfov == 79
        assert select_camera(Camera(hfov=60), permutation).hfov == 90


def test_version_flag(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.text("--version")
    assert capsys.readouterr().out.startswith("adageo 0.")


def test_config_built_on_nav_900k_keeps_an_earlier_budget(tmp_path):
    (tmp_path / "config.py").write_text(
        SHIPPED_CONFIGS["no_novelty"].read_text().replace("paper", "nav_900k")
    )
    memory = create_experiment("nav_600k", tmp_path / "config.py").memory
    assert (memory.budget, memory.weights.novelty) == (600_000, 0)
