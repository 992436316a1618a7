"""Runs Habitat for another process: `python habitat_worker.py SOCKET_DESCRIPTOR`.

The user's Habitat interpreter runs this file, so it must support Python 3.9 and cannot import
adageo_jax. A request is a line of JSON, `[method, arguments]`. A reply is a line of JSON,
`[value, size]`, followed by `size` bytes of pixels. An exception terminates the process, and the
parent reads the cause from the log.
"""

from __future__ import annotations

import faulthandler
import fcntl
import json
import os
import select
import socket
import sys
from pathlib import Path
from typing import Any


class Worker:
    """Wraps the Habitat simulator, using only the API common to habitat-lab 0.2.4 and 0.3."""

    def __init__(self) -> None:
        import habitat
        from omegaconf import OmegaConf

        default_config = habitat.get_config("benchmark/nav/vln_r2r.yaml").habitat.simulator
        # Copy without the schema, which restricts angles to integers.
        self.config: Any = OmegaConf.create(OmegaConf.to_container(default_config, resolve=True))
        self.sim: Any = None
        self.followers: dict[float, Any] = {}

    def configure(
        self, camera: dict[str, float], motion: dict[str, float], body: dict[str, float], gpu: int
    ) -> dict[str, str]:
        """Applies the camera, motion and body settings, and returns Habitat's package versions."""
        import habitat
        import habitat_sim

        # Habitat rebuilds the navigation mesh if the stored one has another height or radius.
        agent = self.config.agents.main_agent
        agent.height, agent.radius = body["height"], body["radius"]
        sensors = agent.sim_sensors
        del sensors["depth_sensor"]
        for name in ("width", "height", "hfov"):
            sensors.rgb_sensor[name] = camera[name]
        sensors.rgb_sensor.position = [0.0, camera["elevation"], 0.0]
        self.config.forward_step_size = motion["forward"]
        self.config.turn_angle = motion["turn"]
        self.config.habitat_sim_v0.allow_sliding = body["slides"]
        self.config.habitat_sim_v0.gpu_device_id = gpu
        return {"habitat-sim": habitat_sim.__version__, "habitat-lab": habitat.__version__}

    def reset(self, scene: str, position: list[float], rotation: list[float]) -> list[float]:
        from habitat.sims import make_sim

        self.followers.clear()
        if scene != self.config.scene:
            # Habitat loads the navigation mesh beside the scene, and builds one if there is none.
            self.config.scene = scene
            if self.sim is None:
                self.sim = make_sim(self.config.type, config=self.config)
            else:
                self.sim.reconfigure(self.config)
        if not self.sim.pathfinder.is_loaded:
            raise RuntimeError(f"Habitat has no navigation mesh for {scene}")
        self.sim.set_agent_state(position, rotation)
        return self.get_position()

    def step(self, action: int) -> list[float]:
        self.sim.get_agent(0).act(action)  # `sim.step` would render too
        return self.get_position()

    def get_position(self) -> list[float]:
        return [float(value) for value in self.sim.get_agent_state().position]

    def render(self) -> bytes:
        return self.sim.render("rgb").tobytes()

    def render_at(self, position: list[float], rotation: list[float]) -> bytes:
        """Renders from the given pose without moving the agent."""
        return self.sim.get_observations_at(position, rotation)["rgb"].tobytes()

    def geodesic_distance(self, start: list[float], end: list[float]) -> float:
        return float(self.sim.geodesic_distance(start, end))

    def action_towards(self, target: list[float], radius: float) -> int:
        import numpy as np
        from habitat.tasks.nav.shortest_path_follower import ShortestPathFollower

        if radius not in self.followers:
            self.followers[radius] = ShortestPathFollower(self.sim, radius, return_one_hot=False)
        return int(self.followers[radius].get_next_action(np.array(target, np.float32)))


def exit_with_parent() -> None:
    """Makes the kernel send a fatal SIGIO when the parent closes this process's standard input.

    A watchdog thread cannot run while Habitat holds the GIL in native code.
    """
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([sys.stdin], [], [], 0)[0]:  # end of file: the parent has already exited
        sys.exit(1)


def serve(connection: socket.socket) -> None:
    worker = Worker()
    for line in connection.makefile("rb"):
        method, arguments = json.loads(line)
        result = getattr(worker, method)(*arguments)
        value, pixels = (None, result) if isinstance(result, bytes) else (result, b"")
        connection.sendall(json.dumps([value, len(pixels)]).encode() + b"\n" + pixels)


if __name__ == "__main__":
    # Remove this script's directory, whose modules could shadow Habitat's.
    sys.path = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    faulthandler.enable()
    exit_with_parent()
    serve(socket.socket(fileno=int(sys.argv[1])))
