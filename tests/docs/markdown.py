"""Reads the manual's Markdown pages."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
DOCS_DIRECTORY = REPOSITORY / "docs"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_code_blocks(path, language):
    blocks = CODE_BLOCK.findall(path.read_text(encoding="utf-8"))
    return [code for block_language, code in blocks if block_language == language]


def read_prose(path):
    return CODE_BLOCK.sub("", path.read_text(encoding="utf-8"))


def read_link_targets(path):
    return re.findall(r"\]\(([^)\s]+)\)", read_prose(path))


def read_anchors(path):
    """The anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.+)$", read_prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
