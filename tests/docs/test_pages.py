import re

import pytest

from adageo_jax.cli.config_flags import SHIPPED_CONFIGS
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.train.config import Experiment
from tests.docs.markdown import (
    DOCS_DIRECTORY,
    REPOSITORY,
    read_anchors,
    read_link_targets,
    read_prose,
)

README_PATH = REPOSITORY / "README.md"
SETTINGS_PATH = DOCS_DIRECTORY / "settings.md"
MANUAL_PATHS = sorted(DOCS_DIRECTORY.glob("*.md"))


@pytest.mark.parametrize(
    "page_path",
    [README_PATH, REPOSITORY / "CHANGELOG.md", *MANUAL_PATHS],
    ids=lambda path: path.name,
)
def test_relative_links_and_anchors_resolve(page_path):
    for target in read_link_targets(page_path):
        if target.startswith("https://"):
            continue
        file_name, _, anchor = target.partition("#")
        target_path = page_path.parent / file_name if file_name else page_path
        assert target_path.exists(), target
        if anchor:
            assert read_anchors(target_path).count(anchor) == 1, target


def test_readme_links_to_every_page():
    expected = {f"docs/{path.name}" for path in MANUAL_PATHS}
    assert expected - set(read_link_targets(README_PATH)) == set()


def read_documented_keys():
    """In a table's first column, `a.b`, `.c` stands for the keys `a.b` and `a.c`."""
    keys = set()
    for cell in re.findall(r"^\| (`.+?) \|", read_prose(SETTINGS_PATH), re.MULTILINE):
        first_key, *other_keys = re.findall(r"`([^`]+)`", cell)
        group = first_key.rpartition(".")[0]
        keys.add(first_key)
        keys.update(group + key if key.startswith(".") else key for key in other_keys)
    return keys


def test_settings_reference_lists_exactly_the_keys_and_shipped_configs():
    setting_keys = {key for key, _ in flatten_mapping(Experiment().model_dump())}
    assert read_documented_keys() == {*setting_keys, "memory.signals.NAME", *SHIPPED_CONFIGS}
