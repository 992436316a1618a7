"""The flags that several commands share."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from adageo_jax.core.errors import InputError


def create_integer_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"must be from {minimum} to {maximum:,}, not {text}")
        return int(text)

    parse_integer.__name__ = "integer"  # argparse reports "invalid integer value: ..."
    return parse_integer


def _make_flag(metavar: str, description: str, **options: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": description, **options}


# A checkpoint stays a string, because Path would collapse the "//" of a bucket URL.
SHARED_ARGUMENTS = {
    "checkpoint": _make_flag("DIR", "a converted or trained checkpoint"),
    "init": _make_flag("DIR", "the checkpoint to start from (default: random weights)"),
    "out": _make_flag("DIR", "a new directory, or one to resume", type=Path, required=True),
    "data": _make_flag("DIR", "contains SPLIT/SPLIT.json.gz, or RxR-CE's files", type=Path),
    "split": _make_flag("NAME", "such as train or val_unseen"),
    "scenes": _make_flag("DIR", "the root of the scene ids (default: DATA/scenes)", type=Path),
    "languages": _make_flag("LIST", "of RxR, such as en,hi or all (default: en)"),
    "limit": _make_flag("N", "use only the first N episodes", type=int),
    "habitat_python": _make_flag(
        "PATH",
        "run in Habitat, with this interpreter or launcher script "
        "(default: the built-in simulator, for generated houses)",
    ),
    "image_format": {"choices": ["jpeg", "png"], "help": "of the stored frames (default: jpeg)"},
    "workers": _make_flag("N", "the number of worker processes", type=int),
    "hfov": _make_flag("DEGREES", "the frames' horizontal field of view", type=float),
    "seed": _make_flag("N", "the random seed (default: 0)", type=int),
    "instruction_tokens": _make_flag(
        "N", "the instruction length in tokens (default: %(default)s)", type=int, default=40
    ),
    "allow_other_motion": {
        "action": "store_true",
        "help": "run a checkpoint with a step size or turn angle that it was not trained for",
    },
}


def add_shared_arguments(parser: argparse._ActionsContainer, *names: str, **overrides: Any) -> None:
    """Adds the flags `names` to a parser or group. `overrides` are `add_argument` options."""
    for name in names:
        parser.add_argument(format_flag_name(name), **SHARED_ARGUMENTS[name] | overrides)


def format_flag_name(name: str) -> str:
    return f"--{name}" if name.startswith("config.") else f"--{name.replace('_', '-')}"


def format_flags(args: argparse.Namespace, excluded: Collection[str]) -> list[str]:
    """Returns the flags that reproduce `args` in a child command."""
    flags = []
    for name, values in vars(args).items():
        if name in (*excluded, "json", "takes_config") or values is None or values is False:
            continue
        for value in values if isinstance(values, list) else [values]:
            flags.append(format_flag_name(name) + ("" if value is True else f"={value}"))
    return flags


def get_set_options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def validate_counts(args: argparse.Namespace, *names: str, maximum: int | None = None) -> None:
    for name, count in get_set_options(args, *names).items():
        if count < 1 or (maximum and count > maximum):
            expected = f"from 1 to {maximum}" if maximum else "at least 1"
            raise InputError(f"{format_flag_name(name)} must be {expected}, not {count}")
