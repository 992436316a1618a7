import os

import pytest

from adageo_jax.core.file_io import write_directory_atomically, write_json, write_text_atomically


def write_directory(path, text):
    with write_directory_atomically(path) as directory:
        (directory / "subdirectory").mkdir()
        (directory / "subdirectory/file").write_text(text)


@pytest.mark.parametrize("write", [write_text_atomically, write_json, write_directory])
def test_output_is_synced_before_rename_and_removed_on_failure(tmp_path, monkeypatch, write):
    def raise_sync_error(descriptor):
        assert os.fstat(descriptor).st_size and not (tmp_path / "output").exists()
        raise OSError("sync failed")

    monkeypatch.setattr(os, "fsync", raise_sync_error)
    with pytest.raises(OSError, match="sync failed"):
        write(tmp_path / "output", "text")
    assert not list(tmp_path.iterdir())
