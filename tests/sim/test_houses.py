"""The house generator. Instruction text is parsed and compared with the ground truth trajectory."""

import itertools
import math
import re

import networkx as nx
import numpy as np
import pytest
import shapely

from adageo_jax import Action
from adageo_jax.data.episodes import read_episodes
from adageo_jax.sim.houses.building import generate_house
from adageo_jax.sim.houses.floor import Floor
from tests.support.generated import SPLIT, get_house_dataset, iterate_episode_cases

SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))]
SMALL_FLAGS = "--train-houses", 1, "--val-houses", 1, "--routes", 2, "--instructions", 2
# Each turn's range in degrees to the left, widened since trajectories deviate from paths.
TURN_RANGES = {"straight": (-35, 35), "left": (15, 145), "right": (-145, -15)}


def group_points_by_room(house, truth):
    """Returns (room, points) for each room that the trajectory visits."""

    def find_room(point):
        return next(r for r in house.rooms if shapely.box(*r.bounds).covers(shapely.Point(point)))

    points = [location[::2] for location in truth.locations]
    return [(room, np.array(list(group))) for room, group in itertools.groupby(points, find_room)]


def compute_left_angle(heading, offset):
    """Returns the left angle to `offset` in degrees. With y up, the left of (x, z) is (z, -x)."""
    return math.degrees(math.atan2(offset @ (heading[1], -heading[0]), offset @ heading))


def get_wall_normal(room, point):
    """Returns the inward normal of the wall of `room` nearest to `point`."""
    wall = np.abs(np.subtract(room.bounds, [*point, *point])).argmin()
    return np.array([(1, 0), (0, 1), (-1, 0), (0, -1)][wall])


def iterate_sentences(seed):
    """Yields (sentence, house, room, points, heading on entry, next room's kind)."""
    for house, episode, truth in iterate_episode_cases(seed):
        texts = episode.instruction.instruction_text.lower().rstrip(".").split(". ")
        rooms = group_points_by_room(house, truth)
        next_rooms = [room.kind for room, _ in rooms[1:]] + [None]
        for index, (text, (room, points)) in enumerate(zip(texts, rooms, strict=True)):
            start_heading = -np.array([math.sin(episode.start_yaw), math.cos(episode.start_yaw)])
            heading = get_wall_normal(room, points[0]) if index else start_heading
            yield text, house, room, points, heading, next_rooms[index]


@pytest.mark.parametrize("seed", SEEDS)
def test_instructions_name_the_rooms_in_order(seed):
    for text, house, room, _, _, next_room in iterate_sentences(seed):
        prefix = re.match(r"(?:in|from) the ([\w ]+),", text)
        assert not prefix or prefix[1] == room.kind
        named_rooms = {other.kind for other in house.rooms if text.endswith(f" the {other.kind}")}
        assert named_rooms == {next_room} - {None}


