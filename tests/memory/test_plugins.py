"""Signal weights, custom signals and rules, and the signal dump."""

import functools
import json
import runpy
import shutil
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import adageo_jax
from adageo_jax import InputError, RunError
from adageo_jax.cli.config_flags import read_config
from adageo_jax.core.output_directory import validate_run_config
from adageo_jax.core.plugins import Plugin
from adageo_jax.memory.rule import BudgetedRule
from adageo_jax.memory.rules import get_rule_class
from adageo_jax.settings import Settings
from adageo_jax.train.config import Experiment
from adageo_jax.train.initialization import ModelInitializer
from tests.support.agents import write_random_checkpoint
from tests.support.recordings import POLICY, VGGT, OracleCase, copy_source_checkpoint, update_json

NO_BUILTIN_SIGNALS = {
    f"memory.weights.{name}": 0 for name in ("confidence", "relevance", "novelty")
}


def compute_brightness(frame):
    return frame.pooled(frame.rgb.mean(axis=-1))


def get_frame_index(frame):
    return frame.number


def create_scaled_signal(factor):
    return lambda frame: factor * compute_brightness(frame)


class Brightest(BudgetedRule):
    """The example in docs/memory.md."""

    def first_notes(self):
        return jnp.zeros(self.max_frames)

    def observe(self, frame, notes):
        return {"brightness": frame.rgb.mean()}

    def after_frame(self, memory, newest, observed):
        notes = memory.notes.at[memory.frame].set(observed["brightness"])
        return super().after_frame(memory._replace(notes=notes), newest, observed)

    def scores(self, memory, ids, filled):
        return memory.notes[ids // self.frame_tokens]

    def signals(self, notes, frames):
        return {"brightness": notes[:frames]}


@pytest.fixture(scope="module")
def run_frames(tmp_path_factory):
    """A one-layer cache of 21 entries. A frame has 5 special tokens and 8 patches in 2 groups."""
    checkpoint = write_random_checkpoint(
        tmp_path_factory.mktemp("plugins") / "checkpoint", stream_frames=1
    )

    def run(overrides, grey_levels=((10, 40), (50, 20), (30, 0))):
        settings = {"memory.budget": 21, "max_steps": 4}
        episode = adageo_jax.load(checkpoint, settings | overrides).start("Stop.")
        for pair in grey_levels:
            episode.step(np.tile(np.uint8(pair).repeat(32)[:, None], (32, 1, 3)))
        return episode

    return run


def test_signal_weights_determine_retention(run_frames):
    def get_retained(**weights):
        signals = {"bright": compute_brightness, "late": get_frame_index}
        episode = run_frames(
            NO_BUILTIN_SIGNALS | {"memory": {"signals": signals, "weights": weights}}
        )
        return list(episode.signals()), episode.kept_shares()[:, 0].tolist()

    # Fifteen slots go to the special tokens, and six to patches.
    assert get_retained(late=0) == (["bright"], [[0, 0.5], [1, 0], [0, 0]])
    assert get_retained(bright=0.01) == (["bright", "late"], [[0, 0], [0, 0], [1, 0.5]])


def test_custom_rule_selects_retained_tokens(run_frames):
    episode = run_frames({"memory.kind": Brightest, "memory.budget": 13})
    assert episode.kept_tokens()[0].tolist() == list(range(13, 26))
    np.testing.assert_allclose(episode.signals()["brightness"], [25, 35, 15], atol=0.1)


def test_window_rule_retains_first_and_recent_frames(run_frames):
    episode = run_frames({"memory": {"kind": "window", "start_frames": 1, "recent_frames": 1}})
    assert episode.kept_tokens()[0].tolist() == [*range(13), *range(26, 39)]


class WrongShapeRule(Brightest):
    def scores(self, memory, ids, filled):
        return ids[0]


class FailingRule(Brightest):
    def first_notes(self):
        return 1 / 0


@pytest.mark.parametrize(
    "code, message",
    [
        (lambda frame: frame.colour, r"signal 'own' .* at .*test_plugins.py:\d+: AttributeError"),
        (lambda frame: np.asarray(frame.rgb), "signal 'own' .* TracerArrayConversionError"),
        (lambda frame: frame.patches, r"signal 'own' .* \(2, 4, 16\), not the shape \(1, 2\)"),
        (lambda frame: None, "signal 'own' .* returned None"),
        (lambda frame: jnp.nan, r"non-finite \(own\)"),
        (
            WrongShapeRule,
            r"rule \(WrongShapeRule@\w+\) .* returned \(40,\), not the shape \(1, 40\)",
        ),
        (FailingRule, r"rule \(FailingRule@\w+\) failed at .*ZeroDivisionError"),
    ],
)
def test_a_faulty_plugin_is_named_in_one_line(run_frames, code, message):
    key = "memory.kind" if isinstance(code, type) else "memory.signals.own"
    with pytest.raises(RunError, match=message) as error_info:
        run_frames({key: code} | (NO_BUILTIN_SIGNALS if "signals" in key else {}))
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    "overrides, message",
    [
        (NO_BUILTIN_SIGNALS, "the weights are all 0"),
        ({"memory.weights.novelty": -1}, "novelty: Input should be greater than or equal to 0"),
        ({"memory.weights.novel": 1}, "weights.novel is for none of the signals"),
        ({"memory.signals.own": "os.getcwd"}, "own: .*give the function itself"),
        ({"memory.signals.novelty": compute_brightness}, "cannot be named 'novelty'"),
        ({"memory.signals": compute_brightness}, "unknown setting .* memory.signals.NAME"),
        ({"memory.kind": "my.Rule"}, "give one of navigation, window"),
        ({"memory.kind": compute_brightness}, "is not a subclass of"),
        ({"memory.kind": "Rule@0123456789ab"}, "only the label of a plug-in"),
    ],
)
def test_invalid_settings_are_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        get_rule_class(Settings().override(overrides).memory)


