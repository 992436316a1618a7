"""Parses `--config FILE_OR_NAME` and `--config.some.key=value` into setting overrides."""

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

from adageo_jax import configs
from adageo_jax.cli.arguments import format_flags, get_set_options
from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import flatten_mapping


def list_shipped_configs(directory: str) -> dict[str, Path]:
    paths = (Path(configs.__file__).parent / directory).glob("[a-z]*.py")
    return {path.stem: path for path in sorted(paths)}


SHIPPED_CONFIGS = list_shipped_configs(".")


def add_config_arguments(
    parser: argparse.ArgumentParser,
    shipped: dict[str, Path] = SHIPPED_CONFIGS,
    example: str = "memory.budget=600000",
) -> None:
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE_OR_NAME",
        help=f"an ml-collections config file, or one of: {', '.join(shipped)}. Each sets the keys "
        "that it assigns, in order, over the checkpoint's settings. Single settings apply last, "
        f"as in --config.{example}",
    )
    parser.set_defaults(takes_config=True)


def parse_config_overrides(
    args: argparse.Namespace, training: bool = False, shipped: dict[str, Path] = SHIPPED_CONFIGS
) -> dict[str, Any]:
    """Returns the settings of `--config` and `--config.KEY`, under dotted keys.

    One file serves every command, so its `train` section is dropped unless `training` is set.
    """
    overrides: dict[str, Any] = {}
    for name in args.config or ():
        values = read_config(name, shipped)
        if not training:
            values.pop("train", None)
        overrides.update(flatten_mapping(values))
    flags = get_set_options(args, *(name for name in vars(args) if name.startswith("config.")))
    return overrides | {name.removeprefix("config."): value for name, value in flags.items()}


def format_config_flags(args: argparse.Namespace) -> list[str]:
    return format_flags(args, [name for name in vars(args) if name.partition(".")[0] != "config"])


def read_config(name: str, shipped: dict[str, Path] = SHIPPED_CONFIGS) -> dict[str, Any]:
    from ml_collections import ConfigDict

    from adageo_jax.core.default_config import get_assigned_values

    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"config {name!r} is neither a file nor one of: {', '.join(shipped)}")
    # A config may import sibling files. Last in sys.path, they cannot shadow a package.
    if name not in shipped and (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.append(directory)
    try:
        namespace = runpy.run_path(str(path))
        config = namespace["get_config"]()
        config = config if isinstance(config, ConfigDict) else ConfigDict(config)
        reset_prefixes = tuple(f"{key}." for key in namespace.get("RESET_KEYS", ()))
        for key, value in flatten_mapping(config.to_dict()):
            if f"{key}.".startswith(reset_prefixes):
                config.update_from_flattened_dict({key: value})
        return get_assigned_values(config)
    except Exception as error:  # a config may raise any exception
        raise InputError(f"cannot run get_config() of {path}: {error!r}") from None
