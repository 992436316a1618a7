"""The options of `adageo rxr houses`."""

from pydantic import Field

from adageo_jax.sim.houses.config import HouseDatasetConfig


class GraphDatasetConfig(HouseDatasetConfig):
    """The options of a graph dataset. The route sampler's limits bound routes and rooms."""

    routes: int = Field(default=50, ge=1, le=500, description="maximum routes per house")
    instructions: int = Field(
        default=1, ge=1, le=20, description="instructions for each route in each language"
    )
    fewest_rooms: int = Field(default=2, ge=2, le=4, description="minimum rooms per route")
    most_rooms: int = Field(default=5, ge=3, le=5, description="maximum rooms per route")
    shortest: int = Field(default=4, ge=4, le=10, description="minimum metres from start to goal")
    max_expert_steps = 300

    @property
    def episode_count(self) -> int:
        return 3 * super().episode_count  # in English, Hindi and Telugu
