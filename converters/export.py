"""Exports a checkpoint as the authors' two PyTorch checkpoints: the policy and VGGT."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from adageo_jax.converters import names
from adageo_jax.converters.arguments import open_exportable_checkpoint
from adageo_jax.converters.geometry_sizes import create_vggt_config
from adageo_jax.converters.names import TensorMapping, map_tensor_names
from adageo_jax.converters.policy_files import CHAT_TEMPLATE, create_policy_files
from adageo_jax.core.errors import RunError
from adageo_jax.core.file_io import write_directory_atomically
from adageo_jax.core.progress import track_progress
from adageo_jax.models.navigator import Navigator, create_abstract_navigator, get_parameters
from adageo_jax.policy.checkpoint import Checkpoint

MAX_SHARD_BYTES = 5 * 10**9


class TensorTarget(NamedTuple):
    weight: jax.ShapeDtypeStruct
    mapping: TensorMapping
    names: list[str]  # the tensor's name and its aliases


class TensorLayout(NamedTuple):
    targets: dict[str, TensorTarget]  # by parameter name
    unused_shapes: dict[str, tuple[int, ...]]  # tensors that PyTorch requires but never reads

    def get_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: x.mapping.shape for x in self.targets.values() for name in x.names}
        return shapes | self.unused_shapes

    def read_tensors(self, checkpoint: Checkpoint) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the tensors lazily. Aliases share memory, and unused tensors are zero."""
        abstract_weights = {name: target.weight for name, target in self.targets.items()}
        for name, weight in checkpoint.read_weights(abstract_weights):
            target = self.targets[name]
            yield from dict.fromkeys(target.names, target.mapping.to_torch(weight)).items()
        for name, shape in self.unused_shapes.items():
            yield name, np.zeros(shape, weight.dtype)


def create_tensor_layouts(model: Navigator) -> tuple[TensorLayout, TensorLayout]:
    """Returns the layouts of the policy and of VGGT. The second is empty without fusion."""
    policy, vggt = TensorLayout({}, {}), TensorLayout({}, {})
    weights = get_parameters(model)
    for name, mapping in map_tensor_names(model).items():
        is_vggt = name.startswith("geometry.") and not mapping.name.startswith(names.FUSION)
        if is_vggt:
            vggt.targets[name] = TensorTarget(weights[name], mapping, [mapping.name])
        if not is_vggt or mapping.name.startswith("aggregator."):
            aliases = _list_aliases((names.EMBEDDED_VGGT if is_vggt else "") + mapping.name)
            policy.targets[name] = TensorTarget(weights[name], mapping, aliases)
    if model.config.decoder.tied_head:
        policy.targets["embedding"].names.append(names.HEAD)
    if geometry := model.config.geometry:
        shape = vggt.unused_shapes[names.MASK_TOKEN] = (1, geometry.vggt.dino.width)
        for alias in _list_aliases(names.EMBEDDED_VGGT + names.MASK_TOKEN):
            policy.unused_shapes[alias] = shape
    return policy, vggt


def _list_aliases(name: str) -> list[str]:
    alias = name.removeprefix("model.")
    return [name, alias] if alias.startswith(names.ALIASED_PREFIXES) else [name]


def export_checkpoint(
    source: str | Path, output_directory: Path, max_shard_bytes: int = MAX_SHARD_BYTES
) -> dict[str, int]:
    """Writes `output_directory` atomically. Returns the tensor count of each subdirectory."""
    checkpoint = open_exportable_checkpoint(source, output_directory)
    model, tokenizer = checkpoint.manifest.model, checkpoint.read_tokenizer()
    policy_files = create_policy_files(checkpoint.manifest, tokenizer)
    policy_layout, vggt_layout = create_tensor_layouts(create_abstract_navigator(model))
    tensor_counts: dict[str, int] = {}

    def write_model(
        directory: Path, layout: TensorLayout, json_files: dict[str, Any], max_shard_bytes: float
    ) -> None:
        directory.mkdir()
        for name, content in json_files.items():
            (directory / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
        count = tensor_counts[directory.name] = len(layout.get_shapes())
        tensors = track_progress(layout.read_tensors(checkpoint), directory.name, "tensor", count)
        _write_shards(directory, tensors, max_shard_bytes)

    with write_directory_atomically(output_directory) as directory:
        write_model(directory / "policy", policy_layout, policy_files, max_shard_bytes)
        (directory / "policy" / "tokenizer.json").write_text(tokenizer, encoding="utf-8")
        (directory / "policy" / "chat_template.jinja").write_text(CHAT_TEMPLATE)
        if model.geometry:
            vggt_files = {"config.json": create_vggt_config(model.geometry.vggt)}
            # VGGT's loader does not support sharded checkpoints.
            write_model(directory / "vggt", vggt_layout, vggt_files, max_shard_bytes=math.inf)
    return tensor_counts


def _write_shards(
    directory: Path, tensors: Iterable[tuple[str, np.ndarray]], max_shard_bytes: float
) -> None:
    """Writes `model.safetensors` if one shard suffices, and otherwise shards and an index."""
    shards: list[list[str]] = []
    pending_tensors: dict[str, np.ndarray] = {}  # only one shard is in memory at a time
    pending_bytes = total_bytes = 0

    def flush_shard() -> None:
        try:
            save_file(pending_tensors, directory / str(len(shards)), metadata={"format": "pt"})
        except SafetensorError as error:
            raise RunError(f"cannot write the weights: {error}") from None
        shards.append(list(pending_tensors))
        pending_tensors.clear()

    for name, tensor in tensors:
        if pending_tensors and pending_bytes + tensor.nbytes > max_shard_bytes:
            flush_shard()
            pending_bytes = 0
        pending_tensors[name] = tensor
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush_shard()

    # The filenames contain the shard count, which is known only after the last shard.
    weight_map: dict[str, str] = {}
    for index, tensor_names in enumerate(shards):
        suffix = f"-{index + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = (directory / str(index)).rename(directory / f"model{suffix}.safetensors")
        file.chmod(directory.stat().st_mode & 0o666)  # safetensors creates mode 0600
        weight_map |= dict.fromkeys(tensor_names, file.name)
    if len(shards) > 1:
        content = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        index_path = directory / "model.safetensors.index.json"
        index_path.write_text(json.dumps(content, indent=2) + "\n")
