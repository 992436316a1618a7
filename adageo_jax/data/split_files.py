"""Finds a split's files under VLN-CE's names, or under the suffixed names of derived datasets."""

import re
from pathlib import Path

_EXTENSIONS = (".json.gz", ".json", ".gz")  # in order of precedence


def find_standard_file(data: Path, split: str, role: str | None, tag: str = "") -> Path | None:
    # Copies of RxR-CE that hold only the guides often leave the role out of the names.
    suffixes = {None: ("", "_guide"), "guide": ("_guide", "")}.get(role, (f"_{role}",))
    return _find_first_file(data / split, [split + suffix + tag for suffix in suffixes])


def find_episode_files(data: Path, split: str, role: str | None) -> list[Path]:
    """Returns the file with the standard name, or else suffixed ones: `split_bertidx.json.gz`."""
    if standard_path := find_standard_file(data, split, role):
        return [standard_path]
    paths = []
    for path in sorted((data / split).glob("*.json*")):
        if path.name.endswith(_EXTENSIONS[:2]) and path.name.lower().startswith(split.lower()):
            tags = parse_name_tags(path, split)
            if "gt" not in tags and ("follower" in tags) == (role == "follower"):
                paths.append(path)
    return paths


def find_ground_truth_file(data: Path, split: str, role: str | None) -> Path | None:
    stems = [path.name.rpartition(".json")[0] for path in find_episode_files(data, split, role)]
    # R2R-CE's ground truth is in NAME_preprocessed, also for NAME_preprocessed_BERTidx.
    dataset_name = data.resolve().name.partition("_preprocessed")[0]
    preprocessed_directory = data.resolve().parent / f"{dataset_name}_preprocessed"
    return (
        _find_first_file(data / split, [f"{stem}_gt" for stem in stems])
        or find_standard_file(data, split, role, "_gt")
        or find_standard_file(preprocessed_directory, split, role, "_gt")
    )


def parse_name_tags(path: Path, split: str) -> list[str]:
    """Returns the tokens after `split` in the file name, such as `guide`, `en` and `json`."""
    return re.findall(r"[a-z0-9]+", path.name[len(split) :].lower())


def _find_first_file(directory: Path, stems: list[str]) -> Path | None:
    paths = (directory / (stem + extension) for stem in stems for extension in _EXTENSIONS)
    return next(filter(Path.is_file, paths), None)
