"""A fingerprint of the weights' names, types, shapes and values, however they are stored."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from etils import epath

from adageo_jax.core.file_io import is_remote_path, read_json
from adageo_jax.core.fingerprint import hash_bytes, hash_json

_THREAD_COUNT = 4  # each thread holds one weight in memory


def hash_weights(names: Iterable[str], read_weight: Callable[[str], np.ndarray]) -> str:
    def describe_weight(name: str) -> tuple[str, str, tuple[int, ...], str]:
        weight = np.asarray(read_weight(name))
        content = weight.ravel().view(np.uint8).data
        return name, weight.dtype.name, weight.shape, hash_bytes([content])

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return hash_json(list(pool.map(describe_weight, sorted(names))))


def hash_stored_weights(directory: epath.Path) -> str:
    """Hashes formats 1 and 2, whose manifests have no fingerprint. `directory` is absolute.

    Uses TensorStore, since Orbax would initialize JAX and allocate a GPU in a launcher process.
    """
    import tensorstore

    metadata = read_json(directory / "_METADATA")
    names = [entry["key_metadata"][0]["key"] for entry in metadata["tree_metadata"].values()]
    local_base = {"driver": "file", "path": f"{directory}/"}
    base = f"{directory}/" if is_remote_path(directory) else local_base
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
    spec = tensorstore.Spec({"driver": "zarr3" if metadata["use_zarr3"] else "zarr"})

    def read_weight(name: str) -> np.ndarray:
        return tensorstore.open(spec, kvstore=store / f"{name}/").result().read().result()

    return hash_weights(names, read_weight)
