import ctypes
import logging
import platform
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from adageo_jax.models.navigator import create_abstract_navigator
from adageo_jax.policy import parameters
from adageo_jax.policy.batch import PolicyBatch
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.policy.compilation import enable_compilation_cache
from adageo_jax.policy.engine import PLACEHOLDER_INSTRUCTION, Engine, use_device_context
from adageo_jax.policy.episode import PolicyEpisode
from adageo_jax.policy.kernels import get_kernel_specs
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.settings import Settings

logger = logging.getLogger(__name__)


class Policy:
    """Holds no episode state, so any number of episodes may be active at once."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @property
    def settings(self) -> Settings:
        return self.engine.settings

    @classmethod
    def load(cls, directory: str | PathLike[str], overrides: Mapping[str, Any]) -> "Policy":
        checkpoint = Checkpoint(directory)
        settings = checkpoint.manifest.settings.override(overrides)
        logger.info("settings: %s", settings)
        return cls.from_checkpoint(checkpoint, settings)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, settings: Settings) -> "Policy":
        """Loads the checkpoint's parameters onto JAX's default device."""
        prompt, metadata = PromptTokenizer(checkpoint.read_tokenizer()), checkpoint.manifest
        enable_compilation_cache()
        model = create_abstract_navigator(metadata.model)
        weights = checkpoint.read_weights(parameters.get_required_parameters(model, settings))
        for spec in get_kernel_specs(metadata.model).values():
            spec.start_check(settings.dtype)  # the check overlaps with weight loading
        with use_device_context():
            params = parameters.create_step_params(model, weights, prompt, settings)
        release_freed_memory()
        tables = parameters.get_vocabulary_tables(model)
        return cls(Engine(params, tables, prompt, metadata, settings))

    def start(self, instruction: str, hfov: float | None = None) -> PolicyEpisode:
        """Begins an episode. `hfov` is its frames' horizontal field of view, in degrees."""
        return PolicyEpisode(PolicyBatch(self.engine, [instruction], hfov))

    def start_batch(self, instructions: Sequence[str], hfov: float | None = None) -> PolicyBatch:
        """Starts a batch with one episode for each instruction."""
        return PolicyBatch(self.engine, instructions, hfov)

    def start_sized_batch(self, batch_size: int, max_instruction_length: int | None) -> PolicyBatch:
        """Starts a batch of empty slots, each of which must be reset before its first step."""
        instructions = [PLACEHOLDER_INSTRUCTION] * batch_size
        return PolicyBatch(self.engine, instructions, None, max_instruction_length)

    def update_parameters(self, weights: Mapping[str, Any]) -> None:
        """Copies `weights`, named as in a checkpoint, for later episodes. Nothing recompiles."""
        engine = self.engine
        model = create_abstract_navigator(engine.metadata.model)
        required_specs = parameters.get_required_parameters(model, self.settings)
        copies = parameters.copy_weights(weights, required_specs)
        with use_device_context():
            params = parameters.create_step_params(model, copies, engine.prompt, self.settings)
        engine.replace_parameters(params, parameters.get_vocabulary_tables(model))


def release_freed_memory() -> None:
    """Returns freed heap memory to the OS. glibc would retain gigabytes of Orbax read buffers."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
