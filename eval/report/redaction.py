"""Removes directories, user names and host names from the report, which users may share."""

import collections
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path

_PATH_PREFIX = r"(?:[a-z][a-z0-9+]*://|[A-Za-z]:[\\/]|\\\\|(?:~\w*|\.\.)?/)"
# A quoted path may contain spaces. An unquoted one ends at whitespace or punctuation.
_PATH_IN_TEXT = re.compile(
    rf"""(?<=['"]){_PATH_PREFIX}[^'"]+(?=['"])|(?<![\w./<])(?:[\w.@-]+:)?{_PATH_PREFIX}[^\s'",;()]+"""
)
_HOME_PARENTS = ("home", "Users")
_PLACEHOLDER = "…"


def is_external_path(text: str) -> bool:
    """Whether `text` is a URL, or a path that is absolute or leaves its base directory."""
    return re.match(_PATH_PREFIX, text) is not None


def trim_paths(paths: Sequence[str]) -> list[str]:
    """Returns the shortest unique suffix of each path, without private components."""
    components = [_split_public_components(path) for path in paths]
    suffix_counts = collections.Counter(
        parts[start:] for parts in set(components) for start in range(len(parts))
    )
    names = []
    for parts in components:
        suffixes = (parts[start:] for start in reversed(range(len(parts))))
        names.append("/".join(next((s for s in suffixes if suffix_counts[s] == 1), parts)))
    return names


def trim_path(path: str) -> str:
    return _split_public_components(path)[-1]


def remove_private_text(message: str) -> str:
    """Reduces each path to its last component, and removes this user's and this host's names."""
    message = _PATH_IN_TEXT.sub(lambda match: trim_path(match[0]), message)
    for name in sorted(_get_private_names(), key=len, reverse=True):
        message = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", _PLACEHOLDER, message)
    return message


def _split_public_components(path: str) -> tuple[str, ...]:
    local_path = re.sub(r"^(?:[a-z][a-z0-9+]*://|\\\\|~)[^\\/]*|^[\w.@-]+:(?=[\\/])", "", path)
    parts = [part for part in re.split(r"[\\/]", local_path) if part not in ("", ".", "..")]
    private_names = _get_private_names()
    public_parts = tuple(
        part
        for parent, part in zip(["", *parts], parts, strict=False)
        if part not in private_names and parent not in _HOME_PARENTS
    )
    return public_parts or (_PLACEHOLDER,)


def _get_private_names() -> set[str]:
    host_name = socket.gethostname()
    user_names = {Path(os.environ.get(key, "")).name for key in ("HOME", "USER", "LOGNAME")}
    return {host_name, host_name.partition(".")[0], *user_names} - {""}
