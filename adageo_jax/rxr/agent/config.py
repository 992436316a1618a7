"""The agent's config. The paper specifies only the batch size, step count and learning rate."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import FrozenSchema, flatten_mapping
from adageo_jax.data.languages import parse_list
from adageo_jax.settings import assign_key, describe_unknown_key
from adageo_jax.train.config import OptimizerConfig


class AgentConfig(FrozenSchema):
    # Precomputed features, learned word embeddings, or no text input.
    text: Literal["features", "words", "none"] = "features"
    vision: bool = True  # if false, the agent observes only the angles of its moves
    width: int = Field(default=512, ge=2, le=8192, multiple_of=2)
    convolutions: int = Field(default=4, ge=1, le=64)
    kernel: int = Field(default=5, ge=1, le=63)
    max_tokens: int = Field(default=512, ge=1, le=4096)  # BERT's limit; longer text is truncated
    max_steps: int = Field(default=40, ge=2, le=1000)  # including the final stop


class RuntimeConfig(FrozenSchema):
    """Settings that do not affect the result, so they may change when a run resumes."""

    log_every: PositiveInt = 100
    save_every: PositiveInt = 1000
    validate_every: PositiveInt = 5000


class TrainingConfig(RuntimeConfig):
    languages: str = "all"  # or a list, such as "hi,te" or "en-US"
    paths: Literal["both", "guide", "follower"] = "both"
    r2r_share: float | None = Field(default=None, gt=0, lt=1)  # R2R's batch fraction, if fixed
    steps: int = Field(default=100_000, gt=0, le=10**9)
    batch_size: int = Field(default=32, ge=2, le=2**16, multiple_of=2)  # half is behaviour cloning
    optimizer: OptimizerConfig = OptimizerConfig(learning_rate=1e-4, weight_decay=0, warm_up=0)
    dropout: float = Field(default=0.2, ge=0, lt=1)
    view_dropout: float = Field(default=0.0, ge=0, lt=1)  # one mask per episode
    policy_gradient: NonNegativeFloat = 1.0  # loss weight, as are the next three fields
    value: NonNegativeFloat = 0.5
    view_attention: NonNegativeFloat = 0.0
    text_attention: NonNegativeFloat = 0.0
    discount: float = Field(default=0.95, ge=0, le=1)
    error_scale: PositiveFloat = 10.0  # final error in metres at which the stop reward is 0
    seed: int = Field(default=0, ge=0, lt=2**31)

    @property
    def language_list(self) -> tuple[str, ...]:
        return parse_list(self.languages)


class Experiment(FrozenSchema):
    agent: AgentConfig = AgentConfig()
    train: TrainingConfig = TrainingConfig()

    @model_validator(mode="after")
    def _validate_text_attention(self) -> Self:
        if self.train.text_attention and (text := self.agent.text) != "features":
            raise ValueError(f"train.text_attention needs agent.text=features, got {text}")
        return self

    def override(self, overrides: Mapping[str, Any]) -> Self:
        """Returns a copy with `overrides` applied, given as dotted keys or nested mappings."""
        values = self.model_dump()
        current_values = dict(flatten_mapping(values))
        for key, value in flatten_mapping(overrides):
            if key not in current_values:
                raise InputError(describe_unknown_key(key, current_values))
            assign_key(values, key, value, current_values[key])
        return self.parse(values, "bad setting")
