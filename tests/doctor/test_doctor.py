import json
import shutil
import sys
import tempfile

import numpy as np
import pytest

from adageo_jax.cli.main import main
from adageo_jax.doctor import installation
from adageo_jax.doctor.check_result import CheckResult
from adageo_jax.doctor.habitat import get_remedy
from adageo_jax.ops import attention
from adageo_jax.policy import kernels
from adageo_jax.policy.kernels import get_kernel_specs
from tests.support.generated import copy_house_dataset, get_house_dataset


@pytest.fixture
def skip_kernel_checks(monkeypatch):
    """Skips the kernel checks, which run at the paper's size and dominate the test time."""
    result = CheckResult("kernels", "ok", "skipped")
    monkeypatch.setattr(installation, "_check_kernels", lambda: [result])


@pytest.fixture
def doctor(capsys):
    def run_doctor(*flags):
        status = main(["doctor", *map(str, flags), "--json"])
        result = json.loads(capsys.readouterr().out)
        failures = [check for check in result["findings"] if check["status"] == "failed"]
        assert status == bool(failures) and all(check["remedy"] for check in failures)
        return {
            check["subject"]: " ".join(map(str, check.values())) for check in result["findings"]
        }

    return run_doctor


def test_valid_installation_passes(doctor, skip_kernel_checks, habitat_python):
    checks = doctor("--habitat-python", habitat_python, "--data", get_house_dataset())
    assert not [text for text in checks.values() if " failed " in text]
    assert "habitat-lab 0." in checks["Habitat"] and "ok 640x480" in checks["test render"]
    assert "ok 12 episodes in 2 scenes" in checks["val_unseen"]


@pytest.mark.slow
def test_kernels_match_float32_reference(doctor):
    checks = doctor()
    assert not [text for text in checks.values() if " failed " in text]
    assert " kernel, within" in checks["decoder attention"]
    assert " kernel, within" in checks["delta rule"]


def get_attention_spec(model):
    return {"decoder attention": get_kernel_specs(model)["decoder attention"]}


def run_inaccurate_kernel(spec, kernel, queries, *_):
    return queries + (queries.dtype == np.float32)


def test_version_conflicts_and_inaccurate_kernel_are_detected(doctor, monkeypatch):
    get_version, versions = installation._get_version, {"jax": "0.12.2", "jax-cuda12-plugin": "0.4"}
    monkeypatch.setattr(
        installation, "_get_version", lambda name: versions.get(name) or get_version(name)
    )
    monkeypatch.setattr(attention.AttentionSpec, "run_on_check_inputs", run_inaccurate_kernel)
    monkeypatch.setattr(kernels, "get_kernel_specs", get_attention_spec)
    checks = doctor()
    assert (
        "adageo-jax needs jax<0.12" in checks["packages"] and "plugin is 0.4" in checks["packages"]
    )
    assert "failed the" in checks["decoder attention"]


def test_interpreter_without_habitat_gets_remedy(doctor, skip_kernel_checks, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert "another --habitat-python" in doctor("--habitat-python", sys.executable)["Habitat"]
    assert "give the path of the Python" in doctor("--habitat-python", "nowhere")["Habitat"]


@pytest.mark.parametrize(
    ("error_message", "remedy"),
    [
        ("tryCreateContext(): unable to find CUDA device 0 among 1 EGL devices", "10_nvidia.json"),
        ("ImportError: libOpenGL.so.0: cannot open shared object file", "libopengl0"),
        ("ValueError: cannot select an axis to squeeze out", "opencv-python<5"),
        ("ValueError: mutable default <class 'Config'> for field", "Python 3.9"),
        ("ImportError: numpy.core.multiarray failed to import", "another NumPy"),
        ("Segmentation fault in single file", "read the log"),
    ],
)
def test_known_errors_have_specific_remedies(error_message, remedy):
    assert remedy in get_remedy(error_message)


def test_data_errors_are_reported(doctor, skip_kernel_checks, tmp_path):
    data = copy_house_dataset(
        tmp_path / "data", lambda episodes: episodes[0].update(scene_id="scan.glb")
    )
    (data / "scenes/scan.glb").touch()
    shutil.rmtree(data / "scenes/seed0_val_unseen_0001")
    (data / "val_unseen/val_unseen_gt.json.gz").unlink()
    train_path = data / "train/train.json.gz"
    train_path.write_bytes(train_path.read_bytes()[:200])
    checks = doctor("--data", data)
    assert "scan.navmesh, seed0_val_unseen_0001.glb" in checks["val_unseen scenes"]
    assert "no ground truth" in checks["val_unseen"] and "failed cannot read" in checks["train"]
    assert "has no splits" in doctor("--data", data / "train")["data"]
    assert "train, val_unseen, and no val" in doctor("--data", data, "--split=val")["data"]


def test_untrained_weights_are_detected(doctor, skip_kernel_checks, tiny_checkpoint, tmp_path):
    assert (
        "failed the action tokens get" in doctor("--checkpoint", tiny_checkpoint)["action tokens"]
    )
    assert "not a converted checkpoint" in doctor("--checkpoint", tmp_path)["checkpoint"]
