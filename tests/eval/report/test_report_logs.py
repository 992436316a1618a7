"""`adageo report` on other projects' logs."""

import gzip
import json
import math

import pytest

from tests.support.report_runs import create_log_record, write_log


@pytest.fixture
def read_run(cli, tmp_path):
    return lambda path: cli.json("report", path, "--out", tmp_path / "report")["runs"][0]


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "result.json"


def get_approximate_metrics(run, *keys):
    return pytest.approx([run[key] for key in keys], abs=1e-4)


def test_janusvln_means_match_summary_line(shared, read_run):
    path = shared / "data/results/janusvln_30_episodes.result.json"
    summary, run = json.loads(path.read_text().splitlines()[-1]), read_run(path)
    rates = [100 * summary[key] for key in ("sucs_all", "spls_all", "oss_all")]
    assert [*rates, summary["ones_all"], 30] == get_approximate_metrics(
        run, "sr", "spl", "os", "ne", "episodes"
    )
    assert (run["complete"], run["ndtw"], run["benchmark"]) == (True, None, None)


def test_streamvln_means_match_records(shared, read_run):
    path = shared / "data/results/streamvln_6_episodes.result.json"
    lines, run = [json.loads(line) for line in path.read_text().splitlines()], read_run(path)
    sr, spl, ne = (sum(line[key] for line in lines) / 6 for key in ("success", "spl", "ne"))
    assert [100 * sr, 100 * spl, ne] == get_approximate_metrics(run, "sr", "spl", "ne")
    assert run["complete"] is None and "may be partial" in run["status"]


def test_vln_ce_means_match_summary_file(shared, read_run):
    directory = shared / "data/results"
    summary = json.loads((directory / "cwp_vlnbert_val_unseen.summary.json").read_text())
    run = read_run(directory / "cwp_vlnbert_val_unseen.episodes.json.gz")
    rates = [100 * summary[key] for key in ("success", "spl", "oracle_success", "ndtw")]
    assert [*rates, summary["distance_to_goal"]] == get_approximate_metrics(
        run, "sr", "spl", "os", "ndtw", "ne"
    )
    assert (run["episodes"], run["benchmark"], run["dtw"]) == (1839, None, None)


def test_adageovln_log_reports_memory_usage(read_run, log_path):
    records = [
        create_log_record(1, peak_vggt_kv_mb=100, peak_alloc_mb=9000),
        create_log_record(2, peak_vggt_kv_mb=300, peak_alloc_mb=9500),
    ]
    write_log(log_path, records)
    run = read_run(log_path.parent)
    assert (run["cache_mib"], run["peak_device_mib"], run["name"]) == (
        200,
        9500,
        log_path.parent.name,
    )


def test_non_finite_metrics_count_as_failures(read_run, log_path):
    non_finite_records = [
        create_log_record(2, 0.0, ne=math.inf, spl=math.nan),
        create_log_record(3, spl=math.nan),
    ]
    run = read_run(
        write_log(
            log_path, [create_log_record(1), *non_finite_records, create_log_record(4, ne=math.nan)]
        )
    )
    assert get_approximate_metrics(run, "episodes", "unreachable", "sr", "spl", "ne") == [
        4,
        2,
        50,
        12.5,
        2,
    ]
    assert run["notes"] == ["NaN or infinite spl: 1, counted as 0."]


def test_resumed_run_counts_each_episode_once(read_run, log_path):
    summary_line = json.dumps({"sucs_all": 0, "length": 1})
    original_text = write_log(log_path, [create_log_record(1, 0.0)], summary_line).read_text()
    records = [create_log_record("1"), create_log_record(2), {"sucs_all": 0.67, "length": 3}]
    resumed_text = write_log(log_path, records).read_text()
    log_path.write_text(original_text + resumed_text)
    run = read_run(log_path)
    assert (run["episodes"], run["sr"], run["complete"]) == (2, 100, True)
    assert "Repeated episodes: 1" in run["notes"][0]


def test_log_with_missing_episodes_is_partial(read_run, log_path):
    truncated_run = read_run(
        write_log(log_path, [create_log_record(1), create_log_record(2)], '{"scene_id": "ha')
    )
    assert (truncated_run["episodes"], truncated_run["complete"]) == (2, False)
    assert "Line 3 is truncated" in truncated_run["notes"][0]
    partial_run = read_run(
        write_log(log_path, [create_log_record(1), {"sucs_all": 1, "length": 9}])
    )
    assert partial_run["status"] == "partial (1 of 9)"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_give_same_result(read_run, log_path, encoding):
    utf8_run = read_run(write_log(log_path, [create_log_record(1), create_log_record(2, 0.0)]))
    log_path.write_text(log_path.read_text() + "\n", encoding, newline="\r\n")
    assert read_run(log_path) == utf8_run


LINE = json.dumps(create_log_record(1)).encode() + b"\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no finished episode"),
        (LINE + b'{"scene\n' + LINE, "not JSON from line 2"),
        (LINE + LINE.replace(b"}", b",}"), "not JSON from line 2"),
        (gzip.compress(LINE, mtime=0)[:-9], "cannot read"),
        (b'{"episode_id": 1, "success": 1}', "line 1 is not an episode's result: it has no spl"),
        (b"[1, 2]", "item 1 is not an episode's result"),
        (LINE + LINE.replace(b"hall", b"attic"), "line 2: episode 1 is repeated with another"),
        (LINE.replace(b"0.5", b"50"), "line 1: spl"),
    ],
    ids=range(8),
)
def test_invalid_log_reports_path_and_cause(cli, log_path, content, message):
    log_path.write_bytes(content)
    error = cli.error("report", log_path, "--out", log_path.parent / "report")
    assert message in error and str(log_path) in error
