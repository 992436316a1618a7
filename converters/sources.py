"""Finds a PyTorch checkpoint, in a directory or on the hub, and opens its tensors."""

import functools
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import ml_dtypes  # also registers bfloat16 with NumPy, which safetensors requires
import numpy as np
import safetensors

from adageo_jax.converters.options import truncate_list
from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import read_json

# Weight file names, in order of preference. Other files, such as optimizer state, are not opened.
SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json", "model*-of-*.safetensors")
PYTORCH_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "model.pt", "model.bin")
_SAFETENSORS_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
FLOAT_DTYPES = set(_SAFETENSORS_DTYPES.values())


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]


class Source(NamedTuple):
    directory: Path
    tensors: dict[str, Tensor]

    def read_config(self, filename: str) -> dict[str, Any]:
        """Returns an empty dictionary if `directory` has no such JSON file."""
        path = self.directory / filename
        return _read_json_object(path) if path.exists() else {}


def find_local_source(location: str | Path) -> Path | None:
    """Returns the path of a directory or weights file, or None for a Hugging Face model id."""
    path = Path(location).expanduser()
    if path.exists():
        _list_source_files(path)
        return path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(location)):
        raise InputError(f"{location} is not a directory, a file or a Hugging Face model id")
    return None


def open_source(path: Path) -> Source:
    directory, files = path.parent if path.is_file() else path, _list_source_files(path)
    tensors: dict[str, Tensor] = {}
    for file in files:
        shard = _open_safetensors(file) if file.suffix == ".safetensors" else _open_pytorch(file)
        if duplicates := shard.keys() & tensors.keys():
            name = min(duplicates)
            raise InputError(f"{directory} has {name} in {file.name} and in another shard")
        tensors |= shard
    return Source(directory, tensors)


def download_source(model_id: str) -> Path:
    try:
        for weights in (["model*.safetensors"], ["pytorch_model*.bin", *PYTORCH_FILES]):
            directory = huggingface_hub.snapshot_download(
                model_id, allow_patterns=["*.json", "merges.txt", *weights], ignore_patterns="*/*"
            )
            if _find_weight_files(Path(directory)):
                break
    except Exception as error:  # huggingface_hub and its HTTP library share no base exception
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{model_id} is not a directory, and its download from the hub failed: {cause}"
        ) from None
    return Path(directory)


def _list_source_files(path: Path) -> list[Path]:
    files = [path] if path.is_file() else _find_weight_files(path)
    if not files:
        names = ", ".join(SAFETENSORS_FILES + PYTORCH_FILES)
        raise InputError(f"{path} has none of {names}; for another name, give the file itself")
    return [shard for file in files for shard in _list_shards(file)]


def _find_weight_files(directory: Path) -> list[Path]:
    matches = (sorted(directory.glob(pattern)) for pattern in SAFETENSORS_FILES + PYTORCH_FILES)
    return next(filter(None, matches), [])


def _list_shards(file: Path) -> list[Path]:
    if not file.name.endswith(".index.json"):
        return [file]
    weight_map = _read_json_object(file).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{file} has no weight_map")
    shards = sorted({file.parent / Path(str(name)).name for name in weight_map.values()})
    if missing_names := [shard.name for shard in shards if not shard.is_file()]:
        raise InputError(f"{file} lists missing shards: {', '.join(truncate_list(missing_names))}")
    return shards


def _read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path), dict):
        raise InputError(f"{path} does not contain a JSON object")
    return content


def _open_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        # With the default, a memory map, every page read would stay resident until the end.
        file = safetensors.safe_open(path, "numpy", backend="pread")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path}, which may be incomplete: {error}") from None
    tensors = {}
    for name in file.offset_keys():
        header, read = file.get_slice(name), functools.partial(file.get_tensor, name)
        dtype = _SAFETENSORS_DTYPES.get(header.get_dtype(), header.get_dtype())
        tensors[name] = Tensor(tuple(header.get_shape()), dtype, read)
    return tensors


def _open_pytorch(path: Path) -> dict[str, Tensor]:
    try:
        import torch
    except ImportError:
        raise InputError(f"reading {path} needs PyTorch: install the `torch` extra") from None

    def to_numpy(tensor: torch.Tensor) -> np.ndarray:
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.detach().numpy()

    try:
        supports_mmap = zipfile.is_zipfile(path)
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=supports_mmap)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is corrupt or contains non-tensor objects, so it is not safe to load"
        ) from None
    except Exception as error:  # `torch.load` raises many exception types
        cause = str(error).partition(". ")[0]
        raise InputError(f"cannot read {path}, which may be incomplete: {cause}") from None
    for wrapper in ("state_dict", "model", "module"):
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise InputError(f"{path} is not a state dict")
    tensors = {}
    for name, tensor in state.items():
        dtype, read = str(tensor.dtype).removeprefix("torch."), functools.partial(to_numpy, tensor)
        tensors[str(name)] = Tensor(tuple(tensor.shape), dtype, read)
    return tensors
