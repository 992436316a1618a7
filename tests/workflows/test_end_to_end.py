"""A converted checkpoint is evaluated end to end, from the checkout and when installed."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

from adageo_jax.data.episodes import read_episodes
from adageo_jax.sim.houses.glb import write_glb
from adageo_jax.sim.houses.house import get_house_path
from tests.conftest import ROOT
from tests.support.generated import (
    SPLIT,
    build_eval_arguments,
    get_house_dataset,
    iterate_episode_cases,
    read_result_rows,
)
from tests.support.recordings import POLICY, VGGT, OracleCase

# The frame size and memory of an oracle case, which share its compiled functions.
CONFIG_FLAGS = [f"--config.{key}={value}" for key, value in OracleCase("nav").overrides.items()]
CONFIG_FLAGS += ["--config.camera.width=160", "--config.camera.height=96"]


@pytest.mark.slow
def test_oracle_checkpoint_completes_episodes_in_habitat(
    cli, checkpoint, habitat_python, tmp_path, enable_xla_optimizations
):
    flags = "--checkpoint", checkpoint, "--habitat-python", habitat_python, "--limit", 2
    result = cli.json(*build_eval_arguments(get_house_dataset(), tmp_path, *flags, *CONFIG_FLAGS))
    assert (result["episodes"], result["simulator"]) == (2, "habitat")
    rows = read_result_rows(tmp_path)
    assert all(row["actions"][-1] == 0 for row in rows)
    assert sum(row["steps"] for row in rows) > 2 and result["ne"] > 0


@pytest.mark.slow
def test_real_r2r_ce_episodes_run_in_habitat(
    cli, checkpoint, habitat_python, shared, tmp_path, enable_xla_optimizations
):
    """A flat floor replaces the first episodes' Matterport scene."""
    data, (house, *_) = shared / "data/r2r_ce", next(iter(iterate_episode_cases()))
    episode = read_episodes(data, SPLIT)[0]
    (x, y, z), scene = episode.start_position, episode.get_scene_path(tmp_path / "scenes")
    bounds = x - 12, z - 12, x + 12, z + 12
    floor = SimpleNamespace(
        bounds=bounds, bottom=y - 0.2, top=y - 0.1, material=house.boxes[0].material
    )
    scene.parent.mkdir(parents=True)
    write_glb(SimpleNamespace(boxes=[floor]), scene)
    get_house_path(scene).touch()  # so that Habitat builds the navigation mesh

    flags = "--checkpoint", checkpoint, "--habitat-python", habitat_python, "--limit", 2
    flags += "--scenes", tmp_path / "scenes", "--protocol=own"
    result = cli.json(*build_eval_arguments(data, tmp_path / "run", *flags, *CONFIG_FLAGS))
    assert (result["episodes"], result["simulator"]) == (2, "habitat")
    rows = read_result_rows(tmp_path / "run")
    assert {str(row["episode_id"]) for row in rows} == {"1", "2"}
    assert sum(row["steps"] for row in rows) > 2 and 0 < result["ndtw"] < 100


def run_process(*command, cwd):
    process = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_converts_and_evaluates(tmp_path, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    clone, venv = tmp_path / "clone", tmp_path / "venv"
    ignore_patterns = [line.rstrip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".git", "oracle", *ignore_patterns))
    if source == "wheel":
        run_process(sys.executable, "-m", "build", "--no-isolation", cwd=clone)  # via the sdist
        [requirement] = clone.glob("dist/*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            run_process(*git, *command, cwd=clone)
        requirement = f"git+{clone.as_uri()}"

    # A .pth file adds the dependencies' directory, which excludes the editable install.
    run_process(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python, options = venv / "bin" / "python", ["--no-deps", "--no-index", "--no-build-isolation"]
    run_process(
        python, "-m", "pip", "install", "--ignore-installed", *options, requirement, cwd=tmp_path
    )
    shutil.rmtree(clone)
    module_path = run_process(
        python, "-c", "import adageo_jax.eval as e; print(e.__file__)", cwd=tmp_path
    )
    assert module_path.startswith(str(packages))
    assert not {"configs", "converters", "eval", "tests"} & {p.name for p in packages.iterdir()}

    def run_adageo(*arguments):
        return json.loads(run_process(venv / "bin" / "adageo", *arguments, "--json", cwd=tmp_path))

    run_adageo(
        "convert",
        "--policy",
        POLICY,
        "--vggt",
        VGGT,
        "--out",
        "checkpoint",
        "--config=paper",
        "--config.min_pixels=4096",
    )
    run_adageo("houses", "--out", "houses", "--seed", 1)
    assert run_adageo(*build_eval_arguments("houses", "expert", "--agent", "expert"))["sr"] == 100
    flags = "--checkpoint", "checkpoint", "--limit", 1, *CONFIG_FLAGS
    assert run_adageo(*build_eval_arguments("houses", "policy", *flags))["episodes"] == 1
