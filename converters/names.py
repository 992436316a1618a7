"""The name and the axis order of each parameter in the PyTorch checkpoints.

VGGT's parameters map to the names in VGGT's checkpoint, and the others to those in the policy's.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from einops import rearrange

from adageo_jax.models.config import NavigatorConfig
from adageo_jax.models.navigator import Navigator, get_parameters

# Maps a JAX module or parameter name to its PyTorch name, with its axis layout if not the default.
NameTable = Mapping[str, str | tuple[str, str]]

FUSION = "model.language_feature_fusion.fusion_layers"
EMBEDDING, HEAD = "model.language_model.embed_tokens.weight", "lm_head.weight"
EMBEDDED_VGGT = "model.geometry_encoder.vggt."
MASK_TOKEN = "aggregator.patch_embed.mask_token"  # a DINOv2 tensor that is unused in inference
# The authors' training saves these modules both with and without `model.`.
ALIASED_PREFIXES = ("language_feature_fusion.", "geometry_encoder.")

_KERNEL_LAYOUTS = {2: "o i -> i o", 4: "o i y x -> y x i o", 5: "o i t y x -> t y x i o"}
_POINTWISE = "o i 1 1 -> i o"
_TOKENS = "1 n d -> n d"
_TOKEN_SETS = "1 s n d -> s n d"

_ENCODER_BLOCK: NameTable = {
    "attention_norm": "norm1",
    "qkv": "attn.qkv",
    "query_norm": "attn.q_norm",
    "key_norm": "attn.k_norm",
    "output": "attn.proj",
    "attention_scale": "ls1.gamma",
    "mlp_norm": "norm2",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
    "mlp_scale": "ls2.gamma",
}
_VISION_BLOCK = {**_ENCODER_BLOCK, "mlp.up": "mlp.linear_fc1", "mlp.down": "mlp.linear_fc2"}
_DECODER_LAYER: NameTable = {
    "mixer_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_MIXERS: Mapping[str, NameTable] = {
    "linear_attention": {
        "mixer.qkv": "linear_attn.in_proj_qkv",
        "mixer.conv": ("linear_attn.conv1d.weight", "c 1 t -> t c"),
        "mixer.strength": "linear_attn.in_proj_b",
        "mixer.interval": "linear_attn.in_proj_a",
        "mixer.interval_bias": "linear_attn.dt_bias",
        "mixer.log_decay_rate": "linear_attn.A_log",
        "mixer.gate": "linear_attn.in_proj_z",
        "mixer.output_scale": "linear_attn.norm.weight",
        "mixer.output": "linear_attn.out_proj",
    },
    "full_attention": {
        "mixer.query_and_gate": "self_attn.q_proj",
        "mixer.key": "self_attn.k_proj",
        "mixer.value": "self_attn.v_proj",
        "mixer.query_norm": "self_attn.q_norm",
        "mixer.key_norm": "self_attn.k_norm",
        "mixer.output": "self_attn.o_proj",
    },
}
_QWEN: NameTable = {
    "embedding": EMBEDDING,
    "head": HEAD,
    "decoder.final_norm": "model.language_model.norm",
    "vision.patch_embedding": "model.visual.patch_embed.proj",
    "vision.positions": "model.visual.pos_embed.weight",
    "vision.merger_norm": "model.visual.merger.norm",
    "vision.merger.up": "model.visual.merger.linear_fc1",
    "vision.merger.down": "model.visual.merger.linear_fc2",
}
_BRANCH: NameTable = {
    "norm": "geo_ln",
    "mlp.up": "geo_mlp.0",
    "mlp.down": "geo_mlp.2",
    "gate_hidden": "geo_gate.0",
    "gate": "geo_gate.2",
    "scale": "geo_scale.scale",
}
_VGGT: NameTable = {
    "dino.patch_embedding": "aggregator.patch_embed.patch_embed.proj",
    "dino.class_token": ("aggregator.patch_embed.cls_token", _TOKENS),
    "dino.registers": ("aggregator.patch_embed.register_tokens", _TOKENS),
    "dino.positions": ("aggregator.patch_embed.pos_embed", _TOKENS),
    "dino.final_norm": "aggregator.patch_embed.norm",
    "aggregator.camera_tokens": ("aggregator.camera_token", _TOKEN_SETS),
    "aggregator.registers": ("aggregator.register_token", _TOKEN_SETS),
    "camera_head.token_norm": "camera_head.token_norm",
    "camera_head.empty_pose": ("camera_head.empty_pose_tokens", "1 1 d -> d"),
    "camera_head.pose_embedding": "camera_head.embed_pose",
    "camera_head.modulation": "camera_head.poseLN_modulation.1",
    "camera_head.final_norm": "camera_head.trunk_norm",
    "camera_head.output.up": "camera_head.pose_branch.fc1",
    "camera_head.output.down": "camera_head.pose_branch.fc2",
}
_DENSE_HEAD: NameTable = {
    "norm": "norm",
    "halve": "scratch.output_conv1",
    "at_full_size": "scratch.output_conv2.0",
    "output": ("scratch.output_conv2.2", _POINTWISE),
}


def _create_dense_stage_table(index: int) -> NameTable:
    rescale, refiner = f"resize_layers.{index}", f"scratch.refinenet{index + 1}"
    return {
        "project": (f"projects.{index}", _POINTWISE),
        "rescale": (rescale, "i o y x -> i y x o") if index < 2 else rescale,
        "narrow": f"scratch.layer{index + 1}_rn",
        "lateral.first": f"{refiner}.resConfUnit1.conv1",
        "lateral.second": f"{refiner}.resConfUnit1.conv2",
        "refine.first": f"{refiner}.resConfUnit2.conv1",
        "refine.second": f"{refiner}.resConfUnit2.conv2",
        "output": (f"{refiner}.out_conv", _POINTWISE),
    }


class TensorMapping(NamedTuple):
    name: str
    shape: tuple[int, ...]
    layout: str | None  # an einops pattern from the PyTorch axes to the JAX axes

    def to_jax(self, tensor: np.ndarray) -> np.ndarray:
        return np.asarray(rearrange(tensor, self.layout) if self.layout else tensor, order="C")

    def to_torch(self, weight: np.ndarray) -> np.ndarray:
        inverse = self.layout and " -> ".join(reversed(self.layout.split(" -> ")))
        return np.asarray(rearrange(weight, inverse) if inverse else weight, order="C")


def map_tensor_names(model: Navigator) -> dict[str, TensorMapping]:
    table: dict[str, tuple[str, str | None]] = {}
    for jax_prefix, torch_prefix, part in _list_tables(model.config):
        for key, entry in part.items():
            name, layout = (entry, None) if isinstance(entry, str) else entry
            table[jax_prefix + key] = torch_prefix + name, layout

    def map_name(weight: str, shape: tuple[int, ...]) -> TensorMapping:
        module, _, leaf = weight.rpartition(".")
        if weight in table:
            name, layout = table[weight]
        else:
            name, layout = table[module]
            name += ".bias" if leaf == "bias" else ".weight"
            layout = (layout or _KERNEL_LAYOUTS[len(shape)]) if leaf == "kernel" else None
        if layout:
            torch_axes, jax_axes = (side.split() for side in layout.split("->"))
            sizes = {"1": 1, **dict(zip(jax_axes, shape, strict=True))}
            shape = tuple(sizes[axis] for axis in torch_axes)
        return TensorMapping(name, shape, layout)

    return {name: map_name(name, weight.shape) for name, weight in get_parameters(model).items()}


def normalize_tensor_name(name: str) -> str:
    """Removes the extra `language_model.` components that transformers 5.4 to 5.5.3 insert."""
    if name.startswith(ALIASED_PREFIXES):
        return f"model.{name}"
    module_name = re.sub(r"^model\.(language_model\.)+", "", name)
    if module_name == name:
        return name
    is_outside_decoder = module_name.startswith(("visual.", *ALIASED_PREFIXES))
    return f"model.{module_name}" if is_outside_decoder else f"model.language_model.{module_name}"


def list_branch_names(layers: Sequence[int]) -> Iterator[str]:
    """Yields each fusion branch's PyTorch name prefix: its decoder layer and its index there."""
    branch_counts = Counter[int]()
    for layer in layers:
        yield f"{FUSION}.{layer}.{branch_counts[layer]}."
        branch_counts[layer] += 1


