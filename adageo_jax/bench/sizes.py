"""The model sizes of the benchmark, scaled down from the paper's."""

from collections.abc import Callable, Mapping
from typing import Any

from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.train.config import Experiment

# With one repeat of the decoder's pattern, training would skip most of its last layer.
MIN_LAYERS, LAYER_PERIOD = 8, 4
TOWERS = ("vision", "vggt.dino", "vggt.aggregator")


def create_benchmark_experiment(
    size: str, layer_count: int | None, overrides: Mapping[str, Any]
) -> Experiment:
    """Overrides equal to the defaults are ignored, so that `--config paper` keeps `size`."""
    paper = Experiment()
    defaults = dict(flatten_mapping(paper.model_dump()))
    max_layers = len(paper.train.sizes.decoder.layers)
    if layer_count is None:
        layer_count = max_layers if size == "paper" else MIN_LAYERS
    if layer_count not in range(MIN_LAYERS, max_layers + 1, LAYER_PERIOD):
        raise InputError(
            f"--layers must be a multiple of {LAYER_PERIOD} from {MIN_LAYERS} to {max_layers}, "
            f"not {layer_count}"
        )
    changes = {key: x for key, x in overrides.items() if (key, x) not in defaults.items()}
    if (fusion := changes.pop("train.fusion", None)) is None:  # fusion levels are scaled below
        fusion = paper.train.fusion
    experiment = _scale_depth(paper.override({"train.fusion": fusion}), layer_count / max_layers)
    if size == "medium":
        experiment = _reduce_width(experiment, 2).override({"train.micro_batch": 1})
    if size == "small":
        camera = {"camera.width": 320, "camera.height": 224}
        budget = experiment.memory.budget // 8
        experiment = _reduce_width(experiment, 8).override(camera | {"memory.budget": budget})
    return experiment.override(changes)


def _scale_depth(experiment: Experiment, fraction: float) -> Experiment:
    """Scales the layer counts, the cache budget and the vocabulary size by `fraction`."""
    pairs, sizes = experiment.train.fusion, experiment.train.sizes

    def scale_count(count: int) -> int:
        return max(1, round(count * fraction))

    def scale_level(index: int) -> int:
        return scale_count(index + 1) - 1

    changes = {
        "decoder.layers": sizes.decoder.layers[: scale_count(len(sizes.decoder.layers))],
        "decoder.vocabulary": scale_count(sizes.decoder.vocabulary),
        "vggt.dense_heads.levels": tuple(map(scale_level, sizes.vggt.dense_heads.levels)),
    } | _scale_sizes(experiment, [f"{tower}.depth" for tower in TOWERS], scale_count)
    fusion = pairs and tuple((scale_level(level), layer) for level, layer in pairs)
    other_changes = {"train.fusion": fusion, "memory.budget": scale_count(experiment.memory.budget)}
    return experiment.override({"train.sizes": changes} | other_changes)


def _reduce_width(experiment: Experiment, factor: int) -> Experiment:
    """Divides widths and head counts by `factor`, which keeps the head widths."""
    encoders = (*TOWERS, "vggt.camera_head")
    keys = [f"{tower}.{key}" for tower in encoders for key in ("width", "heads", "mlp_width")]
    keys += ["decoder.width", "decoder.mlp_width", "decoder.vocabulary", "vggt.dense_heads.width"]
    keys += [f"decoder.attention.{key}" for key in ("heads", "key_heads")]
    keys += [f"decoder.delta_net.{key}" for key in ("key_heads", "value_heads")]
    changes = _scale_sizes(experiment, keys, lambda count: max(1, count // factor))
    widths = experiment.train.sizes.vggt.dense_heads.level_widths
    changes["vggt.dense_heads.level_widths"] = tuple(width // factor for width in widths)
    return experiment.override({"train.sizes": changes})


def _scale_sizes(
    experiment: Experiment, keys: list[str], scale: Callable[[int], int]
) -> dict[str, Any]:
    sizes = dict(flatten_mapping(experiment.train.sizes.model_dump()))
    return {key: scale(sizes[key]) for key in keys}
