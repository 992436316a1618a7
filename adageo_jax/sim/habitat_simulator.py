from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adageo_jax.core.actions import Action
from adageo_jax.core.errors import WorkerError
from adageo_jax.data.episodes import Episode, Point
from adageo_jax.settings import Camera, Motion
from adageo_jax.sim.habitat_process import HabitatProcess
from adageo_jax.sim.simulator import Body, Frame, Simulator

DEFAULT_TIMEOUT_SECONDS = 300.0


class HabitatSimulator(Simulator):
    """Runs Habitat under the interpreter `python`. `timeout` is in seconds per call."""

    def __init__(
        self,
        scenes: Path,
        camera: Camera,
        motion: Motion,
        body: Body,
        python: str,
        gpu: int = 0,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        super().__init__(scenes, camera, motion, body)
        self._worker = HabitatProcess(python, timeout)
        configs = (config.model_dump() for config in (camera, motion, body))
        self.versions = self._worker.call("configure", *configs, gpu)

    def reset(self, episode: Episode) -> None:
        self._episode, self._scene = episode, str(episode.get_scene_path(self.scenes).absolute())
        pose = episode.start_position, episode.start_rotation
        try:
            self._position = tuple(self._worker.call("reset", self._scene, *pose))
        except WorkerError as error:
            raise WorkerError(f"while opening {self._scene}, {error}") from None

    def step(self, action: Action) -> None:
        if action != Action.STOP:
            self._position = tuple(self._worker.call("step", action))

    @property
    def position(self) -> Point:
        return self._position

    def render(self) -> Frame:
        frame = self._request_frame("render")
        # A single blank frame can be valid: scans have holes, and a wall can fill the frame.
        if _is_blank(frame) and all(map(_is_blank, self._render_start_views())):
            raise WorkerError(
                f"Habitat renders {self._scene} blank in every direction, so its GPU driver or the "
                "scene's file is at fault; see `adageo doctor --habitat-python`"
            )
        return frame

    def geodesic_distance(self, start: Point, end: Point) -> float:
        return self._worker.call("geodesic_distance", start, end)

    def action_towards(self, target: Point, radius: float) -> Action:
        return Action(self._worker.call("action_towards", target, radius))

    def interrupt(self) -> None:
        self._worker.interrupt()

    def close(self) -> None:
        self._worker.close()

    def _request_frame(self, method: str, *arguments: object) -> Frame:
        pixels = np.frombuffer(self._worker.call(method, *arguments), np.uint8)
        return pixels.reshape(self.camera.height, self.camera.width, 3)

    def _render_start_views(self) -> Iterator[Frame]:
        for half_yaw in np.radians([0, 45, 90, 135]):
            rotation = 0, np.sin(half_yaw), 0, np.cos(half_yaw)
            yield self._request_frame("render_at", self._episode.start_position, rotation)


def _is_blank(frame: Frame) -> bool:
    # Checking the middle row first rules out nearly every frame cheaply.
    return all((pixels == frame[0, 0]).all() for pixels in (frame[len(frame) // 2], frame))
