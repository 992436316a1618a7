"""The page is made for sharing, so it contains no absolute path, user name or host name."""

import json
import socket

import pytest

from adageo_jax.data.served import EPISODE_FILE, STEPS_FILE
from adageo_jax.eval.report.redaction import remove_private_text, trim_paths
from adageo_jax.settings import Settings
from tests.support.report_runs import create_log_record, create_row, write_log, write_run


@pytest.fixture(autouse=True)
def set_private_names(monkeypatch):
    monkeypatch.setenv("USER", "alice")
    monkeypatch.setattr(socket, "gethostname", lambda: "node17.lab.example")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("cannot read /scratch/bob/a.glb, twice", "cannot read a.glb, twice"),
        ("no file: '/mnt/My Disk/bob/a.glb'", "no file: 'a.glb'"),
        (r"no file C:\Users\bob\a.glb", "no file a.glb"),
        ("gs://bucket/run or gpu3:/home/bob", "run or home"),
        ("alice@node17 timed out", "…@… timed out"),
        ("1/2 of left/right at 0.25 m / step", "1/2 of left/right at 0.25 m / step"),
    ],
)
def test_private_text_is_removed_from_messages(message, expected):
    assert remove_private_text(message) == expected


def test_trimmed_paths_are_relative_and_omit_user_names():
    paths = ["/a/run", "/b/a/run", "/home/bob/x", "/scratch/alice/x"]
    assert trim_paths(paths) == ["a/run", "b/a/run", "home/x", "scratch/x"]


def test_page_contains_no_private_name(cli, tmp_path):
    home = tmp_path / "alice"
    error = f"OSError on node17: cannot read {home}/scenes/attic.glb"
    rows = [create_row(index, scene_id=f"{home}/room_{index}/mesh.ply") for index in (1, 2)]
    setup = {
        "checkpoint": "../alice/weights",
        "data": str(home),
        "versions": {"sim": f"{home}/sim"},
    }
    write_run(home / "run", rows, departures=[error], teacher_notes={error: 1}, **setup)
    write_log(home / "result.json", [create_log_record(1, failed=True, failure_reason=error)])
    (served_directory := home / "served/first").mkdir(parents=True)
    header = {"instruction": "Go.", "hfov": None, "settings": Settings().model_dump()}
    header |= {"checkpoint": f"{home}/robot", "checkpoint_fingerprint": 2**63 + 1}
    write_log(served_directory / EPISODE_FILE, [header])
    step = {"step": 0, "chosen": 0, "answered": 0, "logprobs": [0, -9, -9, -9], "time": 0}
    write_log(served_directory / STEPS_FILE, [step])

    result = cli.json("report", home / "run", home, home / "served", "--out", tmp_path / "report")
    page = (tmp_path / "report/index.html").read_text()
    assert [name for name in ("alice", "node17", str(tmp_path.parent)) if name in page] == []
    for expected in ("weights", "robot", "room_2/mesh.ply", str(2**63 + 1)):
        assert json.dumps(expected) in page
    assert result["runs"][0]["path"] == str(home / "run")
