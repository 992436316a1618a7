"""A run's initial model: a checkpoint or random weights, adapted to the config and the data."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np
from flax import nnx

from adageo_jax.core.errors import InputError
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.models.fusion import FusionBranch
from adageo_jax.models.navigator import create_abstract_navigator, get_parameters
from adageo_jax.models.patches import MERGE, PatchGrid
from adageo_jax.policy import images
from adageo_jax.policy.checkpoint import Checkpoint, CheckpointMetadata
from adageo_jax.policy.frame_grid import compute_frame_grid
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.settings import Camera, Settings
from adageo_jax.train.config import Experiment
from adageo_jax.train.random_weights import create_random_weights
from adageo_jax.train.sizes import with_fusion
from adageo_jax.train.vocabulary import build_word_tokenizer

logger = logging.getLogger(__name__)


class ModelInitializer:
    """Builds a run's tokenizer, initial weights and checkpoint metadata."""

    def __init__(
        self, experiment: Experiment, datasets: Sequence[Trajectories], init: Checkpoint | None
    ) -> None:
        experiment.validate_storable()
        self.init, self._seed = init, experiment.train.seed
        if init:
            self.tokenizer = init.read_tokenizer()
            model, min_pixels = init.manifest.model, init.manifest.min_pixels
        else:
            experiment.train.validate_random_initialization()
            routes = (route for dataset in datasets for route in dataset.routes)
            texts = (text for route in routes for text in route.instructions)
            self.tokenizer = build_word_tokenizer(texts, experiment.train.phrases)
            vocabulary_size = PromptTokenizer(self.tokenizer).vocabulary_size
            model = experiment.train.sizes.create_navigator_config(vocabulary_size)
            min_pixels = (MERGE * model.vision.patch_size) ** 2
        self.prompt = PromptTokenizer(self.tokenizer)
        camera = select_camera(experiment.camera, datasets)
        self.metadata = CheckpointMetadata(
            model=with_fusion(model, experiment.train.fusion),
            settings=_with_trained_camera(experiment.settings, camera),
            min_pixels=min_pixels,
            stream_frames=experiment.train.stream_frames,
        )

    def validate_datasets(self, datasets: Sequence[Trajectories]) -> None:
        """Rejects `datasets` whose patch grids differ."""
        first = datasets[0]
        for other in datasets:
            if self._compute_grid(other.camera) != self._compute_grid(first.camera):
                raise InputError(
                    f"cannot mix frames of {first.camera.width}x{first.camera.height} and "
                    f"{other.camera.width}x{other.camera.height}: collect {other.directory} with "
                    f"the frame size of {first.directory}"
                )

    def load_weights(self) -> dict[str, np.ndarray]:
        model = self.metadata.model
        if self.init is None:
            return create_random_weights(model, self._seed)
        stored_model = self.init.manifest.model
        shapes = get_parameters(create_abstract_navigator(stored_model))
        if model.geometry is None:
            shapes = {name: shapes[name] for name in shapes if not name.startswith("geometry.")}
        stored = dict(self.init.read_weights(shapes))
        if model.geometry is None or stored_model.geometry is None or model == stored_model:
            return stored

        weights = {name: stored[name] for name in stored if not name.startswith("geometry.fusion.")}
        rngs = nnx.Rngs(self._seed)
        widths = model.geometry.vggt.level_width, model.decoder.width
        for index, branch in enumerate(model.geometry.fusion):
            parameters = get_parameters(FusionBranch(branch, *widths, rngs))
            if branch in stored_model.geometry.fusion:
                prefix = f"geometry.fusion.{stored_model.geometry.fusion.index(branch)}."
                parameters = {name: stored[prefix + name] for name in parameters}
            else:
                logger.info("new fusion branch: level %d, layer %d", branch.level, branch.layer)
            for name, weight in parameters.items():
                weights[f"geometry.fusion.{index}.{name}"] = np.asarray(weight)
        return weights

    def _compute_grid(self, camera: Camera) -> PatchGrid:
        scaled_camera = _with_trained_camera(self.metadata.settings, camera).camera
        return compute_frame_grid(scaled_camera.height, scaled_camera.width, self.metadata)


def select_camera(configured: Camera, datasets: Sequence[Trajectories]) -> Camera:
    """Selects the camera that checkpoints store, independently of the order of `datasets`.

    It is the one with the `configured` field of view and elevation, or else with the most samples.
    """
    sample_counts = Counter[Camera]()
    for dataset in datasets:
        sample_counts[dataset.camera] += dataset.manifest.samples

    def rank_camera(camera: Camera) -> tuple[bool, bool, int, str]:
        same_hfov = camera.hfov == configured.hfov
        same_elevation = camera.elevation == configured.elevation
        return same_hfov, same_elevation, sample_counts[camera], str(camera)

    return max(sample_counts, key=rank_camera)


def _with_trained_camera(settings: Settings, dataset_camera: Camera) -> Settings:
    """Uses `dataset_camera`, downscaled like its frames if `settings.camera` is smaller."""
    frame = np.zeros((dataset_camera.height, dataset_camera.width, 3), np.uint8)
    height, width, _ = images.clamp_image_size(frame, settings.camera).shape
    camera = dataset_camera.model_copy(update={"width": width, "height": height})
    return settings.model_copy(update={"camera": camera})
