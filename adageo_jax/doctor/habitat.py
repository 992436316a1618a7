"""Checks the Habitat interpreter by rendering a generated house."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adageo_jax.core.errors import WorkerError
from adageo_jax.data.episodes import Episode
from adageo_jax.doctor.check_result import CheckResult, create_check_result
from adageo_jax.policy.replica import get_gpu_index
from adageo_jax.settings import Camera, Motion
from adageo_jax.sim.scenes import open_simulator

MAX_PIXEL_ERROR = 10  # mean absolute error against the built-in renderer; typically 1 of 255
_GRAPHICS_REMEDY = (
    "Habitat needs NVIDIA's EGL. Install libegl1, libopengl0 and the driver's OpenGL part, and "
    "check that /usr/share/glvnd/egl_vendor.d/10_nvidia.json exists. In a container, set "
    "NVIDIA_DRIVER_CAPABILITIES=all. With no display, use habitat-sim's headless build"
)
_VERSION_REMEDY = "install the same version of habitat-sim and habitat-lab, 0.2.4 or 0.3.x"
# Keyed by a regular expression for the worker's error message. The first match applies.
REMEDIES = {
    r"cannot start Habitat": "give the path of the Python, or launcher script, that has Habitat",
    r"No module named 'habitat(_sim)?'": f"{_VERSION_REMEDY}, or give another --habitat-python",
    r"No module named 'distutils'": "install setuptools in Habitat's environment",
    r"No module named '(magnum|corrade)": _VERSION_REMEDY + ", from its conda packages",
    r"No module named": "install that module in Habitat's environment",
    r"axis to squeeze": "install 'opencv-python<5' in Habitat's environment",
    r"mutable default": "habitat-lab 0.2.4 and 0.2.5 need Python 3.9 or 3.10",
    r"(?i)numpy|_ARRAY_API": "Habitat needs another NumPy: 1.26.4 for 0.3.3, under 1.24 for 0.2.5",
    r"GLIBC": "this build of habitat-sim needs a newer system; use another build, or a container",
    r"(?i)\b(lib)?(EGL|GLX?|OpenGL)\b|windowless|display|blank|CUDA device": _GRAPHICS_REMEDY,
    r"did not answer": "check that the GPU responds to nvidia-smi, and that its memory is not full",
    r"": f"read the log, and {_VERSION_REMEDY}",
}


def check_habitat(python: str, scenes: Path, episode: Episode, gpu: int) -> Iterator[CheckResult]:
    """Compares Habitat's frame of `episode`, in a generated house, with the built-in renderer's."""
    camera, motion, suffix = Camera(), Motion(), f" on GPU {gpu}" if gpu else ""
    subject = f"Habitat{suffix}"
    try:
        with open_simulator(scenes, camera, motion, python, gpu=gpu, timeout=120) as habitat:
            detail = ", ".join(map(" ".join, habitat.versions.items()))
            if len({version[:5] for version in habitat.versions.values()}) == 1:
                yield CheckResult(subject, "ok", detail)
            else:
                yield CheckResult(subject, "note", f"{detail}, which differ", _VERSION_REMEDY)
            habitat.reset(episode)
            frame = habitat.render()
    except WorkerError as error:
        yield CheckResult(subject, "failed", str(error), get_remedy(str(error).replace(python, "")))
        return
    with open_simulator(scenes, camera, motion) as simulator:
        simulator.reset(episode)
        pixel_error = np.abs(simulator.render() - frame.astype(int)).mean()
    detail = f"640x480, with a mean error of {pixel_error:.1f}/255 against the built-in renderer"
    is_accurate = pixel_error < MAX_PIXEL_ERROR
    yield create_check_result(f"test render{suffix}", is_accurate, detail, _GRAPHICS_REMEDY)


def list_habitat_gpus() -> list[int]:
    import jax

    return sorted(set(map(get_gpu_index, jax.local_devices())))


def get_remedy(error_message: str) -> str:
    return next(REMEDIES[pattern] for pattern in REMEDIES if re.search(pattern, error_message))
