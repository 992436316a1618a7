"""RxR's and R2R's readers, `adageo rxr score`, `stats` and the simple baselines."""

import json
import math

import numpy as np
import pytest

from adageo_jax import InputError
from adageo_jax.rxr.annotations import iterate_guides, read_guides
from adageo_jax.rxr.baselines import run_baseline
from adageo_jax.rxr.graphs import Graphs, read_graph
from tests.support.rxr import create_follower, create_guide, write_graphs, write_json_lines

GUIDES = [
    create_guide(1, "abcf"),
    create_guide(2, "adgh", "en-IN"),
    create_guide(3, "abed", "hi-IN", "आगे चलिए।"),
]
REFERENCE_PATHS = {1: "abcf", 2: "adgh", 3: "abed"}


@pytest.fixture
def split_arguments(tmp_path):
    annotations = write_json_lines(tmp_path / "guide.jsonl.gz", GUIDES)
    return "--graphs", write_graphs(tmp_path), "--annotations", annotations


@pytest.fixture
def r2r_arguments(shared):
    data = shared / "data"
    return "--graphs", data / "connectivity", "--annotations", data / "r2r/R2R_val_unseen.json"


def build_score_arguments(split_arguments, paths):
    items = paths.items() if isinstance(paths, dict) else paths
    rows = [
        {"instruction_id": instruction_id, "path": list(path)} for instruction_id, path in items
    ]
    predictions = write_json_lines(split_arguments[1].parent / "paths.jsonl", rows)
    return "rxr", "score", *split_arguments, "--predictions", predictions


def test_released_predictions_reproduce_published_scores(cli, r2r_arguments, shared):
    predictions = shared / "data/results/r2r_discrete_val_unseen.predictions.json.gz"
    result = cli.json("rxr", "score", *r2r_arguments, "--predictions", predictions)
    expected = {"sr": 60.15, "spl": 56.01, "ndtw": 67.02, "sdtw": 53.16, "episodes": 2349}
    expected |= {"ne": 4.136, "path_length": 9.986}
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("name", "sr", "ndtw"), [("oracle-first-step", 27.2, 52.6), ("random-walk", 5.2, 27.9)]
)
def test_baselines_on_real_r2r(cli, r2r_arguments, name, sr, ndtw):
    result = cli.json("rxr", "baseline", name, *r2r_arguments)
    assert (result["sr"], result["ndtw"]) == pytest.approx((sr, ndtw), abs=1.5)


def test_scores_by_language_match_manual_calculation(cli, split_arguments):
    # Episode 1 ends 2 m from its goal, episode 2 ends 6 m away, and episode 3 takes a shortcut.
    result = cli.json(*build_score_arguments(split_arguments, {1: "abc", 2: "a", 3: "aad"}))
    english, hindi = result["languages"]["en"], result["languages"]["hi"]
    assert (english["episodes"], english["sr"], english["ne"]) == (2, 50, 4)
    assert english["ndtw"] == pytest.approx(50 * (math.exp(-2 / 12) + math.exp(-12 / 12)))
    assert english["sdtw"] == pytest.approx(50 * math.exp(-2 / 12))
    assert (hindi["sr"], hindi["spl"], hindi["path_length"]) == (100, 100, 2)
    assert hindi["ndtw"] == pytest.approx(100 * math.exp(-4 / 12))
    assert result["sr"] == pytest.approx(200 / 3)
    assert cli.json(*build_score_arguments(split_arguments, REFERENCE_PATHS))["languages"]["hi"][
        "spl"
    ] == pytest.approx(100 / 3)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (REFERENCE_PATHS | {2: "agh"}, "instruction 2 moves from a to g without an edge"),
        (REFERENCE_PATHS | {2: "dgh"}, "instruction 2 starts at d, but must start at a"),
        (REFERENCE_PATHS | {2: ""}, "instruction 2 is empty"),
        (REFERENCE_PATHS | {2: "az"}, "instruction 2 visits unknown viewpoint z of grid"),
        (REFERENCE_PATHS | {9: "a"}, "unknown instructions (1): 9"),
        ({1: "a"}, "omitted instructions (2): 2, 3"),
        ([*REFERENCE_PATHS.items(), ("3", "a")], "repeated instructions (1): 3"),
        (REFERENCE_PATHS | {2: [[0.5, 0, 1]]}, "line 2: path.0: Input should be a valid string"),
        ({}, "is empty"),
    ],
)
def test_invalid_prediction_is_rejected(cli, split_arguments, paths, message):
    assert message in cli.error(*build_score_arguments(split_arguments, paths))


