"""Camera frames, in time order, from a directory of images or a video."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from PIL import Image

from adageo_jax.core.errors import InputError
from adageo_jax.data.images import RgbArray, read_image

DEFAULT_FPS = 2.0
IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
_UNSUPPORTED_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dng", ".exr", ".heic", ".heif", ".hif"),
    *(".jxl", ".nef", ".orf", ".pfm", ".raf", ".rw2"),
)
_INTEGER = re.compile(r"(\d+)")
# Matches a decimal or an integer. Three or more dotted numbers, as in a date, are integers.
_DECIMAL = re.compile(r"((?<!\d\.)\d+\.\d+(?!\.?\d)|\d+)")
_DOTTED_PAIR = re.compile(r"(?<!\d)(?<!\d\.)(\d+)\.(\d+)(?!\.?\d)")
_MIN_TIMESTAMP = 1000  # a smaller constant integer part may be an episode index, not a time
_COPY_NAME = re.compile(r"(.*\d.*?) ?(?:\(\d+\)|(?:- )?copy(?: \d+)?)", re.IGNORECASE)
_DEPTH_NAME = re.compile("depth|disparity", re.IGNORECASE)


def read_frames(path: Path, fps: float | None = DEFAULT_FPS) -> Iterator[tuple[str, RgbArray]]:
    """Lazily yields each frame's name, for error messages, and its upright RGB pixels.

    Only a video of over 15 frames per second is sampled at `fps`. With None, no frame is skipped.
    """
    if fps is not None and not 0 < fps < math.inf:
        raise InputError(f"fps must be a positive number, not {fps}")
    if not path.exists():
        raise InputError(f"there is no directory or video at {path}")
    suffix = path.suffix.lower()
    is_image = suffix in IMAGE_SUFFIXES + _UNSUPPORTED_SUFFIXES and suffix != ".gif"
    if path.is_file() and not is_image:
        from adageo_jax.data.videos import read_video_frames  # PyAV is slow to import

        return read_video_frames(path, fps)
    files = list_image_files(path)
    validate_no_depth_images(files)
    return ((str(file), read_image(file)) for file in files)


def list_image_files(path: Path) -> list[Path]:
    """Sorts by the numbers in the file names: frame2 before frame10, and 0.25s before 0.5s."""
    # Strings are several times faster than `Path` objects, which matters for a million frames.
    directory, names = (path, os.listdir(path)) if path.is_dir() else (path.parent, [path.name])  # noqa: PTH208
    stems = {}
    for name in sorted(name for name in names if not name.startswith(".")):
        stem, dot, extension = name.rpartition(".")
        if (suffix := dot + extension.lower()) in _UNSUPPORTED_SUFFIXES:
            file = directory / name
            raise InputError(f"cannot read {file}: {suffix} is unsupported; convert it to JPEG")
        if suffix in IMAGE_SUFFIXES:
            stems[name] = stem
    if not stems:
        raise InputError(f"{path} holds no images ({', '.join(IMAGE_SUFFIXES)})")
    return [directory / name for name in _sort_by_time(directory, stems)]


def validate_no_depth_images(files: Sequence[Path]) -> None:
    """Rejects depth images among colour frames, by file name or a 16-bit grey image header."""
    for is_depth in (lambda file: _DEPTH_NAME.search(file.name), _is_16_bit_grey):
        depth_files = list(filter(is_depth, files))
        if 0 < len(depth_files) < len(files):
            raise InputError(
                f"{depth_files[0]} appears to be a depth image among colour frames; "
                "move depth images to another directory"
            )


def _is_16_bit_grey(file: Path) -> bool:
    with contextlib.suppress(Exception), Image.open(file) as image:  # `read_image` reports errors
        return image.mode.startswith("I")
    return False


def _sort_by_time(directory: Path, stems: Mapping[str, str]) -> list[str]:
    pattern, all_stems = _select_number_pattern(directory, stems.values()), set(stems.values())
    keys = {name: _split_numbers(stem, pattern) for name, stem in stems.items()}
    # A key starts and ends with the text around the numbers, such as "mask_" or "_left".
    is_numbered = len({key[1:-1] for key in keys.values() if len(key) > 1}) > 1
    names_by_time: dict[tuple[str | Decimal, ...], str] = {}
    for name, key in keys.items():
        if (copy := _COPY_NAME.fullmatch(stems[name])) and copy[1] in all_stems:
            raise InputError(f"{directory / name} appears to be a copy of {copy[1]}; remove one")
        time_key = key[1:-1] if is_numbered and len(key) > 1 else key
        if (other_name := names_by_time.setdefault(time_key, name)) != name:
            raise InputError(
                f"{directory / other_name} and {name} have the same frame number; "
                "keep one image for each step in the directory"
            )
    return sorted(keys, key=keys.__getitem__)


def _select_number_pattern(directory: Path, stems: Iterable[str]) -> re.Pattern[str]:
    """Decides whether a dot between digits is a decimal point or separates two counters."""
    matches = [match for stem in stems if "." in stem and (match := _DOTTED_PAIR.search(stem))]
    if not matches:
        return _DECIMAL
    integer_parts = {int(match[1]) for match in matches}
    fractions = {match[2] for match in matches} - {"0"}
    dotted_stems = sorted({match.string for match in matches})
    decimal_order, integer_order = (
        sorted(dotted_stems, key=functools.partial(_split_numbers, pattern=pattern))
        for pattern in (_DECIMAL, _INTEGER)
    )
    if len({_split_numbers(stem, _DECIMAL) for stem in dotted_stems}) < len(dotted_stems):
        return _INTEGER  # 1.1 and 1.10 both occur
    if decimal_order == integer_order or any(text.startswith("0") for text in fractions):
        return _DECIMAL
    # Variable-width decimals have no trailing zero; a timestamp's integer part varies or is 0.
    if any(text.endswith("0") for text in fractions):
        if 0 not in integer_parts:
            return _INTEGER
    elif len(integer_parts) > 1 or not 0 < min(integer_parts) < _MIN_TIMESTAMP:
        return _DECIMAL
    stem_a, stem_b = next(p for p in zip(decimal_order, integer_order, strict=True) if p[0] != p[1])
    raise InputError(
        f"the order of {stem_a} and {stem_b} in {directory} depends on whether the dot is a "
        "decimal point; pad the digits after it to one width"
    )


def _split_numbers(stem: str, pattern: re.Pattern[str]) -> tuple[str | Decimal, ...]:
    """Returns text at even indices, and numbers at odd indices."""
    parts = pattern.split(stem.casefold())
    return tuple(Decimal(part) if index % 2 else part for index, part in enumerate(parts))
