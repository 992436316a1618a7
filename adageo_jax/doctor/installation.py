"""Checks Python packages, devices and kernels."""

import importlib.metadata
import platform
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING

from packaging.requirements import Requirement

from adageo_jax.doctor.check_result import CheckResult, create_check_result

if TYPE_CHECKING:
    from adageo_jax.ops.kernel_selection import KernelSpec

_PACKAGE_REMEDY = "install adageo-jax again in a new environment, separate from Habitat's"
_DEVICE_REMEDY = (
    "install the extra for your hardware (cuda for driver 580 or later, cuda12, or tpu), and check "
    "JAX_PLATFORMS and CUDA_VISIBLE_DEVICES; LD_LIBRARY_PATH must not contain another CUDA"
)
_KERNEL_REMEDY = "install jax's own CUDA and cuDNN with the cuda extra, and unset LD_LIBRARY_PATH"


def check_packages() -> Iterator[CheckResult]:
    conflicts = []
    for package in filter(_get_version, ("adageo-jax", "jax", "flax")):
        for requirement in map(Requirement, importlib.metadata.requires(package) or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
                continue
            version = _get_version(requirement.name)
            if not version or not requirement.specifier.contains(version, prereleases=True):
                conflicts.append(f"{package} needs {requirement}, but finds {version or 'none'}")
    for plugin in ("jax-cuda12-plugin", "jax-cuda13-plugin"):
        if (version := _get_version(plugin)) and version != _get_version("jaxlib"):
            conflicts.append(f"{plugin} is {version}, but jaxlib is {_get_version('jaxlib')}")
    summary = f"Python {platform.python_version()}"
    for package in ("adageo-jax", "jax", "jaxlib", "flax", "numpy"):
        summary += f", {package} {_get_version(package)}"
    detail = "; ".join(conflicts) or summary
    yield create_check_result("packages", not conflicts, detail, _PACKAGE_REMEDY)


def check_devices() -> Iterator[CheckResult]:
    try:
        import jax

        devices = jax.local_devices()
    except Exception as error:  # a broken installation can raise anything
        yield CheckResult("devices", "failed", f"JAX cannot start: {error!r}", _DEVICE_REMEDY)
        return
    detail = f"{len(devices)} x {devices[0].device_kind}"
    if memory := devices[0].memory_stats():
        detail += f", of which JAX may use {memory['bytes_limit'] / 2**30:.1f} GiB each"
    if devices[0].platform == "cpu" and shutil.which("nvidia-smi"):
        is_requested = jax.config.values["jax_platforms"] == "cpu"
        detail = "JAX uses only the CPU, though NVIDIA's driver is installed"
        yield CheckResult("devices", "note" if is_requested else "failed", detail, _DEVICE_REMEDY)
    else:
        yield CheckResult("devices", "ok", detail)
    yield from _check_kernels()


def _check_kernels() -> Iterator[CheckResult]:
    """Compares each kernel of a bfloat16 step at the paper's size with the float32 reference."""
    from adageo_jax.policy.kernels import get_kernel_specs
    from adageo_jax.train.sizes import PAPER_SIZES

    model = PAPER_SIZES.create_navigator_config(PAPER_SIZES.decoder.vocabulary)
    for subject, spec in get_kernel_specs(model).items():
        yield _check_kernel(subject, spec)


def _check_kernel(subject: str, spec: "KernelSpec") -> CheckResult:
    import jax.numpy as jnp

    from adageo_jax.ops.kernel_selection import MAX_RELATIVE_ERROR

    kernel, candidates = spec.select_kernel(jnp.bfloat16), spec.list_candidates(jnp.bfloat16)
    try:
        error = spec.measure_error(kernel)
    except Exception as exception:  # a broken kernel can raise any exception
        detail = f"the {kernel} kernel fails: {exception!r}"
        return CheckResult(subject, "failed", detail, _KERNEL_REMEDY)
    detail = f"the {kernel} kernel, within {error:.1%} of float32"
    is_accurate = error < MAX_RELATIVE_ERROR
    if is_accurate and candidates and kernel != candidates[0]:
        detail += f"; the faster {candidates[0]} kernel failed its check"
        return CheckResult(subject, "note", detail, _KERNEL_REMEDY)
    return create_check_result(subject, is_accurate, detail, _KERNEL_REMEDY)


def _get_version(package: str) -> str | None:
    return next((dist.version for dist in importlib.metadata.distributions(name=package)), None)
