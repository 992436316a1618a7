"""Writes the HTML file, with data in non-executable elements that are parsed on demand."""

import base64
import contextlib
import gzip
import hashlib
import json
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any, TextIO

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import write_file_atomically

PAGE_FILE = "index.html"
_SIGNATURE = b'<meta name="generator" content="adageo report">'
_SCRIPTS = (
    *("common", "view", "overview", "comparison", "episodes", "table"),
    *("plots", "memory", "viewer", "main"),
)


def write_page_data(page: TextIO, name: str, content: Any, compress: bool = False) -> None:
    text = json.dumps(content, separators=(",", ":"), allow_nan=False)
    if compress:
        text = encode_base64(gzip.compress(text.encode(), 6, mtime=0))
    # With no "<" left, nothing in the data can end its element or start a comment.
    text = text.replace("<", "\\u003c")
    page.write(f'<script type="text/plain" id="{name}">{text}</script>\n')


def encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def validate_output_directory(output_directory: Path) -> None:
    path = output_directory / PAGE_FILE
    existing_path = next(parent for parent in path.absolute().parents if parent.exists())
    if not existing_path.is_dir():
        raise InputError(f"{existing_path} exists and is not a directory; choose another --out")
    if path.exists():
        with path.open("rb") as file:
            if _SIGNATURE not in file.read(200):
                raise InputError(f"{path} already exists and is not a report; choose another --out")


@contextlib.contextmanager
def open_page(output_directory: Path) -> Iterator[TextIO]:
    """Yields the page's file, which is created or replaced only if the block succeeds."""
    validate_output_directory(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / PAGE_FILE
    style = _read_asset("page.css")
    script = "\n".join(_read_asset(f"{name}.js") for name in _SCRIPTS)
    hashes = {"style_hash": _compute_csp_hash(style), "script_hash": _compute_csp_hash(script)}
    head, tail = _read_asset("page.html").split("{data}")
    with write_file_atomically(path) as temp_path, temp_path.open("w", encoding="utf-8") as file:
        file.write(head.format(style=style, **hashes))
        yield file
        file.write(tail.format(script=script))


def _read_asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _compute_csp_hash(source: str) -> str:
    return "sha256-" + encode_base64(hashlib.sha256(source.encode()).digest())
