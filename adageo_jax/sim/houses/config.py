"""The options of `adageo houses`."""

from typing import ClassVar, Self

import pydantic
from pydantic import Field

from adageo_jax.core.schema import FrozenSchema

SCENES_DIRECTORY = "scenes"  # a sibling of the split directories
MAX_EPISODES = 1_000_000


class HouseDatasetConfig(FrozenSchema):
    seed: int = Field(default=0, ge=0, lt=2**64, description="the same seed gives the same files")
    train_houses: int = Field(default=12, ge=1, le=10_000, description="houses in train")
    val_houses: int = Field(default=4, ge=1, le=10_000, description="houses in val_unseen")
    routes: int = Field(default=10, ge=1, le=1000, description="routes in each house")
    instructions: int = Field(default=3, ge=1, le=20, description="instructions for each route")
    fewest_rooms: int = Field(default=3, ge=2, le=4, description="minimum rooms per route")
    most_rooms: int = Field(default=5, ge=3, le=12, description="maximum rooms per route")
    shortest: int = Field(default=7, ge=4, le=10, description="minimum metres from start to goal")
    max_expert_steps: ClassVar[int] = 100  # longer routes are discarded

    @property
    def house_counts(self) -> dict[str, int]:
        return {"train": self.train_houses, "val_unseen": self.val_houses}

    @property
    def episode_count(self) -> int:
        return sum(self.house_counts.values()) * self.routes * self.instructions

    @pydantic.model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if self.fewest_rooms > self.most_rooms:
            raise ValueError(f"fewest_rooms={self.fewest_rooms} > most_rooms={self.most_rooms}")
        if (count := self.episode_count) > MAX_EPISODES:
            raise ValueError(f"the options give {count:,} episodes; the limit is {MAX_EPISODES:,}")
        return self
