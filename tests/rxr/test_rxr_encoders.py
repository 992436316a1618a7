"""Verification of the encoder of view and text features."""

import numpy as np
import pytest

from adageo_jax import InputError
from adageo_jax.rxr.encoders import compute_encoder_sketches, validate_encoders
from adageo_jax.rxr.features import format_view_lines, read_views
from adageo_jax.rxr.files import write_text
from tests.support.rxr import create_grid_graph, write_archive

FEATURES = np.random.default_rng(0).random((9, 36, 8))


def write_views(path, row_order=1, **features_by_scan):
    rows = []
    for scan, features in features_by_scan.items():
        rows += format_view_lines(create_grid_graph(scan), features)
    write_text(path, rows[::row_order])
    return path


@pytest.fixture
def sketches(tmp_path):
    return compute_encoder_sketches(
        write_views(tmp_path / "all.tsv", train=FEATURES, val=-FEATURES), None
    )


@pytest.mark.parametrize(
    "features_by_scan",
    [
        {"val": -FEATURES},
        {"train": FEATURES, "new": FEATURES[::-1]},
        {"train": 3 * FEATURES.astype(np.float16)},
    ],
    ids=["subset", "new building", "rescaled half precision"],
)
def test_views_of_the_same_encoder_are_accepted(sketches, tmp_path, features_by_scan):
    validate_encoders(sketches, write_views(tmp_path / "copy.gz", -1, **features_by_scan), None)


@pytest.mark.parametrize(
    ("features_by_scan", "message"),
    [
        ({"train": FEATURES[..., ::-1]}, "train/a differ"),
        ({"train": FEATURES[:, ::-1]}, "train/a differ"),
        ({"train": FEATURES**2}, "train/a differ"),
        ({"train": FEATURES, "val": FEATURES}, "val/a differ"),
        ({"new": FEATURES}, "cannot verify .* one of train/a, val/a"),
    ],
    ids=["channel order", "view order", "related encoder", "mixed encoders", "no shared building"],
)
def test_unverified_views_are_rejected(sketches, tmp_path, features_by_scan, message):
    with pytest.raises(InputError, match=message):
        validate_encoders(sketches, write_views(tmp_path / "other.tsv", **features_by_scan), None)


def test_text_features_are_verified_from_any_split(tmp_path):
    for index, split in enumerate(["train", "val"]):
        write_archive(
            tmp_path / f"{split}/{index:06}_en_text_features.npz", features=FEATURES[index]
        )
    (tmp_path / "val/damaged.npz").write_text("")
    sketches = compute_encoder_sketches(None, tmp_path)
    validate_encoders(sketches, None, tmp_path / "val")
    write_archive(tmp_path / "val/000001_en_text_features.npz", features=2 * FEATURES[1])
    with pytest.raises(InputError, match=r"000001_en_text_features\.npz differ"):
        validate_encoders(sketches, None, tmp_path / "val")


def test_repeated_viewpoint_must_have_equal_features(tmp_path):
    path, rows = tmp_path / "views.tsv", list(format_view_lines(create_grid_graph(), FEATURES))
    write_text(path, rows * 2)
    assert read_views(path, [create_grid_graph()]).shape == FEATURES.shape
    write_text(path, [*rows, *format_view_lines(create_grid_graph(), -FEATURES)])
    with pytest.raises(InputError, match="line 10 repeats a in grid with other features"):
        read_views(path, [create_grid_graph()])
