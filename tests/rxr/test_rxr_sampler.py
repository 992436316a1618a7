"""Regions, rooms and the two-level sampler."""

import itertools
import json

import networkx as nx
import numpy as np
import pytest

from adageo_jax import InputError
from adageo_jax.rxr import sampler
from adageo_jax.rxr.graphs import Graph, Graphs
from adageo_jax.rxr.regions import Region, Regions, write_regions
from adageo_jax.rxr.sampler import Rooms
from tests.support.rxr import create_grid_graph, write_graphs


def create_regions(region_ids, levels=None):
    levels = levels or [None] * len(region_ids)
    return [
        Region(int(region_id), "z", level)
        for region_id, level in zip(region_ids, levels, strict=True)
    ]


def test_region_formats_agree_on_matterport_scans(shared, tmp_path):
    directory, graphs = shared / "data/regions", Graphs(shared / "data/connectivity")
    table = Regions(directory / "vp2room_label.json.gz")
    for scan in "GdvgFV5R1Z5", "YmJkqBEsHnH":
        name = f"{scan}.panorama_to_region.txt"
        (tmp_path / name).symlink_to(directory / name)
        from_house = Regions(directory).read(graphs[scan])
        assert {region.level for region in from_house} == {0}
        without_levels = [region._replace(level=None) for region in from_house]
        assert without_levels == Regions(tmp_path).read(graphs[scan]) == table.read(graphs[scan])
    assert set(Regions(directory).read(graphs["gZ6f7yhEvPG"])) == {Region(0, "z", 0)}


def test_sampled_routes_satisfy_constraints_and_have_lower_gini(cli, shared, tmp_path):
    data = shared / "data"
    table = data / "regions/vp2room_label.json.gz"
    result = cli.json(
        *("rxr", "sample", "--graphs", data / "connectivity", "--regions", table),
        *("--compare", data / "r2r/R2R_val_unseen.json", "--out", tmp_path / "routes.jsonl"),
    )
    assert max(result["sampled"]["gini"], result["as_many"]["gini"]) < result["compared"]["gini"]
    assert result["sampled"]["not_shortest"] > 30 > 2 > result["compared"]["not_shortest"]

    routes = map(json.loads, (tmp_path / "routes.jsonl").read_text().splitlines())
    paths_by_scan = {}
    for route in routes:
        paths_by_scan.setdefault(route["scan"], []).append(route["path"])
    assert len(paths_by_scan) == 11 and max(map(len, paths_by_scan.values())) == 500
    graphs, labels = Graphs(data / "connectivity"), Regions(table)
    for scan, paths in paths_by_scan.items():
        assert len(set(map(tuple, paths))) == len(paths)
        graph = graphs[scan]
        check_routes(graph, labels.read(graph), [graph.resolve_path(path, scan) for path in paths])


def check_routes(graph, labels, paths):
    """Checks `paths` against rooms and constrained shortest paths recomputed with networkx."""
    full_graph = nx.Graph(
        [(a, b, {"weight": graph.lengths[a, b]}) for a, b in np.argwhere(graph.adjacency).tolist()]
    )
    region_graph = nx.subgraph_view(full_graph, filter_edge=lambda a, b: labels[a] == labels[b])
    room = {node: min(part) for part in nx.connected_components(region_graph) for node in part}
    rooms = Rooms(graph, labels)
    for index, path in enumerate(paths):
        order = [room_id for room_id, _ in itertools.groupby(room[node] for node in path)]
        assert len(order) == len(set(order)) <= 5
        assert len({rooms.levels[rooms.node_to_room[node]] for node in path}) <= 2
        assert np.ptp(graph.positions[path, 2]) < 5.5  # three floors span over 6 m
        assert 0 < graph.compute_length(path) <= 40
        if index % 10 == 0:
            transitions = {*itertools.pairwise(order), *zip(order, order, strict=True)}
            edges = full_graph.to_directed(as_view=True).edges(data=True)
            allowed = nx.DiGraph(
                [edge for edge in edges if (room[edge[0]], room[edge[1]]) in transitions]
            )
            expected_length = nx.shortest_path_length(allowed, path[0], path[-1], weight="weight")
            assert graph.compute_length(path) == pytest.approx(expected_length)


def test_disconnected_region_is_split_into_rooms():
    rooms = Rooms(create_grid_graph(), create_regions("010010010"))
    assert rooms.nodes == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    assert sorted(map(len, rooms.iterate_paths())) == [1, 1, 1, 2, 2, 2, 2, 3, 3]


@pytest.mark.parametrize("has_declared_levels", [False, True])
def test_room_path_is_limited_to_two_levels(has_declared_levels):
    """Three floors of two viewpoints each, with a landing between consecutive floors."""
    heights = [0] * 8 if has_declared_levels else [0, 0, 1.4, 3, 3, 4.4, 6, 6]
    positions = np.array([(x, 0, z) for x, z in enumerate(heights)])
    tower = Graph("tower", "abcdefgh", positions, np.abs(np.subtract.outer(*[range(8)] * 2)) == 1)
    rooms = Rooms(
        tower, create_regions("00122344", [0, 0, 0, 1, 1, 1, 2, 2] if has_declared_levels else None)
    )
    assert rooms.levels == [0, 0, 1, 1, 2]
    assert (0, 1, 2, 3) in rooms.iterate_paths() and (1, 2, 3, 4) not in rooms.iterate_paths()


def test_no_route_is_longer_than_40_metres():
    graph = create_grid_graph(spacing=11)
    routes = sampler.sample_routes(graph, create_regions("012345678"), seed=0)
    assert {len(route.path) for route in routes} == {2, 3, 4}


def test_greedy_choice_prefers_detours_and_then_unvisited_viewpoints():
    direct_path, detour, disjoint_path = (0, 3), (0, 1, 4, 3), (7, 8)
    paths = sampler.sort_greedily(create_grid_graph(), [direct_path, disjoint_path, detour])
    assert list(paths) == [detour, disjoint_path, direct_path]


def test_sampling_is_deterministic_for_seed():
    graph, regions = create_grid_graph(), create_regions("001231233")
    first, repeated, other = (sampler.sample_routes(graph, regions, seed) for seed in (0, 0, 1))
    assert first == repeated != other
    prefix = sampler.sample_routes(graph, regions, seed=0, count=3)
    assert [route.path for route in prefix] == [route.path for route in first[:3]]


def test_too_many_room_paths_are_rejected(monkeypatch):
    monkeypatch.setattr(sampler, "MAX_ROOM_PATHS", 100)
    with pytest.raises(InputError, match="more than 100 room paths"):
        sampler.sample_routes(create_grid_graph(), create_regions("012345678"), seed=0)


def test_missing_and_malformed_regions_are_rejected(cli, tmp_path):
    command = "rxr", "sample", "--graphs", write_graphs(tmp_path), "--regions", tmp_path
    assert "has neither grid.house nor" in cli.error(*command)
    write_regions(create_grid_graph(), create_regions("00000011"), tmp_path)
    assert "has no region for i of grid" in cli.error(*command)
    (tmp_path / "grid.house").write_text("P a 0\n")
    assert "grid.house is not in Matterport3D's format" in cli.error(*command)
