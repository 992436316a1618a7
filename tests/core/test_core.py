import logging
import os
import time

import pytest

from adageo_jax.core import fingerprint, progress
from adageo_jax.core.errors import InputError
from adageo_jax.core.fingerprint import hash_files
from adageo_jax.core.progress import Progress


@pytest.fixture
def log_messages(monkeypatch):
    messages = []
    monkeypatch.setattr(progress, "logger", logging.Logger("progress"))
    monkeypatch.setattr(progress.logger, "info", lambda _, message: messages.append(message))
    return messages


def test_time_estimate_excludes_startup(monkeypatch, log_messages):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with Progress("train", 101, "step", startup_message="compiling") as reporter:
        for seconds in [600] + [1] * 40:
            clock[0] += seconds
            reporter.update(loss=0.5)
    assert log_messages == [
        "train: compiling",
        "train: 1/101 steps, loss=0.5",
        "train: 31/101 steps, 1/s, 0:01:10 remaining, loss=0.5",
        "train: 41/101 steps, 1/s, 0:01:00 remaining, loss=0.5",
    ]


def test_disabled_progress_still_counts(log_messages):
    with Progress("eval", 3, "episode", startup_message="compiling", enabled=False) as reporter:
        reporter.update(2)
    assert (reporter.count, log_messages) == (2, [])


def test_fingerprint_depends_only_on_content_and_order(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, content in zip(paths, "xyx", strict=True):
        path.write_text(content)
    assert hash_files(paths[:2]) == hash_files(paths[:0:-1])
    assert hash_files(paths[:2]) != hash_files(paths[1:])
    with pytest.raises(InputError, match=r"cannot read .*missing"):
        hash_files([tmp_path / "missing"])


def test_fingerprint_cache_detects_edit_with_restored_timestamps(tmp_path, monkeypatch):
    path = tmp_path / "frame"
    path.write_text("old")
    original_stat = path.stat()
    monkeypatch.setattr(fingerprint, "_TIMESTAMP_RESOLUTION_NS", -(10**9))
    expected = hash_files([path])
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "_hash_file", None)
        assert hash_files([path]) == expected
    time.sleep(0.02)  # the kernel's timestamp resolution
    path.write_text("new")
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert hash_files([path]) != expected
