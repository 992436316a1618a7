"""The metrics of `adageo report`, and the directories that it reads and writes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from adageo_jax.cli.report import format_result
from adageo_jax.eval.report.intervals import compute_bootstrap_interval, compute_wilson_interval
from tests.support.generated import build_eval_arguments, get_house_dataset
from tests.support.report_runs import (
    create_log_record,
    create_row,
    create_unscored_row,
    write_log,
    write_recording,
    write_run,
)

FORMAT_1_RUN = Path(__file__).parent / "report_format_1"
METRIC_KEYS = ("episodes", "sr", "spl", "os", "ne", "ndtw", "sdtw")


@pytest.fixture
def run_report(cli, tmp_path):
    return lambda *arguments: cli.json("report", *arguments, "--out", tmp_path / "report")


@pytest.mark.parametrize("success_count", [0, 1, 13, 40])
def test_wilson_interval_matches_scipy_for_independent_episodes(success_count):
    outcomes = [1] * success_count + [0] * (40 - success_count)
    expected = binomtest(success_count, 40).proportion_ci(method="wilson")
    assert compute_wilson_interval(outcomes, range(40)) == pytest.approx(tuple(expected), abs=1e-6)


def test_duplicate_episodes_do_not_narrow_interval():
    values = np.random.default_rng(0).random(50)
    routes = np.repeat(range(50), 3)
    for compute_interval, samples in (
        (compute_wilson_interval, values.round()),
        (lambda *a: compute_bootstrap_interval(*a, None), values),
    ):
        expected = compute_interval(samples, range(50))
        assert compute_interval(np.repeat(samples, 3), routes) == pytest.approx(expected)


def test_bootstrap_interval_matches_normal_approximation():
    values = np.random.default_rng(0).normal(5, 2, 400)
    margin = 1.96 * values.std() / 20
    expected = (values.mean() - margin, values.mean() + margin)
    assert compute_bootstrap_interval(values, range(400), None) == pytest.approx(
        expected, abs=0.1 * margin
    )


def test_bootstrap_interval_handles_constant_values_and_few_routes():
    assert compute_bootstrap_interval([0] * 20, range(20), (0, 1)) == pytest.approx(
        compute_wilson_interval([0] * 20, range(20))
    )
    assert compute_bootstrap_interval([0, 1, 0, 1, 0, 1], [1, 1, 2, 2, 3, 3], (0, 1)) is None


def test_means_match_evaluation_summary(cli, run_report, tmp_path):
    summary = cli.json(
        *build_eval_arguments(get_house_dataset(), tmp_path / "run", "--agent", "expert")
    )
    (run,) = run_report(tmp_path / "run")["runs"]
    assert [run[key] for key in METRIC_KEYS] == pytest.approx([summary[key] for key in METRIC_KEYS])
    assert (run["status"], run["routes"], run["dtw"]) == ("complete", 6, "exact")
    assert run["intervals"]["sr"] == pytest.approx([100 * 6 / (6 + 1.96**2), 100], abs=0.01)
    assert run["departures"] == summary["departures"] != []


def test_intervals_are_independent_of_row_order(run_report, tmp_path):
    rows = [create_row(index, ne=index / 7) for index in range(12)]
    directories = write_run(tmp_path / "a", rows), write_run(tmp_path / "b", rows[::-1])
    first_run, second_run = run_report(*directories)["runs"]
    assert first_run["intervals"] == second_run["intervals"]


def test_finished_and_unfinished_format_1_runs_open(run_report, tmp_path):
    summary = json.loads((FORMAT_1_RUN / "summary.json").read_text())
    shutil.copytree(
        FORMAT_1_RUN, tmp_path / "killed", ignore=shutil.ignore_patterns("summary.json")
    )
    full_run, partial_run = run_report(FORMAT_1_RUN, tmp_path / "killed")["runs"]
    for run in (full_run, partial_run):
        assert [run[key] for key in METRIC_KEYS] == pytest.approx(
            [summary[key] for key in METRIC_KEYS]
        )
    assert full_run["status"] == "subset (3 of the split's 120)"
    assert (partial_run["complete"], partial_run["status"]) == (
        False,
        "partial (3 of an unknown number)",
    )


@pytest.mark.parametrize("has_summary", [False, True])
def test_run_with_missing_rows_is_partial_and_has_no_benchmark(run_report, tmp_path, has_summary):
    metadata = {"chosen_episodes": 5, "benchmark": "r2r", "departures": []}
    result = run_report(
        write_run(tmp_path / "run", [create_row(1), create_row(2)], has_summary, **metadata)
    )
    (run,) = result["runs"]
    assert (run["complete"], run["expected_episodes"], run["benchmark"]) == (False, 5, None)
    assert "partial (2 of 5)" in format_result(result)


def test_unreachable_goals_count_as_failures_but_unscored_episodes_do_not(run_report, tmp_path):
    result = run_report(
        write_run(tmp_path / "scored", [create_row(1), create_row(2, 0, ne=None, shortest=None)]),
        write_run(tmp_path / "forced", [create_unscored_row(1, predicted=[1, 2, 1, 0])]),
    )
    scored_run, forced_run = result["runs"]
    assert [scored_run[key] for key in ("sr", "ne", "unreachable", "ndtw")] == [50, 1, 1, None]
    assert [forced_run[key] for key in ("sr", "unreachable", "scored")] == [None, 0, False]
    assert (forced_run["accuracy"]["all"], forced_run["accuracy"]["TURN_RIGHT"]) == (75, 0)
    assert result["comparisons"][0]["first_differences"][0]["step"] == 1
    assert "Unreachable goals: 1" in format_result(result) and "accuracy: 75.00" in format_result(
        result
    )


def test_comparison_uses_common_episodes(run_report, tmp_path):
    rows_a = [create_row(index, index % 2) for index in range(40)]
    rows_b = [create_row(index) for index in range(10, 50)]
    rows_b[0] = create_row(10, actions=[1, 3, 2, 1, 0])
    rows_b[1] = create_row(11, 0, actions=[1, 3, 1])
    result = run_report(write_run(tmp_path / "a", rows_a), write_run(tmp_path / "b", rows_b))
    [comparison] = result["comparisons"]
    assert (comparison["episodes"], comparison["gained"], comparison["lost"]) == (30, 15, 1)
    sr = comparison["differences"]["sr"]
    assert (sr["first"], sr["mean"]) == pytest.approx((50, 100 * 14 / 30))
    assert 20 < sr["interval"][0] < sr["mean"] < sr["interval"][1] < 70
    assert comparison["differences"]["ndtw"] is None
    assert comparison["first_differences"] == [
        {"episode_id": "10", "step": 2, "actions": ["MOVE_FORWARD", "TURN_LEFT"]},
        {"episode_id": "11", "step": 3, "actions": ["STOP", None]},
    ]


def test_pairing_checks_scene_and_instruction(run_report, tmp_path):
    stored_run = write_run(tmp_path / "ours", [create_row(1), create_row(2), create_row(3)])
    log_records = [
        create_log_record(1),
        create_log_record(2, scene_id="attic"),
        create_log_record(3, episode_instruction="Sit."),
    ]
    anonymous_record = {"success": 1, "spl": 1, "distance_to_goal": 1}
    logs = [
        log_records,
        [dict.fromkeys("12", anonymous_record)],
        [dict.fromkeys("123", anonymous_record)],
    ]
    paths = [write_log(tmp_path / f"{index}.json", log) for index, log in enumerate(logs)]
    same_tasks, other_ids, same_ids = run_report(stored_run, *paths)["comparisons"]
    assert same_tasks["episodes"] == 1 and "Not paired: 2" in same_tasks["notes"][0]
    assert other_ids["episodes"] == 0
    assert same_ids["episodes"] == 3 and "by id only" in same_ids["notes"][0]


def test_recordings_respect_size_limit_and_run_directory(run_report, tmp_path):
    run, external_stem = tmp_path / "run", write_recording(tmp_path / "private", "0")
    stems = [
        f"../private/{external_stem}",
        str(tmp_path / "private" / external_stem),
        "link",
        "gone",
    ]
    stems += [write_recording(run, name) for name in "abcd"]
    (run / "link.mp4").symlink_to(tmp_path / "private" / f"{external_stem}.mp4")
    (run / f"{stems[4]}.mp4").write_bytes(b"damaged")
    (run / f"{stems[5]}.npz").write_bytes(b"PK\x03\x04 damaged")
    write_run(run, [create_row(index, recording=stem) for index, stem in enumerate(stems)])
    page = tmp_path / "report/index.html"

    assert run_report(run)["runs"][0]["recordings"] == {
        "embedded": 2,
        "over_limit": 0,
        "unreadable": 6,
    }
    size = page.stat().st_size
    run_report(run, "--recordings-mib", 0)
    recordings_mib = (size - page.stat().st_size) / 2**20
    [limited_run] = run_report(run, "--recordings-mib", 0.75 * recordings_mib)["runs"]
    assert limited_run["recordings"] == {"embedded": 1, "over_limit": 1, "unreadable": 6}
    assert "--recordings-mib): 1" in limited_run["notes"][0]


def test_output_replaces_only_previous_report(cli, run_report, tmp_path):
    valid_run, output_directory = write_run(tmp_path / "run", [create_row(1)]), tmp_path / "report"
    page = Path(run_report(FORMAT_1_RUN)["page"])
    previous_content = page.read_bytes()
    (output_directory / "user.txt").write_text("mine")
    cli.error("report", valid_run, write_run(tmp_path / "empty", []), "--out", output_directory)
    assert page.read_bytes() == previous_content
    run_report(valid_run)
    assert page.read_bytes() != previous_content
    assert sorted(path.name for path in output_directory.iterdir()) == ["index.html", "user.txt"]

    page.write_text("<h1>My site</h1>")
    assert "is not a report" in cli.error("report", valid_run, "--out", output_directory)
    assert page.read_text() == "<h1>My site</h1>"
    assert "is not a directory" in cli.error(
        "report", valid_run, "--out", output_directory / "user.txt"
    )


def test_invalid_input_reports_cause(cli, tmp_path):
    def get_error(*arguments):
        return cli.error("report", *arguments, "--out", tmp_path / "report")

    assert "does not exist" in get_error(tmp_path / "typo")
    assert "is not a run" in get_error(tmp_path)
    assert "no finished episode" in get_error(write_run(tmp_path / "empty", [], finished=False))
    assert "episode 7: spl" in get_error(write_run(tmp_path / "edited", [create_row(7, spl=80)]))
    assert "upgrade" in get_error(write_run(tmp_path / "newer", [create_row(1)], format_version=99))
    assert "0 or more" in get_error(FORMAT_1_RUN, "--recordings-mib", "nan")


def test_run_names_are_shortest_distinct_suffixes(run_report, tmp_path):
    directories = [
        write_run(tmp_path / name, [create_row(1)]) for name in ("a/val", "b/val", "b/other")
    ]
    assert [run["name"] for run in run_report(*directories)["runs"]] == ["a/val", "b/val", "other"]


def test_report_does_not_import_jax():
    """Importing the command loads no JAX, and SciPy is loaded only after argument validation."""
    code = (
        "import sys, adageo_jax.eval.report.discovery, adageo_jax.eval.report.page;"
        "assert 'scipy' not in sys.modules;"
        "import adageo_jax.eval.report.build; assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_run_names_are_unique(run_report):
    names = [run["name"] for run in run_report(FORMAT_1_RUN, FORMAT_1_RUN)["runs"]]
    assert names == ["report_format_1", "report_format_1 (2)"]


def test_forced_stop_is_not_a_differing_action(run_report, tmp_path):
    forced_rows = [
        create_row(1, actions=[1, 3, 0], forced_stop=True),
        create_row(2, actions=[1, 0]),
        create_row(3),
    ]
    other = [
        create_row(1),
        create_row(2, actions=[1, 3, 0], forced_stop=True),
        create_row(3, forced_stop=True),
    ]
    result = run_report(write_run(tmp_path / "a", forced_rows), write_run(tmp_path / "b", other))
    assert result["comparisons"][0]["first_differences"] == [
        {"episode_id": "2", "step": 1, "actions": ["STOP", "TURN_RIGHT"]}
    ]


def test_actions_of_different_motions_are_not_compared(run_report, tmp_path):
    runs = [
        write_run(
            tmp_path / str(turn),
            [create_row(1, actions=actions)],
            settings={"motion": {"turn": turn}},
        )
        for turn, actions in ((15, [2, 2, 1, 0]), (30, [2, 1, 0]))
    ]
    result = run_report(*runs)
    [comparison] = result["comparisons"]
    assert (comparison["with_actions"], comparison["first_differences"]) == (0, [])
    assert "1 shared episode, SR +0.00 (too few routes to tell)." in format_result(result)
    assert "15° in the first run, 0.25 m and 30°" in format_result(result)
