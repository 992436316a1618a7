"""Kernel selection. A custom kernel is checked at its first use on a device."""

import abc
import concurrent.futures
import functools
import hashlib
import logging
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.typing import DTypeLike

from adageo_jax.ops.target import get_compilation_target, get_default_device, is_cross_compiling

logger = logging.getLogger(__name__)

MAX_RELATIVE_ERROR = 0.02  # bfloat16 kernels measure about 0.003

# A check runs in another thread because it is usually requested during tracing.
_executor = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="kernel_check")
_checks: dict[tuple[Any, ...], concurrent.futures.Future[bool]] = {}


class KernelSpec(abc.ABC):
    """The static parameters that select a kernel, apart from the hardware and the dtype."""

    LIBRARY_KERNELS: ClassVar[tuple[str, ...]] = ()  # vendor kernels, which skip the check

    @abc.abstractmethod
    def list_candidates(self, dtype: DTypeLike) -> list[str]:
        """The kernels that support this spec on the target, fastest first, except `reference`."""

    @abc.abstractmethod
    def create_check_inputs(self) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def run_on_check_inputs(self, kernel: str, *inputs: Any) -> Any: ...

    def select_kernel(self, dtype: DTypeLike) -> str:
        """The first candidate that passes its check on the default device."""
        for kernel in self.list_candidates(dtype):
            check = self._start_check(kernel)
            if check is None or check.result():
                return kernel
        return "reference"

    def start_check(self, dtype: DTypeLike) -> None:
        """Starts the first candidate's correctness check asynchronously."""
        for kernel in self.list_candidates(dtype)[:1]:
            self._start_check(kernel)

    def measure_error(self, kernel: str) -> float:
        """The largest relative L2 error of an output, against the reference in float32."""
        inputs = self.create_check_inputs()
        options = get_compilation_target().get_inference_options()
        upcasts = (x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in inputs)
        function = type(self).run_on_check_inputs
        run = jax.jit(function, static_argnums=(0, 1), compiler_options=options)
        results = jax.device_get((run(self, kernel, *inputs), run(self, "reference", *upcasts)))
        return float(np.max(jax.tree.leaves(jax.tree.map(_compute_relative_error, *results))))

    def _start_check(self, kernel: str) -> concurrent.futures.Future[bool] | None:
        """Returns None for library kernels and for cross-compilation, which has no device."""
        if kernel in self.LIBRARY_KERNELS or is_cross_compiling():
            return None
        device = get_default_device()
        if (key := (device.device_kind, self, kernel)) not in _checks:
            _checks[key] = _executor.submit(_run_check, self, kernel, device)
        return _checks[key]


def _run_check(spec: KernelSpec, kernel: str, device: jax.Device) -> bool:
    name = f"{kernel} kernel for {spec}"
    marker = _get_marker_path(name, device)
    if marker and marker.exists():
        return True
    try:
        with jax.default_device(device), jax.enable_x64(False):
            error = spec.measure_error(kernel)
        failure = None if error < MAX_RELATIVE_ERROR else f"its relative error is {error:.3g}"
    except Exception as exception:  # an unsupported kernel can fail in any layer of the compiler
        failure = repr(exception)[:300]
    if failure:
        logger.warning("not using the %s on %s: %s", name, device.device_kind, failure)
    elif marker:
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.write_text(f"{name} on {device.device_kind}: relative error {error}\n")
        except OSError as exception:  # like JAX, tolerate a read-only compilation cache
            logger.debug("cannot write %s: %s", marker, exception)
    return not failure


def _get_marker_path(name: str, device: jax.Device) -> epath.Path | None:
    """The compilation cache file that records a passed check. Failed checks are not cached."""
    if not (directory := _get_cache_directory()):
        return None
    runtime = device.device_kind, device.client.platform_version, jax.__version__
    digest = hashlib.sha256(repr((name, runtime, _hash_sources())).encode())
    return epath.Path(directory, "verified_kernels", digest.hexdigest())


def _get_cache_directory() -> str | None:
    is_enabled = jax.config.values["jax_enable_compilation_cache"]
    return jax.config.values["jax_compilation_cache_dir"] if is_enabled else None


@functools.cache
def _hash_sources() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> np.floating:
    return np.linalg.norm(actual.astype(np.float32) - expected) / np.linalg.norm(expected)