def test_only_required_heads_are_loaded():
    def get_heads(**memory):
        memory = Settings().override({"memory": memory}).memory
        return {name.removesuffix("_head") for name in get_rule_class(memory).vggt_heads(memory)}

    assert get_heads() == get_heads(weights={"confidence": 0}, signals={"own": compute_brightness})
    assert get_heads() == {"depth", "point"} and get_heads(kind="ghost") == {"depth", "camera"}
    assert not get_heads(weights={"confidence": 0}) and not get_heads(kind="infinitevggt")


def test_settings_keep_a_plugin_and_dump_its_label():
    base_settings = Settings().override(
        {"memory.signals.own": compute_brightness, "memory.kind": Brightest}
    )
    result = base_settings.override({"memory.weights.own": "2"}).override({"max_steps": 5})
    dump = json.loads(json.dumps(result.model_dump()))
    assert dump == result.model_dump() and dump["memory"]["weights"]["own"] == 2
    assert dump["memory"]["kind"].startswith("Brightest@")
    assert "memory.signals.own=compute_brightness@" in str(result) and "\n" not in str(result)
    assert result.memory.signals.own.code is compute_brightness and result.override(dump) == result
    assert Settings.parse(dump, "a run").model_dump() == dump


def test_digest_ignores_class_attributes_of_python_3_13():
    attributes = {"__firstlineno__": 7, "__static_attributes__": ("weight",)}
    labels = [Plugin(type("Custom", (BudgetedRule,), attrs)).label for attrs in ({}, attributes)]
    assert labels[0] == labels[1] != Plugin(type("Custom", (BudgetedRule,), {"weight": 7})).label


@pytest.mark.parametrize("changed_file", ["first_import.py", "nested/power.py", "scale.npy"])
def test_digest_covers_imported_files_and_arrays(tmp_path, monkeypatch, changed_file):
    files = {
        "config.py": "import first_import, numpy\nSCALE = numpy.load('scale.npy')\n"
        "def custom(frame):\n    return SCALE * first_import.compute(frame)\n",
        "first_import.py": "def compute(frame):\n    from nested import math\n",
        "nested/math.py": "from .power import POWER\n",
        "nested/power.py": "POWER = 2\n",
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "nested").mkdir()
    for name, source in files.items():
        (tmp_path / name).write_text(source)
    np.save("scale.npy", np.ones(2))

    def compute_label():
        return Plugin(runpy.run_path(str(tmp_path / "config.py"))["custom"]).label

    label = compute_label()
    assert compute_label() == label
    if changed_file in files:
        (tmp_path / changed_file).write_text(files[changed_file] + "POWER = 3\n")
    else:
        np.save(changed_file, np.zeros(2))
    assert compute_label() != label


