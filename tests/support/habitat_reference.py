"""Scores given actions with habitat-lab's dataset reader, environment and measures.

Run with the Habitat interpreter: `habitat_reference.py DATA SPLIT ACTIONS.json OUTPUT_DIRECTORY`.
It shares no code with adageo_jax. It also saves the navigation mesh of each scene.
"""

import json
import sys
from pathlib import Path

import habitat

data_directory, split, actions_file, output_directory = sys.argv[1:]
actions = json.loads(Path(actions_file).read_text())
config = habitat.get_config("benchmark/nav/vln_r2r.yaml")
with habitat.config.read_write(config):
    config.habitat.dataset.data_path = data_directory + "/{split}/{split}.json.gz"
    config.habitat.dataset.scenes_dir = data_directory + "/scenes"
    config.habitat.dataset.split = split
    config.habitat.task.measurements.success.success_distance = 3.0
    for sensor in config.habitat.simulator.agents.main_agent.sim_sensors.values():
        sensor.width = sensor.height = 16

measures = {}
with habitat.Env(config) as env:
    for _ in env.episodes:
        env.reset()
        episode = env.current_episode
        for action in actions[str(episode.episode_id)]:
            env.step(action)
        measures[episode.episode_id] = {k: float(v) for k, v in env.get_metrics().items()}
        env.sim.pathfinder.save_nav_mesh(
            f"{output_directory}/{Path(episode.scene_id).stem}.navmesh"
        )
Path(output_directory, "measures.json").write_text(json.dumps(measures))
