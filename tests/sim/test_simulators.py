"""The built-in simulator."""

import math

import numpy as np
import pytest
import shapely

from adageo_jax import Action
from adageo_jax.settings import Camera, Motion
from adageo_jax.sim.houses.floor import Floor
from adageo_jax.sim.houses.geometry import compute_heading_vector
from adageo_jax.sim.houses.renderer import Renderer
from adageo_jax.sim.houses.textures import TEXTURE_AXES, TEXTURE_SIZE, create_texture
from adageo_jax.sim.scenes import open_simulator
from adageo_jax.sim.simulator import expert, run_episode
from tests.support.generated import create_replay_agent, get_house_dataset, iterate_episode_cases

CORNER = Floor([(-5, -1, 5, 0), (2, -1, 3, 5)], radius=0.1)


def open_builtin_simulator(motion=None):
    return open_simulator(get_house_dataset() / "scenes", Camera(), motion or Motion())


@pytest.mark.parametrize(
    ("start", "move", "end"),
    [
        ((0, 1), (0.3, -0.4), (0.3, 0.6)),
        ((0, 0.2), (0.3, -0.4), (0.3, 0.1)),
        ((0, 0.1), (0.3, -0.4), (0.3, 0.1)),
        ((0, 0.1), (0, 0.4), (0, 0.5)),
        ((1.8, 0.2), (0.3, -0.4), (1.9, 0.1)),
        ((0, 1), (0, -50), (0, 0.1)),
    ],
)
def test_move_slides_along_walls(start, move, end):
    assert CORNER.apply_movement(start, np.array(move, float)) == pytest.approx(end, abs=1e-5)


def test_shortest_path_avoids_obstacles():
    length, waypoints = CORNER.find_shortest_path((1, 1), (4, 1))
    assert np.allclose(waypoints, [(1.9, 5.1), (3.1, 5.1), (4, 1)])
    assert length == pytest.approx(2 * math.hypot(0.9, 4.1) + 1.2)
    assert CORNER.find_shortest_path((1, 1), (2.5, 1)) == (math.inf, [])


@pytest.mark.parametrize("motion", [Motion(), Motion(forward=0.5, turn=30)])
def test_random_agent_never_penetrates_obstacles_and_path_follower_recovers(motion):
    rng, simulator, collision_count = np.random.default_rng(0), open_builtin_simulator(motion), 0
    for house, episode, _ in iterate_episode_cases():
        actions = [Action(value) for value in rng.choice([1, 2, 3], 150, p=[0.7, 0.2, 0.1])]
        rollout = run_episode(simulator, episode, create_replay_agent(actions), 400)
        path = np.array(rollout.path)[:, ::2]
        obstacles = shapely.box(*np.transpose(house.obstacles))
        assert shapely.distance(obstacles[:, None], shapely.points(path)).min() > 0.0999
        assert not shapely.intersects(obstacles, shapely.LineString(path)).any()
        collision_count += (
            np.linalg.norm(np.diff(path, axis=0), axis=1) < 0.9 * motion.forward
        ).sum()
        goal = episode.goals[0].position
        for _ in range(250):
            simulator.step(simulator.action_towards(goal, motion.forward))
        assert math.dist(simulator.position, goal) < motion.forward
    assert collision_count > 100


def test_expert_reproduces_ground_truth():
    for _, episode, truth in iterate_episode_cases():
        rollout = run_episode(open_builtin_simulator(), episode, expert, 400)
        assert tuple(rollout.actions) == truth.actions
        assert np.allclose(rollout.path, truth.locations, atol=1e-6)


def test_expert_follows_detour_in_reference_path():
    (_, episode, _), _, (_, other_episode, _), *_ = iterate_episode_cases()
    detour = other_episode.goals[0].position
    rollout = run_episode(
        open_builtin_simulator(),
        episode.model_copy(update={"reference_path": (detour,)}),
        expert,
        400,
    )
    assert math.dist(detour, episode.goals[0].position) > 1
    assert min(math.dist(texture_point, detour) for texture_point in rollout.path) < 0.25
    assert math.dist(rollout.path[-1], episode.goals[0].position) < 0.25


def render_reference_frame(house, camera, point, yaw):
    """Renders by intersecting every pixel's ray with every box in 3D."""
    focal = camera.width / 2 / math.tan(math.radians(camera.hfov / 2))
    row, column = np.indices((camera.height, camera.width)).reshape(2, -1) + 0.5
    forward = np.insert(compute_heading_vector(yaw), 1, 0)
    rays = focal * forward + np.outer(column - camera.width / 2, np.cross(forward, (0, 1, 0)))
    rays[:, 1] = camera.height / 2 - row + 1e-9
    origin = np.insert(point, 1, camera.elevation)
    ends = [np.insert(np.reshape(b.bounds, (2, 2)), 1, (b.bottom, b.top), 1) for b in house.boxes]
    near, far = np.sort((np.stack(ends, 1) - origin)[:, None] / rays[:, None], axis=0)
    depth = np.where((near.max(2) > 0) & (near.max(2) < far.min(2)), near.max(2), np.inf)
    pixels = []
    for pixel, box in enumerate(depth.argmin(1)):
        axis = near[pixel, box].argmax()
        texture_point = (origin + depth[pixel, box] * rays[pixel])[list(TEXTURE_AXES[axis])]
        texel_column, texel_row = np.floor(texture_point * TEXTURE_SIZE).astype(int) % TEXTURE_SIZE
        pixels.append(create_texture(house.boxes[box].material, axis)[texel_row, texel_column])
    return np.reshape(pixels, (camera.height, camera.width, 3))


@pytest.mark.parametrize(
    "camera", [Camera(width=40, height=30), Camera(width=21, height=33, hfov=110, elevation=0.88)]
)
def test_frames_match_reference_ray_tracer(camera):
    for house, _, truth in list(iterate_episode_cases())[::4]:
        for index in (0, 20, -1):
            point, yaw = truth.locations[index][::2], 0.4 + index
            frame = Renderer(house, camera).render(point, yaw)
            assert frame.dtype == np.uint8
            assert (frame == render_reference_frame(house, camera, point, yaw)).all(
                axis=2
            ).mean() > 0.99
