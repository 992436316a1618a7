"""The file with which Orbax marks a complete save."""

from etils import epath


def clear_commit_marker(directory: epath.Path) -> None:
    """Removes the absolute path from the marker. Orbax checks only that the file exists."""
    if (marker_path := directory / "commit_success.txt").exists():
        marker_path.write_text("complete\n")
