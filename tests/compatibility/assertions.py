"""Assertions against the results that release 0.5.0 recorded."""

import contextlib
import math
from pathlib import Path

import numpy as np
import pytest


def assert_matches(actual, expected, tolerance=2e-4, path="result"):
    """Compares nested values. Floats may differ by `tolerance`, and `actual` may have new keys."""
    actual, expected = (
        value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for value in (actual, expected)
    )
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path} lacks the key {key!r}"
            assert_matches(actual[key], value, tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path} has another length"
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float) and math.isnan(expected):
        assert math.isnan(actual), path
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=tolerance), path
    else:
        assert actual == expected, path


@contextlib.contextmanager
def assert_files_retained(*patterns):
    """Fails if a matching file is deleted or written again, even with the same content."""
    paths = [path for pattern in patterns for path in Path().glob(pattern) if path.is_file()]
    assert paths, f"no file matches {patterns}"
    modification_times = {path: path.stat().st_mtime_ns for path in paths}
    yield
    assert {path: path.stat().st_mtime_ns for path in paths} == modification_times