def test_label_depends_on_source_and_closure(tmp_path, monkeypatch):
    def get_label(code):
        return str(Settings().override({"memory.signals.own": code}).memory.signals.own)

    assert (
        get_label(create_scaled_signal(1))
        == get_label(create_scaled_signal(1))
        != get_label(create_scaled_signal(2))
    )
    assert get_label(functools.partial(max, 1)) != get_label(functools.partial(max, 2))

    def dump_settings(power):
        (tmp_path / "my_idea.py").write_text(f"def own(frame):\n    return frame.number**{power}\n")
        sys.modules.pop("my_idea", None)
        return Settings().override(read_config(str(config))).model_dump()

    monkeypatch.setattr(sys, "path", [*sys.path])
    config = tmp_path / "my.py"
    config.write_text(
        "from my_idea import own\n"
        "from adageo_jax.memory.navigation import Navigation\n"
        "class Mine(Navigation):\n    SPECIAL_BONUS = 0\n"
        "def get_config():\n    return {'memory': {'kind': Mine, 'signals': {'own': own}}}\n"
    )
    assert dump_settings(2) == dump_settings(2) != dump_settings(0.5)


def test_checkpoint_rejects_plugins(cli, tmp_path):
    arguments = "--policy", POLICY, "--vggt", VGGT, "--out", tmp_path / "out"
    assert "checkpoint holds no code" in cli.error("convert", *arguments, "--config", "own_signal")
    with pytest.raises(InputError, match="checkpoint holds no code"):
        ModelInitializer(Experiment().override({"memory.kind": Brightest}), [], None)


@pytest.mark.parametrize("form", ["trap.Rule", "trap:Rule", "trap.py", "trap.Rule@0123456789ab"])
def test_stored_settings_import_no_module(cli, tiny_checkpoint, tmp_path, monkeypatch, form):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    copy = shutil.copytree(tiny_checkpoint, tmp_path / "copy")
    for index, memory in enumerate([{"kind": form}, {"signals": {"own": form}}]):
        entry = {"format_version": 1, "settings": {"memory": memory}}
        update_json(copy / "adageo.json", lambda manifest, entry=entry: manifest.update(entry))
        with pytest.raises(InputError, match="is corrupt: settings"):
            adageo_jax.load(copy)
        export = copy_source_checkpoint(
            POLICY, tmp_path / str(index), config=lambda c, e=entry: c.update(adageo_jax=e)
        )
        arguments = "--policy", export, "--vggt", VGGT, "--out", tmp_path / "out"
        assert "memory." in cli.error("convert", *arguments)
    assert not (tmp_path / "imported").exists()


def test_stored_settings_without_weights_use_defaults():
    current_config = Experiment().model_dump()
    stored_config = json.loads(json.dumps(current_config))
    del stored_config["memory"]["weights"], stored_config["memory"]["signals"]
    assert Experiment.parse(stored_config, "stored") == Experiment()
    validate_run_config("run", stored_config, current_config, current_config)


@pytest.mark.slow
def test_replay_dumps_the_example_signal(cli, checkpoint, tmp_path):
    case, path = OracleCase("nav"), tmp_path / "signals.npz"
    (frames := tmp_path / "frames").mkdir()
    for frame in sorted((case.directory / "frames").iterdir())[:6]:
        shutil.copy(frame, frames)
    command = ["replay", "--checkpoint", checkpoint, "--frames", frames, "--signals", path]
    command += ["--instruction", case.instruction, "--config", "own_signal"]
    command += [f"--config.{key}={value}" for key, value in case.overrides.items()]
    result = cli.json(*command)
    assert "already exists" in cli.error(*command)

    dump = np.load(path)
    assert dump["format_version"] == 1 and json.loads(str(dump["settings"])) == result["settings"]
    nearness = -np.log(case.expected["step000/depth"]).reshape(3, 28, 5, 28).mean(axis=(1, 3))
    np.testing.assert_allclose(dump["signals/nearness"][0], nearness, atol=1e-4)
    assert dump["signals/confidence"].shape == dump["signals/novelty"].shape == (6, 3, 5)
    assert dump["signals/novelty_by_step"].shape == (6, 6)

    def get_retained_ids(step, layer):
        age = step - np.arange(6)[:, None]
        return np.flatnonzero((age >= 0) & (age < dump["steps_kept"][layer]))

    counts = [[len(get_retained_ids(step, layer)) for layer in range(24)] for step in range(6)]
    assert counts == case.expected["kept_counts"][:6].tolist()
    final_ids = dump["kept_ids"][0], case.expected["kept_ids"][5, 0]
    actual, without_signal = (ids[ids >= 0] for ids in final_ids)
    assert get_retained_ids(5, 0).tolist() == actual.tolist() != without_signal.tolist()