@pytest.mark.parametrize("seed", SEEDS)
def test_instruction_turns_match_trajectory(seed):
    for text, _, _, points, heading, _ in iterate_sentences(seed):
        if math.dist(points[0], points[-1]) < 1.5:  # too short to define a direction
            continue
        turn = re.search("straight|left|right|around", text)[0]
        angle = compute_left_angle(heading, points[-1] - points[0])
        assert (
            abs(angle) > 125
            if turn == "around"
            else TURN_RANGES[turn][0] < angle < TURN_RANGES[turn][1]
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_instruction_landmarks_match_trajectory(seed):
    mention_count = 0
    for text, house, room, points, _, next_room in iterate_sentences(seed):
        landmarks = {m.name: shapely.box(*m.bounds) for m in house.landmarks if m.room == room.kind}
        if next_room is None:
            target = re.search(r"(?:stop|wait) (?:next to|by|beside) the ([\w ]+)$", text)[1]
            distances = {
                name: shape.distance(shapely.Point(points[-1])) for name, shape in landmarks.items()
            }
            assert distances[target] < min(1.1, min(distances.values()) + 0.5)
        if passed := re.search(r"(?:pass|past|go by) the ([\w ]+?) on \w+ (left|right)", text):
            mention_count += 1
            shape = landmarks[passed[1]]
            offsets = shape.centroid.coords[0] - points
            nearest = np.linalg.norm(offsets, axis=1).argmin()
            side = compute_left_angle(np.gradient(points, axis=0)[nearest], offsets[nearest])
            assert 30 < (side if passed[2] == "left" else -side) < 150
            assert shape.distance(shapely.LineString(points)) < 1.6
    assert mention_count


@pytest.mark.parametrize("seed", SEEDS)
def test_routes_are_long_cross_rooms_and_pass_unused_door(seed):
    texts = set()
    for house, episode, truth in iterate_episode_cases(seed):
        texts.add(episode.instruction.instruction_text)
        goal = episode.goals[0].position
        distance, _ = Floor(house.obstacles, 0.1).find_shortest_path(
            episode.start_position[::2], goal[::2]
        )
        assert distance >= 7 and math.dist(truth.locations[-1], goal) < 0.25
        assert len(truth.actions) <= 100
        assert truth.actions.index(Action.STOP) == len(truth.actions) - 1
        assert len(truth.locations) == truth.actions.count(Action.MOVE_FORWARD) + 1
        rooms = [shapely.box(*room.bounds) for room, _ in group_points_by_room(house, truth)]
        trajectory = shapely.LineString([location[::2] for location in truth.locations])
        unused_doors = [
            door for door in shapely.linestrings(house.doors) if not door.intersects(trajectory)
        ]
        assert len(rooms) >= 3 and any(room.covers(unused_doors).any() for room in rooms[:-1])
    assert len(texts) == 12


def test_houses_differ_and_are_furnished_and_connected():
    layouts = set()
    for seed in range(20):
        house = generate_house(np.random.default_rng(seed))
        layouts.add(tuple(room.bounds for room in house.rooms))
        kinds = [room.kind for room in house.rooms]
        assert len(kinds) == len(set(kinds)) >= 10
        assert {landmark.room for landmark in house.landmarks} == set(kinds)
        rooms = shapely.box(*np.transpose([room.bounds for room in house.rooms]))
        links = [
            shapely.covers(rooms, door).nonzero()[0] for door in shapely.linestrings(house.doors)
        ]
        assert len(nx.node_connected_component(nx.Graph(map(tuple, links)), 0)) == len(rooms)
        footprints = shapely.box(*np.transpose([landmark.bounds for landmark in house.landmarks]))
        assert shapely.intersects(footprints, footprints[:, None]).sum() == len(footprints)
        floor, door_centres = (
            Floor(house.obstacles, 0.4),
            [*map(tuple, np.mean(house.doors, axis=1))],
        )
        assert all(floor.find_shortest_path(centre, door_centres[0])[1] for centre in door_centres)
    assert len(layouts) == 20


def test_splits_have_disjoint_houses():
    layouts = [path.read_text() for path in get_house_dataset().glob("scenes/*/*.house.json")]
    train, unseen = (
        {e.scene_id for e in read_episodes(get_house_dataset(), s)} for s in ("train", SPLIT)
    )
    assert len(set(layouts)) == len(train | unseen) == len(train) + len(unseen) == 3


def test_output_is_deterministic_and_splits_are_independent(cli, tmp_path):
    def generate_files(name, *flags):
        result = cli.json("houses", "--out", tmp_path / name, *SMALL_FLAGS, *flags)
        files = filter(lambda path: path.is_file(), (tmp_path / name).rglob("*"))
        return result["episodes"], {path.name: path.read_bytes() for path in files}

    counts, first_files = generate_files("a", "--seed", 5)
    assert counts == {"train": 4, SPLIT: 4}
    assert generate_files("b", "--seed", 5)[1] == first_files
    assert not set(generate_files("c", "--seed", 6)[1].values()) & set(first_files.values())
    counts, larger_files = generate_files("d", "--seed", 5, "--train-houses", 2)
    assert counts == {"train": 8, SPLIT: 4}
    assert larger_files["val_unseen_gt.json.gz"] == first_files["val_unseen_gt.json.gz"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--seed", -1], "seed"),
        (["--routes", 0], "routes"),
        (["--train-houses", 10**9], "train_houses"),
        (["--train-houses", 10_000, "--routes", 1000], "the limit is 1,000,000"),
    ],
)
def test_invalid_options_create_no_files(cli, tmp_path, options, message):
    assert message in cli.error("houses", "--out", tmp_path / "out", *options)
    assert not list(tmp_path.iterdir())


def test_nonempty_output_directory_is_not_modified(cli, tmp_path):
    (tmp_path / "existing").write_text("keep")
    assert "already exists" in cli.error("houses", "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["existing"]


def test_short_routes_still_cross_rooms(cli, tmp_path):
    """With --shortest 4, some candidate routes stay within one room."""
    options = "--fewest-rooms", 2, "--most-rooms", 3, "--shortest", 4, "--instructions", 1
    cli.json("houses", "--out", tmp_path, "--train-houses", 5, "--val-houses", 1, *options)
    episodes = read_episodes(tmp_path, "train")
    assert {episode.instruction.instruction_text.count(".") for episode in episodes} == {2, 3}