def test_scoring_subset_requires_languages_or_partial_flag(cli, split_arguments):
    for paths in REFERENCE_PATHS, {2: "adgh"}:
        assert (
            cli.json(*build_score_arguments(split_arguments, paths), "--languages", "en-IN")[
                "episodes"
            ]
            == 1
        )
    assert "no instructions in te" in cli.error(
        *build_score_arguments(split_arguments, REFERENCE_PATHS), "--languages", "te"
    )
    partial_command = *build_score_arguments(split_arguments, {1: "abcf"}), "--partial"
    assert cli.json(*partial_command)["omitted"] == ["2", "3"]
    assert "omits 2 instructions: 2, 3" in cli.text(*partial_command)
    assert "without an edge" in cli.error(
        *build_score_arguments(split_arguments, {1: "abcf", 2: "ai"}), "--partial"
    )


def test_follower_annotations_are_scored_and_reported(cli, split_arguments, tmp_path):
    paths = [
        create_follower(7, 1, "abef"),
        create_follower(8, 2, "adgh"),
        create_follower(9, 3, "abc"),
    ]
    followers = write_json_lines(tmp_path / "follower.jsonl.gz", paths)
    result = cli.json(
        "rxr", "score", *split_arguments, "--predictions", followers, "--out", tmp_path / "run"
    )
    assert (result["languages"]["en"]["sr"], result["languages"]["hi"]["sr"]) == (100, 0)
    [run] = cli.json("report", tmp_path / "run", "--out", tmp_path / "page")["runs"]
    assert (run["status"], run["benchmark"]) == ("complete", None)
    assert (run["ndtw"], run["intervals"]) == (result["ndtw"], result["intervals"])
    swapped_command = "rxr", "score", *split_arguments[:3], followers, "--predictions", followers
    assert "is a follower's annotation" in cli.error(*swapped_command)


@pytest.mark.parametrize("dataset", ["rxr", "r2r"])
def test_written_predictions_reproduce_baseline_scores(cli, split_arguments, tmp_path, dataset):
    if dataset == "r2r":
        route = {"scan": "grid", "path_id": 4, "path": [*"abc"], "heading": 1, "distance": 4}
        split_arguments[3].write_text(
            json.dumps([route | {"instructions": ["Go.", "Walk."]}], indent=1)
        )
    command = "rxr", "baseline", "random-heading", *split_arguments, "--out", tmp_path / "paths"
    baseline = cli.json(*command)
    score_result = cli.json("rxr", "score", *split_arguments, "--predictions", tmp_path / "paths")
    assert baseline["languages"] == score_result["languages"]
    assert baseline["path_length"] == 2 * {"rxr": 8, "r2r": 5}[dataset]
    prefixes = {"rxr": '{"instruction_id": 1, "path": ["a",', "r2r": '[{"instr_id": "4_0", "traj'}
    assert (tmp_path / "paths").read_text().startswith(prefixes[dataset])
    assert "already exists" in cli.error(*command)


def test_split_without_goals_is_predicted_but_not_scored(cli, split_arguments, tmp_path):
    write_json_lines(split_arguments[3], [create_guide(1, "a")])
    assert "has no goal" in cli.error(*build_score_arguments(split_arguments, {1: "a"}))
    assert "pass --out" in cli.error("rxr", "baseline", "random-walk", *split_arguments)
    assert "sr" not in cli.json(
        "rxr", "baseline", "random-walk", *split_arguments, "--out", tmp_path / "p"
    )