def _list_tables(config: NavigatorConfig) -> Iterator[tuple[str, str, NameTable]]:
    """Yields a JAX name prefix, a PyTorch name prefix and the table of the names under them."""
    yield "", "", _QWEN
    for index in range(config.vision.depth):
        yield f"vision.blocks.{index}.", f"model.visual.blocks.{index}.", _VISION_BLOCK
    for index, kind in enumerate(config.decoder.layers):
        layer = {**_DECODER_LAYER, **_MIXERS[kind]}
        yield f"decoder.layers.{index}.", f"model.language_model.layers.{index}.", layer
    if config.geometry is None:
        return
    vggt, fusion = config.geometry.vggt, config.geometry.fusion
    for index, name in enumerate(list_branch_names([branch.layer for branch in fusion])):
        yield f"geometry.fusion.{index}.", name, _BRANCH
    yield "geometry.", "", _VGGT
    for jax_name, torch_name, size in [
        ("dino.blocks", "aggregator.patch_embed.blocks", vggt.dino),
        ("aggregator.frame_blocks", "aggregator.frame_blocks", vggt.aggregator),
        ("aggregator.global_blocks", "aggregator.global_blocks", vggt.aggregator),
        ("camera_head.blocks", "camera_head.trunk", vggt.camera_head),
    ]:
        for index in range(size.depth):
            yield f"geometry.{jax_name}.{index}.", f"{torch_name}.{index}.", _ENCODER_BLOCK
    for head in ("depth_head", "point_head"):
        yield f"geometry.{head}.", f"{head}.", _DENSE_HEAD
        for index in range(4):
            yield f"geometry.{head}.stages.{index}.", f"{head}.", _create_dense_stage_table(index)
