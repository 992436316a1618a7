"""Annotations and predictions in the formats of other projects."""

import pytest

from tests.support.rxr import create_guide, write_graphs, write_json_lines


@pytest.fixture
def build_command(tmp_path):
    def build(annotations, predictions):
        return (
            *("rxr", "score", "--graphs", write_graphs(tmp_path)),
            *("--annotations", write_json_lines(tmp_path / "annotations.jsonl", annotations)),
            *("--predictions", write_json_lines(tmp_path / "predictions.jsonl", predictions)),
        )

    return build


@pytest.mark.parametrize(
    "prediction",
    [
        {"trajectory": [["a"], ["b"], ["c"], ["f"], ["e", "d"]]},
        {"trajectory": [["a"], ["b", "c", "f"], [], ["e"], ["d"]]},
        {"trajectory": [[*"abcfed"]]},
        {"trajectory": [[viewpoint, 0.5, 0] for viewpoint in "abbcfed"]},
        {"trajectory": [*"abcfed"], "path": [*"adg"]},
        {"trajectory": [*"abcfed"], "instr_id": "31_7"},
    ],
    ids=["backtrack", "segments", "one segment", "poses", "copied reference", "HAMT id"],
)
def test_prediction_layouts_score_the_same_path(cli, build_command, prediction):
    annotations = [create_guide(7, "adg", path_id=31)]
    result = cli.json(*build_command(annotations, [{"instr_id": 7} | prediction]))
    assert (result["sr"], result["spl"], result["ne"], result["path_length"]) == (100, 40, 2, 10)


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        ({"path": [*"adg"], "pred_path": ["a"]}, "both `path` and `pred_path`"),
        ({"trajectory": ["a"], "midstop": None}, "R2R-Back"),
        ({"trajectory": [["a", 0.0, "b"]]}, "trajectory.1: Input should be a valid string"),
        ({"trajectory": [["a"], ["b", "i"]]}, "moves from b to i without an edge"),
    ],
)
def test_ambiguous_prediction_is_rejected(cli, build_command, prediction, message):
    assert message in cli.error(
        *build_command([create_guide(7, "adg")], [{"instr_id": 7} | prediction])
    )


def test_single_viewpoint_route_is_scored_as_stationary(cli, build_command, tmp_path):
    annotations = [create_guide(1, "abc"), create_guide(2, "c"), create_guide(3, "c", "hi-IN")]
    paths = {1: "abc", 2: "c", 3: "cba"}
    command = build_command(annotations, [{"instr_id": n, "path": [*paths[n]]} for n in paths])
    result = cli.json(*command, "--out", tmp_path / "run")
    assert [result["languages"]["en"][name] for name in ("sr", "spl", "ndtw")] == [100] * 3
    assert cli.json(*command, "--languages=hi")["ne"] == 4
    oracle = cli.json("rxr", "baseline", "oracle-first-step", *command[2:6], "--languages=hi")
    assert (oracle["sr"], oracle["path_length"]) == (100, 0)


def test_appended_test_split_is_not_scored_as_stationary(cli, build_command):
    annotations = [
        create_guide(0, "abc"),
        *(create_guide(n, "a", scan="withheld") for n in range(1, 11)),
    ]
    assert "instruction 1 has no goal" in cli.error(*build_command(annotations, []))


def test_r2r_layout_keeps_its_language(cli, build_command):
    route = {"scan": "grid", "path_id": 4, "path": [*"ab"], "heading": 0, "language": "hi-IN"}
    predictions = [{"instr_id": "4_0", "trajectory": ["a"]}]
    command = build_command([route | {"instructions": ["चलिए"]}], predictions)
    assert list(cli.json(*command)["languages"]) == ["hi"]
