"""The built-in simulator, for generated houses."""

import functools
import math
from pathlib import Path

import numpy as np

from adageo_jax.core.actions import Action
from adageo_jax.core.errors import InvalidStartError
from adageo_jax.core.fingerprint import hash_files
from adageo_jax.data.episodes import Episode, Point
from adageo_jax.settings import Camera
from adageo_jax.sim.houses.floor import Floor
from adageo_jax.sim.houses.geometry import compute_bearing, compute_heading_vector
from adageo_jax.sim.houses.house import House, get_house_path
from adageo_jax.sim.houses.renderer import Renderer
from adageo_jax.sim.simulator import Frame, Simulator

# A fraction of the turn angle. At 0.5, the follower would zigzag between two adjacent headings.
HEADING_TOLERANCE = 0.7


class HouseSimulator(Simulator):
    def reset(self, episode: Episode) -> None:
        path = get_house_path(episode.get_scene_path(self.scenes))
        fingerprint = hash_files([path])
        self._floor, self._renderer = _load_house(path, fingerprint, self.camera, self.body.radius)
        self._plan_position, self._yaw = episode.start_position[::2], episode.start_yaw
        if not self._floor.is_free(np.array(self._plan_position)):
            raise InvalidStartError(
                f"the start {episode.start_position} is inside a wall or furniture"
            )

    def step(self, action: Action) -> None:
        if action == Action.MOVE_FORWARD:
            move = self.motion.forward * compute_heading_vector(self._yaw)
            self._plan_position = self._floor.apply_movement(
                self._plan_position, move, self.body.slides
            )
        elif action != Action.STOP:
            self._yaw += math.radians(self.motion.turn) * (1 if action == Action.TURN_LEFT else -1)

    @property
    def position(self) -> Point:
        return self._plan_position[0], 0.0, self._plan_position[1]

    def render(self) -> Frame:
        return self._renderer.render(self._plan_position, self._yaw)

    def geodesic_distance(self, start: Point, end: Point) -> float:
        return self._floor.find_shortest_path(start[::2], end[::2])[0]

    def action_towards(self, target: Point, radius: float) -> Action:
        length, waypoints = self._floor.find_shortest_path(self._plan_position, target[::2])
        if length < radius or not waypoints:
            return Action.STOP
        turn = compute_bearing(self._plan_position, self._yaw, waypoints[0])
        if abs(turn) <= HEADING_TOLERANCE * self.motion.turn:
            return Action.MOVE_FORWARD
        return Action.TURN_LEFT if turn > 0 else Action.TURN_RIGHT

    def close(self) -> None:
        pass


@functools.lru_cache(maxsize=64)
def _load_house(
    path: Path, fingerprint: str, camera: Camera, body_radius: float
) -> tuple[Floor, Renderer]:
    """Loads a house once per process. `fingerprint` invalidates the cache if the file changes."""
    house = House.read(path)
    return Floor(house.obstacles, body_radius), Renderer(house, camera)
