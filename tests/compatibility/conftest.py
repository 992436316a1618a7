import shutil
import tarfile

import pytest

from tests.compatibility import scenarios


@pytest.fixture(scope="session")
def extracted_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release_0_5_0")
    with tarfile.open(scenarios.ARCHIVE_PATH) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def expected(extracted_archive):
    """The results that release 0.5.0 recorded for uninterrupted runs."""
    return scenarios.read_json(extracted_archive / "expected.json")


@pytest.fixture
def release_files(extracted_archive, tmp_path, monkeypatch):
    """Makes a private copy of the archive the working directory."""
    monkeypatch.chdir(shutil.copytree(extracted_archive, tmp_path / "release"))
