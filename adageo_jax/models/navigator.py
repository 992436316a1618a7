"""The complete model: vision tower, decoder, VGGT and fusion branches."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from adageo_jax.models.config import GeometryConfig, NavigatorConfig
from adageo_jax.models.fusion import FusionBranch
from adageo_jax.models.layers import create_normal_parameter
from adageo_jax.models.qwen.decoder import Decoder
from adageo_jax.models.qwen.vision import VisionTower
from adageo_jax.models.vggt.aggregator import Aggregator
from adageo_jax.models.vggt.camera_head import CameraHead
from adageo_jax.models.vggt.dense_head import DenseHead
from adageo_jax.models.vggt.dino import Dino


class Geometry(nnx.Module):
    """VGGT and the fusion branches that project its features into the decoder."""

    def __init__(self, config: GeometryConfig, decoder_width: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.dino = Dino(config.vggt, rngs)
        self.aggregator = Aggregator(config.vggt, rngs)
        self.depth_head = DenseHead(config.vggt, 1, rngs)
        self.point_head = DenseHead(config.vggt, 3, rngs)
        self.camera_head = CameraHead(config.vggt.camera_head, rngs)
        self.fusion = nnx.List(
            FusionBranch(branch, config.vggt.level_width, decoder_width, rngs)
            for branch in config.fusion
        )


class Navigator(nnx.Module):
    def __init__(self, config: NavigatorConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        width, vocabulary = config.decoder.width, config.decoder.vocabulary
        self.embedding = create_normal_parameter(rngs, (vocabulary, width))
        is_tied = config.decoder.tied_head
        self.head = None if is_tied else create_normal_parameter(rngs, (vocabulary, width))
        self.vision = VisionTower(config.vision, width, rngs)
        self.decoder = Decoder(config.decoder, rngs)
        self.geometry = Geometry(config.geometry, width, rngs) if config.geometry else None


def create_abstract_navigator(config: NavigatorConfig) -> Navigator:
    """Returns a new model whose parameters are `jax.ShapeDtypeStruct`s."""
    return nnx.clone(_trace_navigator(config))


@functools.lru_cache(maxsize=16)  # tracing takes ten times as long as cloning
def _trace_navigator(config: NavigatorConfig) -> Navigator:
    with jax.enable_x64(False):
        return nnx.eval_shape(lambda: Navigator(config, nnx.Rngs(0)))


def get_parameters(module: nnx.Module) -> dict[str, Any]:
    """Parameters by dotted name, such as "decoder.layers.0.up.kernel"."""
    return {name: variable.get_value() for name, variable in _get_variables(module).items()}


def set_parameters(module: nnx.Module, parameters: Mapping[str, Any]) -> None:
    variables = _get_variables(module)
    for name, value in parameters.items():
        variables[name].set_value(value)


def _get_variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    return {".".join(map(str, path)): leaf for path, leaf in nnx.to_flat_state(nnx.state(module))}