def test_heading_baselines_maintain_heading(split_arguments):
    graphs, guides = Graphs(split_arguments[1]), read_guides([split_arguments[3]])
    trajectories = run_baseline("oracle-first-step", graphs, guides, steps=2)
    assert [trajectory.path for trajectory in trajectories] == [[0, 1, 2], [0, 3, 6], [0, 1, 2]]
    paths = {
        name: {tuple(run_baseline(name, graphs, guides, 2, seed)[0].path) for seed in range(40)}
        for name in ("random-heading", "random-walk")
    }
    assert paths["random-heading"] == {(0, 1, 2), (0, 3, 6)}
    assert len(paths["random-walk"]) == 6


def test_statistics_count_each_language_and_its_untimed_words(cli, split_arguments, tmp_path):
    timed_words = [{"word": "Walk", "start_time": 0.4, "end_time": 3}, {"word": "on."}]
    timed_words += [{"word": "now", "start_time": math.nan, "end_time": math.nan}]
    write_json_lines(
        split_arguments[3],
        [create_guide(9, "abcf", timed_instruction=timed_words, edit_distance=0.5), *GUIDES],
    )
    statistics = cli.json("rxr", "stats", *split_arguments, "--plot", tmp_path / "plot.svg")[
        "languages"
    ]
    english = {"instructions": 3, "routes": 2, "words": 6, "mean_seconds": 3, "untimed_words": 2}
    assert english.items() <= statistics["en"].items()
    hindi = {"mean_length": 6, "mean_edges": 3, "not_shortest": 100, "mean_excess": 200}
    assert hindi.items() <= statistics["hi"].items()
    assert statistics["hi"]["gini"] == pytest.approx(5 / 9)
    assert (statistics["all"]["instructions"], statistics["all"]["routes"]) == (4, 3)
    assert "Words in an instruction" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["lines", "list", "indented"])
def test_annotations_are_independent_of_encoding_and_layout(
    split_arguments, tmp_path, encoding, layout
):
    text = {
        "lines": "\r\n\r\n".join(json.dumps(guide, ensure_ascii=False) for guide in GUIDES),
        "list": json.dumps(GUIDES),
        "indented": json.dumps(GUIDES, indent=2),
    }
    (tmp_path / "saved").write_text("\n" + text[layout], encoding)
    assert list(iterate_guides(tmp_path / "saved")) == list(iterate_guides(split_arguments[3]))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda original: original[:-30], "cannot read"),
        (lambda _: b'{"a": 1}\n', "line 1: scan: Field required"),
        (lambda _: json.dumps(GUIDES[0]).encode() + b'\n{"instr', "line 2 is not JSON"),
        (lambda _: json.dumps(GUIDES[:1] * 2).encode(), "item 2 repeats instruction 1"),
        (lambda _: b"[[" * 100_000, "cannot read"),
        (
            lambda _: json.dumps(create_guide(1, "ai")).encode(),
            "path of instruction 1 moves from a to i",
        ),
        (
            lambda _: json.dumps(create_guide(1, "ab", scan="x")).encode(),
            "no graph of scan x",
        ),
    ],
)
def test_invalid_annotations_are_rejected(cli, split_arguments, corrupt, message):
    split_arguments[3].write_bytes(corrupt(split_arguments[3].read_bytes()))
    assert message in cli.error("rxr", "baseline", "random-walk", *split_arguments)


def test_graph_drops_excluded_viewpoints_and_rejects_one_way_edges(split_arguments):
    path = split_arguments[1] / "grid_connectivity.json"
    viewpoints = json.loads(path.read_text())
    viewpoints[1]["included"] = False
    path.write_text(json.dumps(viewpoints))
    graph = read_graph(path)
    assert graph.distances[graph.nodes["a"], graph.nodes["c"]] == 8
    assert np.degrees(graph.headings[graph.nodes["e"], graph.nodes["f"]]) == 90
    viewpoints[0]["unobstructed"][8] = True
    path.write_text(json.dumps(viewpoints))
    with pytest.raises(InputError, match="one-way edge from a to i"):
        read_graph(path)
