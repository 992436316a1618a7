"""The checkpoint format is stable, and corrupt checkpoints are rejected."""

import json
import shutil
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem

import adageo_jax
from adageo_jax import InputError
from adageo_jax.models.navigator import create_abstract_navigator, get_parameters
from adageo_jax.policy import checkpoint_search
from adageo_jax.policy.checkpoint import Checkpoint, CheckpointMetadata, write_checkpoint
from tests.compatibility.scenarios import ARCHIVE_PATH
from tests.support.recordings import POLICY, read_checkpoint_contents, update_json


def find_largest_weight_file(directory):
    return max((directory / "weights").rglob("*"), key=lambda path: path.stat().st_size)


def invert_bits(path):
    content = bytearray(path.read_bytes())
    for offset in range(len(content) // 4, len(content), len(content) // 4):
        content[offset] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def update_manifest(edit):
    return lambda directory: update_json(directory / "adageo.json", edit)


CORRUPTIONS = {
    "flipped bits": (lambda root: invert_bits(find_largest_weight_file(root)), "is corrupt"),
    "short weights": (lambda root: truncate_file(find_largest_weight_file(root)), "is corrupt"),
    "a lost file": (lambda root: find_largest_weight_file(root).unlink(), "is corrupt"),
    "no weights": (lambda root: shutil.rmtree(root / "weights"), "weights/.* is missing"),
    "short tokenizer": (
        lambda root: truncate_file(root / "tokenizer.json"),
        "tokenizer.json has changed",
    ),
    "no tokenizer": (lambda root: (root / "tokenizer.json").unlink(), "tokenizer.json is missing"),
    "short manifest": (
        lambda root: truncate_file(root / "adageo.json"),
        "cannot read .*adageo.json",
    ),
    "no model": (update_manifest(lambda m: m.pop("model")), "is corrupt: model: Field required"),
    "other heads": (
        update_manifest(lambda m: m["model"]["vision"].update(heads=4)),
        "model has changed",
    ),
    "no index": (lambda root: (root / "weights" / "_METADATA").write_text("{}"), "is corrupt"),
    "newer": (update_manifest(lambda m: m.update(format_version=4)), "format version 4; upgrade"),
    "gone": (shutil.rmtree, "no checkpoint directory"),
}


@pytest.mark.parametrize("corrupt, message", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corruption_is_reported_in_one_line(tiny_checkpoint, tmp_path, corrupt, message):
    corrupt(shutil.copytree(tiny_checkpoint, tmp_path / "copy"))
    with pytest.raises(InputError, match=message) as error_info:
        adageo_jax.load(tmp_path / "copy")
    assert "\n" not in str(error_info.value)


def test_weight_names_and_layouts_are_unchanged(checkpoint):
    """Changing names or layouts requires a new format version and a checkpoint migration."""
    contents = read_checkpoint_contents(checkpoint)
    content = json.dumps([contents["model"], contents["weights"]], sort_keys=True)
    assert (contents["format_version"], zlib.crc32(content.encode())) == (3, 2247833992)


def test_batched_reads_return_same_weights(tiny_checkpoint, monkeypatch):
    expected = read_checkpoint_contents(tiny_checkpoint)
    monkeypatch.setattr("adageo_jax.policy.weight_storage._BATCH_VALUES", 2**15)
    assert read_checkpoint_contents(tiny_checkpoint) == expected


def test_pytorch_checkpoint_error_suggests_convert():
    with pytest.raises(InputError, match="adageo convert"):
        adageo_jax.load(POLICY)


def get_metadata(checkpoint, **changes):
    fields = {name: getattr(checkpoint.manifest, name) for name in CheckpointMetadata.model_fields}
    return CheckpointMetadata(**fields | changes)


@pytest.fixture
def release_directory(tmp_path):
    """Holds the checkpoints of formats 1 and 2 that release 0.5.0 wrote."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        members = [member for member in archive if member.name.split("/")[0].endswith("checkpoint")]
        archive.extractall(tmp_path / "release 100%", members, filter="data")
    return tmp_path / "release 100%"


def test_fingerprint_depends_on_content_only(checkpoint, tmp_path):
    source = Checkpoint(checkpoint)
    bias, kernel = np.float32(1).reshape(()), np.arange(6, dtype=np.float32).reshape(2, 3)

    def write(weights=None, tokenizer="{}", **changes):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        directory.mkdir()
        weights = weights or {"bias": np.asarray(bias), "kernel": kernel}
        write_checkpoint(directory, get_metadata(source, **changes), tokenizer, weights)
        return Checkpoint(directory)

    base, clone = write(), write({"kernel": np.asfortranarray(kernel), "bias": np.asarray(bias)})
    assert base.storage_fingerprint != clone.storage_fingerprint
    assert base.fingerprint == clone.fingerprint == int(float(base.fingerprint))
    different_checkpoints = [
        base,
        write({"bias": np.asarray(bias), "kernel": np.nextafter(kernel, np.float32(9))}),
        write({"bias": np.asarray(bias), "kernel": kernel.reshape(3, 2)}),
        write(tokenizer="[]"),
        write(stream_frames=4),
        write(min_pixels=1024),
        write(model=source.manifest.model.model_copy(update={"geometry": None})),
    ]
    assert len({item.fingerprint for item in different_checkpoints}) == len(different_checkpoints)


@pytest.mark.parametrize("name", ["checkpoint", "stream_checkpoint"])
def test_earlier_format_has_same_fingerprint_and_caches_it(release_directory, tmp_path, name):
    old = Checkpoint(release_directory / name)
    weights = old.read_weights(get_parameters(create_abstract_navigator(old.manifest.model)))
    (tmp_path / "new").mkdir()
    write_checkpoint(tmp_path / "new", get_metadata(old), old.read_tokenizer(), dict(weights))
    assert old.fingerprint == Checkpoint(tmp_path / "new").fingerprint
    with mock.patch.object(Checkpoint, "_verify_weights_directory", side_effect=AssertionError):
        assert Checkpoint(release_directory / name).fingerprint == old.fingerprint


def test_earlier_format_is_verified_before_fingerprinting(release_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    invert_bits(find_largest_weight_file(release_directory / "checkpoint"))
    corrupt_checkpoint = Checkpoint(release_directory / "checkpoint")
    with pytest.raises(InputError, match="is corrupt"):
        print(corrupt_checkpoint.fingerprint)


def test_opening_and_argument_errors_import_no_jax(release_directory):
    script = f"""
import sys
from adageo_jax.cli.main import main
from adageo_jax.policy.checkpoint import Checkpoint
assert Checkpoint("checkpoint").fingerprint
assert main(["export", "--checkpoint=stream_checkpoint", "--out=out"])
assert main(["convert", "--policy", {str(POLICY)!r}, "--out=out"])
assert main(["convert", "--policy", {str(POLICY)!r}, "--vggt=./absent", "--out=out"])
print(sorted({{"jax", "flax", "orbax", "transformers", "torch"}} & sys.modules.keys()))
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=release_directory, capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
    for message in ("stream layout", "give --vggt", "./absent is not a directory"):
        assert message in result.stderr


def test_checkpoint_holds_no_absolute_path(checkpoint):
    for path in filter(Path.is_file, checkpoint.rglob("*")):
        assert bytes(checkpoint.parent) not in path.read_bytes(), path


@pytest.mark.parametrize(
    ("marker", "argument", "steps_directory", "earlier_checkpoint"),
    [
        ("run.json", ".", "checkpoints", "checkpoints/9"),
        ("run.json", "checkpoints", "checkpoints", "checkpoints/9"),
        ("demo.json", ".", "run/checkpoints", "run/checkpoints/9"),
        ("dagger.json", ".", "round10/run/checkpoints", "round9/run/checkpoints/500"),
        ("dagger.json", "round1", "round1/run/checkpoints", "round1/run/checkpoints/9"),
    ],
)
def test_run_directory_gives_latest_complete_checkpoint(
    checkpoint, tmp_path, marker, argument, steps_directory, earlier_checkpoint
):
    (tmp_path / marker).touch()
    for incomplete_directory in (f"{steps_directory}/11", "round11/run/checkpoints/1"):
        (tmp_path / incomplete_directory).mkdir(parents=True)
    if argument != "round1":
        with pytest.raises(InputError, match="no complete checkpoint yet"):
            Checkpoint(tmp_path / argument)
    for name in (earlier_checkpoint, f"{steps_directory}/10", f"{steps_directory}/.partial"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(checkpoint)
    with mock.patch.object(checkpoint_search, "logger") as logger:
        directory = Checkpoint(tmp_path / argument).directory
    assert (
        directory == tmp_path / steps_directory / "10" and directory in logger.info.call_args.args
    )


def test_directory_of_several_runs_is_rejected(checkpoint, tmp_path):
    for name in ("1", "2", "run"):
        (tmp_path / name).symlink_to(checkpoint)
    with pytest.raises(InputError, match="not a converted checkpoint"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["adageo.json", "weights", "weights/_METADATA"])
def test_path_inside_checkpoint_names_its_directory(checkpoint, name):
    with pytest.raises(InputError, match="is inside a checkpoint") as error_info:
        Checkpoint(checkpoint / name)
    assert str(error_info.value).endswith(f", {checkpoint}")


def test_checkpoint_supports_bucket_paths(checkpoint, monkeypatch):
    """Uses a mock filesystem. Orbax bypasses it, so only the paths it gets are checked."""

    class Bucket(MemoryFileSystem):
        protocol = "gs"

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).removeprefix("gs://").rstrip("/")

    local_checkpoint, orbax = Checkpoint(checkpoint), mock.MagicMock()
    metadata = get_metadata(local_checkpoint)
    saver = orbax.return_value.__enter__.return_value
    saver.save.side_effect = lambda path, _: (path / "d" / "0").write_bytes(b"weights")
    monkeypatch.setattr(backend._FileSystemSpecBackend, "_get_filesystem", lambda *_: Bucket())
    monkeypatch.setattr("adageo_jax.policy.weight_storage._create_checkpointer", orbax)

    write_checkpoint("gs://bucket/run/5", metadata, local_checkpoint.read_tokenizer(), {})
    remote_checkpoint = Checkpoint("gs://bucket/run/5")
    assert remote_checkpoint.manifest.checksums.keys() == {"model", "tokenizer.json", "weights/d/0"}
    list(remote_checkpoint.read_weights({"embedding": np.zeros(1)}))
    assert str(saver.restore.call_args.args[0]) == "gs://bucket/run/5/weights"
