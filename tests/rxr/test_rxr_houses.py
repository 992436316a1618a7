"""`adageo rxr houses`, which writes routes for both graph and continuous agents."""

import itertools
import math
import re

import numpy as np
import pytest
import shapely

from adageo_jax.data.episodes import read_episodes
from adageo_jax.rxr import views
from adageo_jax.rxr.annotations import read_guides
from adageo_jax.rxr.encoders import compute_encoder_sketches, validate_encoders
from adageo_jax.rxr.features import read_views
from adageo_jax.rxr.graphs import Graphs
from adageo_jax.rxr.houses.config import GraphDatasetConfig
from adageo_jax.rxr.houses.dataset import write_dataset
from adageo_jax.rxr.houses.phrasebooks import PHRASEBOOKS
from adageo_jax.rxr.houses.viewpoints import compute_view_features
from adageo_jax.rxr.regions import Regions
from adageo_jax.settings import Camera
from adageo_jax.sim.houses.catalogue import FURNITURE, ROOM_KINDS
from adageo_jax.sim.houses.house import House, get_house_path
from adageo_jax.sim.houses.renderer import Renderer
from tests.rxr.test_rxr_sampler import check_routes
from tests.support.generated import SPLIT, build_eval_arguments

UNICODE_RANGES = {"hi-IN": "\u0900-\u097f", "te-IN": "\u0c00-\u0c7f"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("rxr") / "houses"
    write_dataset(output_directory, GraphDatasetConfig(train_houses=1, val_houses=1, routes=8))
    return output_directory


@pytest.fixture(scope="module")
def validation_house(dataset):
    """The val_unseen house, its graph, and (guide, episode) for each instruction."""
    guides = read_guides([dataset / f"rxr_{SPLIT}_guide.jsonl.gz"])
    episodes = read_episodes(dataset, SPLIT)
    house = House.read(get_house_path(episodes[0].get_scene_path(dataset / "scenes")))
    graph = Graphs(dataset / "connectivity")[guides[0].scan]
    return house, graph, list(zip(guides, episodes, strict=True))


def test_routes_satisfy_sampler_constraints_and_match_in_both_formats(dataset, validation_house):
    _, graph, pairs = validation_house
    paths = [guide.resolve_nodes(graph) for guide, _ in pairs]
    check_routes(graph, Regions(dataset / "regions").read(graph), paths)
    assert any(
        graph.compute_length(path) > graph.distances[path[0], path[-1]] + 1 for path in paths
    )
    assert [guide.language for guide, _ in pairs] == [*PHRASEBOOKS] * 8
    for path, (guide, episode) in zip(paths, pairs, strict=True):
        x, _, z = np.transpose(episode.reference_path)
        np.testing.assert_allclose(graph.positions[path, :2].T, [x, -z])
        heading_error = math.remainder(guide.heading + episode.start_yaw, math.tau)
        assert heading_error == pytest.approx(0, abs=1e-6)
        expected = guide.instruction, guide.language, guide.instruction_id
        assert tuple(vars(episode.instruction).values()) == expected


def test_every_language_names_rooms_and_first_turn(validation_house):
    house, graph, pairs = validation_house
    for guide, _ in pairs:
        phrasebook, path = PHRASEBOOKS[guide.language], guide.resolve_nodes(graph)
        points = shapely.points(graph.positions[path, :2] * (1, -1))
        kinds = []
        for point in points:
            kinds.append(next(r.kind for r in house.rooms if shapely.box(*r.bounds).covers(point)))
        rooms = [
            (phrasebook.translations or {}).get(kind, kind) for kind, _ in itertools.groupby(kinds)
        ]
        sentences = re.split("[.।]", guide.instruction.lower())[:-1]
        assert len(sentences) == len(rooms)
        assert all(room in text for room, text in zip(rooms[1:], sentences, strict=False))

        door = kinds.count(kinds[0])
        x, y, _ = graph.positions[path[door - 1 : door + 1]].mean(0) - graph.positions[path[0]]
        bearing = math.degrees(math.remainder(math.atan2(x, y) - guide.heading, math.tau))
        turn = "straight" if abs(bearing) < 25 else "around" if abs(bearing) > 135 else None
        assert any(
            phrase in sentences[0]
            for phrase in phrasebook.turn_phrases[turn or ("right" if bearing > 0 else "left")]
        )


@pytest.mark.parametrize("language", UNICODE_RANGES)
def test_translations_are_distinct_and_use_expected_script(language):
    phrasebook, rng = PHRASEBOOKS[language], np.random.default_rng(0)
    coloured = {name for name, parts in FURNITURE.items() if any(part[6] is None for part in parts)}
    english_names = [*ROOM_KINDS, *(FURNITURE.keys() - coloured)]
    english_names += [f"{colour} {name}" for name in coloured for colour in ("red", "blue")]
    names = {phrasebook.choose_phrase(["{}"], rng, name) for name in english_names}
    assert len(names) == len(english_names)
    assert all(re.fullmatch(f"[{UNICODE_RANGES[language]} ]+", name) for name in names)


def test_datasets_of_different_seeds_share_a_reference_panorama(dataset, tmp_path):
    config = GraphDatasetConfig(train_houses=1, val_houses=1, routes=1, seed=1)
    write_dataset(tmp_path / "other", config)
    paths = dataset / "views.tsv", tmp_path / "other/views.tsv"
    first_sketches, second_sketches = (compute_encoder_sketches(path, None) for path in paths)
    assert len(first_sketches.views.keys() & second_sketches.views.keys()) == 1
    validate_encoders(first_sketches, paths[1], None)


def test_view_features_match_frame_rendered_at_same_heading(dataset, validation_house):
    house, graph, _ = validation_house
    stored_views = read_views(dataset / "views.tsv", [graph])
    renderer = Renderer(house, Camera(width=32, height=24, hfov=75.2))
    for node in 0, 20, 40:
        point = tuple((graph.positions[node, :2] * (1, -1)).tolist())
        np.testing.assert_allclose(
            stored_views[node], 8 * compute_view_features(house, [point])[0], atol=0.01
        )
        for view in range(12, 24):
            colours = renderer.render(point, -views.HEADINGS[view]) // 64 @ (1, 4, 16)
            expected = np.sqrt(np.bincount(colours.ravel(), minlength=64) / colours.size)
            assert expected @ stored_views[node, view] / 8 > 0.93


def test_eval_and_collect_run_the_continuous_episodes(cli, dataset, tmp_path):
    result = cli.json(
        *build_eval_arguments(dataset, tmp_path / "run", "--agent", "expert", "--languages", "te")
    )
    assert (result["episodes"], result["sr"], result["ndtw"]) == (8, 100, pytest.approx(100))
    camera_flags = "--config.camera.width=16", "--config.camera.height=16", "--languages", "all"
    collect_result = cli.json(
        "collect",
        "--data",
        dataset,
        "--split",
        "train",
        "--out",
        tmp_path / "trajectories",
        *camera_flags,
    )
    assert (collect_result["routes"], collect_result["episodes"]) == (8, 24)


def test_options_above_sampler_limits_are_rejected(cli, tmp_path):
    for option in ("--routes", 501), ("--most-rooms", 6):
        assert "less than or equal to" in cli.error("rxr", "houses", "--out", tmp_path, *option)
