"""The model, prompt and patch grid of a cost estimate."""

from typing import NamedTuple

from adageo_jax.models.config import NavigatorConfig
from adageo_jax.models.patches import PatchGrid
from adageo_jax.policy import images
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.train.config import Experiment
from adageo_jax.train.sizes import with_fusion
from adageo_jax.train.vocabulary import build_word_tokenizer

# Prompt lengths under Qwen3.5's tokenizer, for estimates that have no checkpoint to read it from.
QWEN_PREFIX_LENGTH, QWEN_SUFFIX_LENGTH = 60, 48


class CostModelSpec(NamedTuple):
    model: NavigatorConfig
    prompt: PromptTokenizer
    grid: PatchGrid
    suffix_length: int  # the suffix length in tokens, including the instruction

    @classmethod
    def from_experiment(
        cls, experiment: Experiment, checkpoint: Checkpoint | None, instruction_tokens: int
    ) -> "CostModelSpec":
        sizes = experiment.train.sizes
        tokenizer = checkpoint.read_tokenizer() if checkpoint else build_word_tokenizer([])
        prompt = PromptTokenizer(tokenizer)
        suffix_length = len(prompt.tokenize_instruction(".").suffix_ids) - 1
        if checkpoint:
            model, min_pixels = checkpoint.manifest.model, checkpoint.manifest.min_pixels
        else:
            model, min_pixels = sizes.create_navigator_config(sizes.decoder.vocabulary), 1
            if not experiment.train.supports_random_initialization:
                prompt.prefix_ids, suffix_length = (0,) * QWEN_PREFIX_LENGTH, QWEN_SUFFIX_LENGTH
        model, camera = with_fusion(model, experiment.train.fusion), experiment.camera
        patch_size, min_pixels = model.vision.patch_size, experiment.min_pixels or min_pixels
        grid = images.compute_patch_grid(camera.height, camera.width, patch_size, min_pixels)
        return cls(model, prompt, grid, suffix_length + instruction_tokens)
