"""An in-memory replacement for `Checkpoint`, with random weights."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from adageo_jax.bench.workload import WEIGHT_STD, fill_from_pool
from adageo_jax.core.actions import Action
from adageo_jax.policy.checkpoint import CheckpointMetadata
from adageo_jax.sequence import prompt
from adageo_jax.settings import Settings
from adageo_jax.train.config import Experiment
from adageo_jax.train.sizes import with_fusion
from adageo_jax.train.vocabulary import CONTROL_TOKENS

_POOL_SIZE = 1_000_003  # a prime, so that no two rows of a matrix are the same
# Splits the prompt's fixed parts exactly where Qwen3.5's tokenizer does.
_TOKEN_PATTERN = r"</?think>|_[A-Z]+| ?\p{L}+| ?\n+| ?\S|\s"
_INSTRUCTION = "walk past the sofa and turn left then stop next to the plant then"


class RandomCheckpoint:
    def __init__(self, experiment: Experiment) -> None:
        sizes = experiment.train.sizes
        model = sizes.create_navigator_config(sizes.decoder.vocabulary)
        self.manifest = CheckpointMetadata(
            model=with_fusion(model, experiment.train.fusion),
            settings=Settings(camera=experiment.camera),
            min_pixels=1,
            stream_frames=experiment.train.stream_frames,
        )

    def read_tokenizer(self) -> str:
        """Returns a word-level tokenizer for the prompt and for `create_instruction`."""
        splitter = pre_tokenizers.Split(Regex(_TOKEN_PATTERN), "isolated")
        texts = [prompt.PROMPT_PREFIX, prompt.PROMPT_SUFFIX, prompt.GENERATION_PROMPT]
        texts += [f"{_INSTRUCTION} {_INSTRUCTION}", *(action.name for action in Action)]
        words = (word for text in texts for word, _ in splitter.pre_tokenize_str(text))
        ids = {token: index for index, token in enumerate(dict.fromkeys(["[unknown]", *words]))}
        tokenizer = Tokenizer(models.WordLevel(ids, "[unknown]"))
        tokenizer.pre_tokenizer = splitter
        tokenizer.add_special_tokens(CONTROL_TOKENS)
        return tokenizer.to_str()

    def read_weights(self, abstract_weights: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields random weights lazily. Matrices are bfloat16, as in the published checkpoint."""
        for index, (name, weight) in enumerate(abstract_weights.items()):
            dtype = jnp.bfloat16 if len(weight.shape) > 1 else np.float32
            values = create_random_array(weight.shape, dtype, WEIGHT_STD, seed=index)
            if name.endswith("norm.scale") and not name.startswith("decoder."):
                values += 1  # the decoder stores its scales as offsets from 1
            yield name, values


def create_instruction(token_count: int) -> str:
    return " ".join(itertools.islice(itertools.cycle(_INSTRUCTION.split()), token_count))


def create_random_array(
    shape: tuple[int, ...], dtype: DTypeLike, std: float, seed: int = 0
) -> np.ndarray:
    values, start = np.empty(math.prod(shape), dtype), seed * 7919 % _POOL_SIZE
    fill_from_pool(values, _get_random_pool(values.dtype, std)[start : start + _POOL_SIZE])
    return values.reshape(shape)


@functools.cache
def _get_random_pool(dtype: np.dtype, std: float) -> np.ndarray:
    return np.random.default_rng(0).normal(0, std, 2 * _POOL_SIZE).astype(dtype)
