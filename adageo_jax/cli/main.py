"""Parses the command line, runs a command, and prints its result or error.

A command is a module with the functions `add_arguments`, `run_command` and `format_result`.
A result whose `ok` is false is printed too, but the command fails.
Only the selected module is imported, which keeps `adageo --help` fast.
A package with `COMMANDS` of its own is a group of commands.
"""

import argparse
import importlib
import json
import logging
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from adageo_jax.core.errors import AdaGeoError, InputError
from adageo_jax.core.signals import StoppedBySignal, discard_closed_output, raise_on_stop_signals

logger = logging.getLogger("adageo_jax")

COMMANDS = {
    "convert": "convert PyTorch checkpoints to this package's format",
    "replay": "run a policy over a directory of frames or a video",
    "serve": "serve a policy to robots over HTTP",
    "houses": "generate houses and episodes to navigate in",
    "collect": "render expert trajectories, or import recorded ones, for training",
    "train": "train a policy on trajectories",
    "dagger": "alternate training with expert labelling of the policy's rollouts",
    "plan": "estimate a config's device memory and FLOPs, with no device",
    "bench": "time a step, training or evaluation, against a PyTorch baseline",
    "export": "write a checkpoint in the authors' PyTorch layout",
    "demo": "generate houses, train a small policy in them and evaluate it",
    "eval": "evaluate a policy or the expert on a split of episodes",
    "sweep": "evaluate every row of one of the paper's tables",
    "report": "write an HTML report of one or more runs",
    "rxr": "Room-Across-Room on navigation graphs: data, routes, scores and its agent",
    "doctor": "check the devices, Habitat, the data and a checkpoint",
}


class CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


class VersionAction(argparse.Action):
    """Unlike argparse's version action, reads the package metadata only when invoked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"adageo {version('adageo-jax')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    _configure_logging()
    try:
        with raise_on_stop_signals():
            result = _run_command(list(sys.argv[1:] if argv is None else argv))
    except (AdaGeoError, OSError) as error:
        print(f"adageo: error: {error}", file=sys.stderr)
        return 1
    except (StoppedBySignal, KeyboardInterrupt) as error:
        stop_error = error if isinstance(error, StoppedBySignal) else StoppedBySignal(signal.SIGINT)
        discard_closed_output()
        logger.info("adageo: %s", stop_error)
        return 128 + stop_error.signal_number
    return 0 if result.get("ok", True) else 1


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    if not sys.stderr.isatty():
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [handler], False


def _run_command(argv: list[str]) -> dict[str, Any]:
    names, description, choices = list[str](), "AdaGeoVLN in JAX.", COMMANDS
    while choices:
        parser = CommandParser(prog=" ".join(["adageo", *names]), description=description)
        parser.add_argument("--version", action=VersionAction, nargs=0, help="print the version")
        commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
        for name, summary in choices.items():
            commands.add_parser(name, help=summary)
        names.append(parser.parse_args(argv[len(names) :][:1]).command)
        command = importlib.import_module(".".join(["adageo_jax.cli", *names]))
        description, choices = choices[names[-1]], getattr(command, "COMMANDS", {})

    program = " ".join(["adageo", *names])
    parser = CommandParser(prog=program, description=description, allow_abbrev=False)
    command.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    for flag in {argument.partition("=")[0] for argument in argv}:
        if flag.startswith("--config.") and parser.get_default("takes_config"):
            parser.add_argument(flag, help=argparse.SUPPRESS)
    args = parser.parse_args(argv[len(names) :])

    result = command.run_command(args)
    print(json.dumps(result, allow_nan=False) if args.json else command.format_result(result))
    return result
