"""`adageo report` on logs that consist of several files, or nest their metrics."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from adageo_jax.cli.report import format_result
from tests.support.report_runs import create_log_record, create_row, write_log, write_run

INTERNNAV, NAVILA, ETPNAV = (
    "summary_beside_progress/run",
    "log_in_parts/chunks",
    "log_in_parts/ranks",
)
EXPECTED_METRICS = {
    INTERNNAV: {"episodes": 5, "sr": 60, "spl": 34.1, "os": 80, "ne": 5.45},
    NAVILA: {"episodes": 6, "sr": 50, "spl": 42.83, "os": 66.67, "ne": 6.58, "ndtw": 57.12},
    ETPNAV: {"episodes": 5, "sr": 60, "spl": 43.07, "os": 60, "ne": 4.53, "ndtw": 65.79},
    "file_per_episode": {"episodes": 3, "sr": 66.67, "spl": 36.6, "os": 100, "ne": 3.36},
    "nested_metrics": {"episodes": 4, "sr": 50, "spl": 44.44, "os": 75, "ne": 4.28, "ndtw": 54.34},
}


@pytest.fixture
def logs(tmp_path):
    return shutil.copytree(Path(__file__).parent / "report_logs", tmp_path / "logs")


@pytest.fixture
def read_runs(cli, tmp_path):
    return lambda *paths: cli.json("report", *paths, "--out", tmp_path / "report")["runs"]


def assert_expected_run(runs, layout):
    [run], expected = runs, EXPECTED_METRICS[layout]
    assert {key: run[key] for key in expected} == pytest.approx(expected, abs=0.006)
    assert run["complete"] is (True if layout in (INTERNNAV, NAVILA, ETPNAV) else None)
    assert run["name"] == Path(layout).name


@pytest.mark.parametrize("layout", EXPECTED_METRICS)
def test_directory_and_its_files_give_one_run(read_runs, logs, layout, monkeypatch):
    monkeypatch.chdir(logs / layout)
    assert_expected_run(read_runs("."), layout)
    assert_expected_run(read_runs(*Path().rglob("*.json*")), layout)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (INTERNNAV, "result.json"),
        (INTERNNAV, "progress.json"),
        (ETPNAV, "stats_ckpt_7_val_unseen.json"),
        ("file_per_episode", "log"),
    ],
)
def test_path_inside_a_run_selects_it(read_runs, logs, layout, name):
    assert_expected_run(read_runs(logs / layout / name), layout)


@pytest.mark.parametrize("layout", [NAVILA, ETPNAV])
def test_run_without_every_part_is_partial(read_runs, logs, layout):
    *_, first_part, last_part = sorted((logs / layout).iterdir())
    runs = read_runs(first_part)
    last_part.write_bytes(b"")
    runs += read_runs(logs / layout)
    last_part.unlink()
    shutil.copy(first_part, first_part.with_stem(f"{first_part.stem} (1)"))
    runs += read_runs(logs / layout)
    for run in runs:
        assert (run["complete"], run["status"]) == (False, "partial (1 of 2 parts)")
        assert run["episodes"] == 3 and "Missing parts: 1" in run["notes"][0]


def test_file_that_may_be_a_part_is_not_finished(read_runs, logs):
    renamed_part = shutil.copy(logs / NAVILA / "val_unseen_2-0.json", logs / "stats_rank0.json")
    runs = read_runs(renamed_part, logs / "file_per_episode/log/stats_155.json")
    assert [run["complete"] for run in runs] == [None, None]


def test_episode_in_two_parts_counts_once(read_runs, logs):
    first_part, second_part = sorted((logs / NAVILA).iterdir())
    repeated_entry = {"244": json.loads(first_part.read_text())["244"]}
    content = json.dumps(json.loads(second_part.read_text()) | repeated_entry).encode()
    second_part.with_suffix(".json.gz").write_bytes(gzip.compress(content))
    second_part.unlink()
    runs = read_runs(logs / NAVILA)
    assert_expected_run(runs, NAVILA)
    assert "Repeated episodes: 1" in runs[0]["notes"][0]


def test_conflicting_copy_of_a_part_is_rejected(cli, logs):
    part = logs / NAVILA / "val_unseen_2-0.json"
    part.with_stem("val_unseen_2-0 - Copy").write_text(part.read_text().replace("0.7904", "0.1"))
    error = cli.error("report", logs / NAVILA, "--out", logs / "report")
    assert "val_unseen_2-0" in error and "different results" in error


def test_each_checkpoint_in_a_directory_is_a_run(read_runs, logs):
    part = logs / ETPNAV / "stats_ep_ckpt_7_val_unseen_r0_w2.json"
    shutil.copy(part, part.with_name(part.name.replace("7", "8")))
    runs = [(run["name"], run["episodes"], run["complete"]) for run in read_runs(logs / ETPNAV)]
    assert runs == [("ckpt_7_val_unseen", 5, True), ("ckpt_8_val_unseen", 3, False)]


@pytest.mark.parametrize(("episode_count", "expected"), [(4, False), (6, None)])
def test_summary_of_other_episodes_does_not_finish_a_run(read_runs, logs, episode_count, expected):
    write_log(logs / INTERNNAV / "progress.json", map(create_log_record, range(episode_count)))
    assert read_runs(logs / INTERNNAV)[0]["complete"] is expected


def test_summary_alone_is_rejected(cli, logs):
    (logs / INTERNNAV / "progress.json").unlink()
    assert "result.json has only means" in cli.error(
        "report", logs / INTERNNAV, "--out", logs / "r"
    )


def test_result_file_with_episodes_ignores_a_progress_file(read_runs, logs):
    write_log(logs / INTERNNAV / "result.json", [create_log_record(1)])
    assert [run["episodes"] for run in read_runs(logs / INTERNNAV)] == [1]


def test_nested_log_named_episodes_jsonl_is_read(read_runs, logs):
    directory = logs / "nested_metrics"
    (directory / "episode_metrics.jsonl").rename(directory / "episodes.jsonl")
    assert_expected_run(read_runs(directory), "nested_metrics")


def test_numbers_saved_as_text_give_the_same_run(read_runs, logs):
    for path in (logs / NAVILA).iterdir():
        path.write_text(json.dumps(json.loads(path.read_text(), parse_float=str)))
    assert_expected_run(read_runs(logs / NAVILA), NAVILA)


def test_failed_episodes_count_as_failures(read_runs, tmp_path):
    metrics = {"success": 1, "spl": 1, "oracle_success": 1, "distance_to_goal": 2}
    entries = [
        {"episode_id": "1", "failed": False, "metrics": metrics},
        {"episode_id": "2", "failed": True, "metrics": metrics},
        {"episode_id": "3", "failed": True, "metrics": {}},
        {"episode_id": "4", "failed": True},
    ]
    [run] = read_runs(write_log(tmp_path / "episode_metrics.jsonl", entries))
    keys = ("episodes", "sr", "spl", "os", "ne", "ndtw", "unreachable")
    assert [run[key] for key in keys] == [4, 25, 25, 50, 2, None, 0]


def test_text_output_marks_intervals_without_routes(cli, logs):
    runs = write_run(logs / "ours", [create_row(1)]), logs / NAVILA
    lines = format_result(cli.json("report", *runs, "--out", logs / "report")).splitlines()
    assert [line.partition(":")[0] for line in lines if "too narrow" in line] == ["chunks"]


def test_dated_logs_are_separate_runs(read_runs, logs, tmp_path):
    paths = [tmp_path / f"result_12-{day}.json" for day in ("01", "10", "11", "15")]
    for path in paths:
        shutil.copy(logs / INTERNNAV / "progress.json", path)
    assert [run["episodes"] for run in read_runs(*paths)] == [5] * len(paths)
