"""Infers the model config from the sources, matches tensors to parameters and collects errors."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from adageo_jax.converters import names, options
from adageo_jax.converters.arguments import FusionPair, read_trained_pairs, select_fusion_pairs
from adageo_jax.converters.geometry_sizes import infer_branch_sizes, infer_vggt_sizes
from adageo_jax.converters.names import EMBEDDED_VGGT, TensorMapping
from adageo_jax.converters.qwen_sizes import parse_qwen_sizes
from adageo_jax.converters.sources import FLOAT_DTYPES, Source, Tensor
from adageo_jax.core.errors import InputError
from adageo_jax.models.config import GeometryConfig, NavigatorConfig
from adageo_jax.models.navigator import create_abstract_navigator

VGGT_GLOBS = (f"{EMBEDDED_VGGT}*", "aggregator.*", "camera_head.*", "depth_head.*", "point_head.*")
# Glob patterns of unused tensors, keyed by the reason for skipping them.
UNUSED_GLOBS = {
    "multi-token prediction": "mtp.*",
    "VGGT's track head": "track_head.*",
    "DINOv2's mask token": f"*{names.MASK_TOKEN}",
    "VGGT's heads come from VGGT's checkpoint": f"{EMBEDDED_VGGT}*_head.*",
}


class ConversionPlan:
    """Matches source tensors to parameters. `weights` is valid only if `problems` is empty."""

    def __init__(
        self,
        policy: Source,
        vggt: Source | None,
        new_fusion: Sequence[FusionPair] | None = None,
        skip_patterns: Sequence[str] = (),
    ) -> None:
        config = policy.read_config("config.json")
        self.problems = options.list_policy_problems(config)
        self.skipped: dict[str, list[str]] = {}  # tensor names, by the reason for skipping them
        self._unmatched: dict[str, _StoredTensor] = {}  # by normalized name
        self._index_tensors((vggt.tensors if vggt else {}) | policy.tensors)

        try:
            self.config = self._infer_config(config, vggt, new_fusion)
        except InputError as error:  # validating the tensors requires a model config
            problems = [str(error), *self.problems]
            raise options.create_conversion_error(policy.directory, problems) from None
        self.weights = dict(self._match_weights())
        self._classify_unmatched(skip_patterns)

    def _infer_config(
        self, config: dict[str, Any], vggt: Source | None, new_fusion: Sequence[FusionPair] | None
    ) -> NavigatorConfig:
        vision, decoder = parse_qwen_sizes(config, self._resolve_tied_head(config))
        pairs = select_fusion_pairs(config, new_fusion, has_vggt=vggt is not None)
        self.fusion_is_new = not read_trained_pairs(config)
        layer_count = len(decoder.layers)
        geometry = self._infer_geometry(pairs, vggt, layer_count) if pairs and vggt else None
        return NavigatorConfig(vision=vision, decoder=decoder, geometry=geometry)

    def _index_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for stored_name, tensor in tensors.items():
            name = names.normalize_tensor_name(stored_name)
            stored_tensor = _StoredTensor(stored_name, tensor)
            first_copy = self._unmatched.setdefault(name, stored_tensor)
            if first_copy is not stored_tensor:
                self._skip_tensor("second copy", stored_tensor)
                if not _is_identical(first_copy.tensor, tensor):
                    self.problems.append(f"two copies of {name} differ")

    def _resolve_tied_head(self, config: Mapping[str, Any]) -> bool:
        """Whether the head is tied. As in the authors' loader, it must equal the embedding."""
        head, embedding = self._unmatched.get(names.HEAD), self._unmatched.get(names.EMBEDDING)
        if head is None or embedding is None:
            return head is None and bool(config.get("tie_word_embeddings"))
        if config.get("tie_word_embeddings", True) and _is_identical(head.tensor, embedding.tensor):
            self._skip_tensor("equal to the embedding", self._unmatched.pop(names.HEAD))
            return True
        return False

    def _infer_geometry(
        self, pairs: Sequence[FusionPair], vggt: Source, layer_count: int
    ) -> GeometryConfig:
        if not any(name.startswith(("depth_head.", "aggregator.")) for name in vggt.tensors):
            raise InputError(f"{vggt.directory} is not a checkpoint of VGGT")
        for name in [n for n in self._unmatched if n.startswith(f"{EMBEDDED_VGGT}aggregator.")]:
            vggt_name = name.removeprefix(EMBEDDED_VGGT)
            if vggt_name in self._unmatched:
                self._skip_tensor("the policy's aggregator is used", self._unmatched[vggt_name])
            self._unmatched[vggt_name] = self._unmatched.pop(name)

        tensors = {name: stored_tensor.tensor for name, stored_tensor in self._unmatched.items()}
        config = vggt.read_config("config.json")
        self.problems += options.list_unsupported_options(config, options.VGGT)
        sizes = infer_vggt_sizes(config, tensors)
        level_count = sizes.aggregator.depth
        for level, layer in pairs:
            if not (-level_count <= level < level_count and layer in range(layer_count)):
                self.problems.append(
                    f"cannot fuse VGGT level {level} after decoder layer {layer}: "
                    f"there are {level_count} levels and {layer_count} layers, indexed from 0"
                )
        pairs = [(level % level_count, layer) for level, layer in pairs]
        return GeometryConfig(vggt=sizes, fusion=infer_branch_sizes(pairs, sizes, tensors))

    def _match_weights(self) -> Iterator[tuple[str, tuple[Tensor, TensorMapping]]]:
        mappings = names.map_tensor_names(create_abstract_navigator(self.config))
        for weight_name, mapping in mappings.items():
            if self.fusion_is_new and mapping.name.startswith(names.FUSION):
                continue
            if mapping.name not in self._unmatched:
                self.problems.append(f"missing tensor {mapping.name} {list(mapping.shape)}")
                continue
            name, tensor = self._unmatched.pop(mapping.name)
            if tensor.shape != mapping.shape:
                shapes = f"{list(tensor.shape)}, expected {list(mapping.shape)}"
                self.problems.append(f"shape mismatch in tensor {name}: {shapes}")
            elif tensor.dtype not in FLOAT_DTYPES:
                self.problems.append(f"tensor {name} has the unsupported dtype {tensor.dtype}")
            yield weight_name, (tensor, mapping)

    def _classify_unmatched(self, skip_patterns: Sequence[str]) -> None:
        rules = [*UNUSED_GLOBS.items(), *(("asked for", pattern) for pattern in skip_patterns)]
        if self.config.geometry is None:
            rules = [("without fusion, VGGT does not run", glob) for glob in VGGT_GLOBS] + rules
        for name, stored_tensor in self._unmatched.items():
            for reason, pattern in rules:
                if any(fnmatch.fnmatchcase(alias, pattern) for alias in (name, stored_tensor.name)):
                    self._skip_tensor(reason, stored_tensor)
                    break
            else:
                self.problems.append(f"unknown tensor {stored_tensor.name} (see --skip-tensor)")

    def _skip_tensor(self, reason: str, stored: "_StoredTensor") -> None:
        self.skipped.setdefault(reason, []).append(stored.name)


class _StoredTensor(NamedTuple):
    name: str  # the stored name, before normalization
    tensor: Tensor


def _is_identical(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype or a.dtype not in FLOAT_DTYPES:
        return False
    return np.array_equal(a.read().ravel().view(np.uint8), b.read().ravel().view(np.uint8))
