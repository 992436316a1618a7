"""`adageo eval`: score a policy or the expert on a split of episodes."""

import argparse
import logging
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments, create_integer_parser, get_set_options
from adageo_jax.cli.config_flags import add_config_arguments, parse_config_overrides
from adageo_jax.core import memory_usage
from adageo_jax.core.actions import LOW_ACTION_PROBABILITY
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.data.episodes import get_default_role
from adageo_jax.data.languages import parse_list
from adageo_jax.eval.evaluation import Evaluation, EvaluationRequest
from adageo_jax.eval.protocols import PROTOCOLS, EvaluationProtocol
from adageo_jax.eval.runs import StoredRun, validate_run_directory
from adageo_jax.eval.selection import Shard
from adageo_jax.rollout.errors import exit_without_busy_workers
from adageo_jax.settings import Settings

logger = logging.getLogger(__name__)

_INPUT_OPTIONS = ("data", "split", "checkpoint", "scenes", "habitat_python", "limit", "record")
_RUN_OPTIONS = ("in_flight", "worker_timeout", "teacher_forced", "allow_other_motion")
_METRIC_LABELS = {
    "ne": "NE (m)",
    "os": "OS",
    "sr": "SR",
    "spl": "SPL",
    "ndtw": "nDTW",
    "sdtw": "SDTW",
    "path_length": "length (m)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    agents = parser.add_mutually_exclusive_group(required=True)
    add_shared_arguments(agents, "checkpoint")
    agents.add_argument("--agent", choices=["expert"], help="the expert follows the reference path")
    add_shared_arguments(parser, "out")
    help_text = "execute the ground truth's actions, "
    help_text += "and report the policy's accuracy for each action"
    parser.add_argument("--teacher-forced", action="store_true", help=help_text)
    add_run_arguments(parser)
    add_config_arguments(parser)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `adageo sweep` forwards."""
    group = parser.add_argument_group("episodes")
    add_shared_arguments(group, "data", "split", required=True)
    group.add_argument("--role", choices=["guide", "follower"], help="of RxR (default: guide)")
    help_text = "of RxR, such as hi,te or all (default: by protocol)"
    add_shared_arguments(group, "languages", help=help_text)
    group.add_argument("--only-scenes", metavar="LIST", help="such as zsNo4HB9uLZ,2azQ1b91cZZ")
    group.add_argument("--episodes", metavar="LIST", help="only these ids, such as 7,12")
    add_shared_arguments(group, "limit")

    group = parser.add_argument_group("protocol")
    group.add_argument(
        "--protocol",
        choices=["own", "r2r", "rxr", "rxr-habitat"],
        help="the checkpoint's own settings, the paper's for R2R-CE or RxR-CE, or the official "
        "RxR-Habitat rules (default: for RxR-CE's files rxr, or rxr-habitat on a test split; "
        "otherwise own)",
    )
    group.add_argument("--dtw", choices=["exact", "fastdtw"], help="published scores use fastdtw")
    add_shared_arguments(group, "allow_other_motion")

    group = parser.add_argument_group("running")
    add_shared_arguments(group, "scenes", "habitat_python")
    add = group.add_argument
    add("--shard", metavar="I/N", help="run one of N shards; their jobs share --out")
    help_text = "concurrent episodes per device (default: automatic)"
    add("--in-flight", type=create_integer_parser(1, 64), metavar="N", help=help_text)
    help_text = "without a reply, after which a Habitat worker is replaced (default: 300)"
    add("--worker-timeout", type=create_integer_parser(1, 86400), metavar="SECONDS", help=help_text)
    help_text = "record the first N episodes' video and cache retention, for `adageo report`"
    add("--record", type=create_integer_parser(0, 10**9), metavar="N", help=help_text)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    memory_usage.reserve_device_memory(memory_usage.HABITAT_MEMORY_FRACTION)
    protocol = _select_protocol(args)
    request = EvaluationRequest(
        output_directory=args.out,
        protocol=protocol,
        overrides=_resolve_overrides(args, protocol),
        episodes=None if args.episodes is None else parse_list(args.episodes),
        only_scenes=None if args.only_scenes is None else parse_list(args.only_scenes),
        shard=None if args.shard is None else Shard.parse(args.shard),
        **get_set_options(args, *_INPUT_OPTIONS, *_RUN_OPTIONS),
    )
    evaluation = Evaluation(request)
    with exit_without_busy_workers():
        return evaluation.run() | {"out": str(args.out)}


def _resolve_overrides(args: argparse.Namespace, protocol: EvaluationProtocol) -> dict[str, Any]:
    """Merges the setting overrides in increasing precedence: configs, `protocol`, then flags."""

    def read_overrides(configs: list[str] | None) -> dict[str, Any]:
        return parse_config_overrides(argparse.Namespace(**vars(args) | {"config": configs}))

    flags, protocol_values = read_overrides(None), protocol.overrides
    validate_run_directory(args.out)
    stored_run = StoredRun(args.out)
    if args.config and stored_run.initial_format_version == 2 and stored_run.read_finished_ids():
        # Format 2 applied only the last config, which set every key.
        stored_settings = dict(flatten_mapping(stored_run.description["settings"]))
        return stored_settings | read_overrides(args.config[-1:]) | protocol_values | flags
    config_values = read_overrides(args.config)
    if args.protocol is None:
        # A default protocol does not replace a camera or motion value set by a config, unless
        # that value equals the package default, as in a copy of `paper`.
        for key, default in flatten_mapping(Settings().model_dump(include={"camera", "motion"})):
            if config_values.get(key, default) != default:
                protocol_values.pop(key, None)
    overrides = config_values | protocol_values | flags
    for key, value in config_values.items():
        if overrides[key] != value:
            logger.warning(
                "WARNING: protocol %s sets %s=%s, and not the config's %s; to change that, "
                "give --config.%s",
                *(protocol.name, key, overrides[key], value, key),
            )
    return overrides


def _select_protocol(args: argparse.Namespace) -> EvaluationProtocol:
    role = args.role or get_default_role(args.data, args.split)
    languages = None if args.languages is None else parse_list(args.languages)
    changes = {"role": role, "dtw": args.dtw, "languages": languages}
    rxr_name = "rxr-habitat" if args.split.startswith("test") else "rxr"  # leaderboard protocol
    protocol = PROTOCOLS[args.protocol or (rxr_name if role else "own")]
    return protocol.model_copy(update={k: v for k, v in changes.items() if v is not None})


def format_result(result: dict[str, Any]) -> str:
    lines = [
        "{episodes} of {split_episodes} {split} episodes, {agent}, {simulator} simulator, "
        "protocol {protocol[name]}".format_map(result)
    ]
    if not result["complete"]:
        count = result["chosen_episodes"] - result["episodes"]
        lines.append(f"INCOMPLETE: {count} episodes belong to other shards, and are not counted")
    if "accuracy" in result:
        lines += ["Accuracy along the ground truth", *_format_metrics(result["accuracy"])]
        for key, label in ("followed", "left to the path follower"), ("dropped", "dropped"):
            for reason, count in result[key].items():
                lines.append(f"  {label}: {count:,} episodes, with {reason}")
    elif result["sr"] is not None:
        lines += _format_metrics({label: result[key] for key, label in _METRIC_LABELS.items()})
    return "\n".join([*lines, *_format_remarks(result), f"Results are in {result['out']}"])


def _format_metrics(values: dict[str, float | None]) -> list[str]:
    return [
        f"  {label:<13}{'not measured' if value is None else f'{value:6.2f}'}"
        for label, value in values.items()
    ]


def _format_remarks(result: dict[str, Any]) -> list[str]:
    remarks = {
        "unreachable": "Unreachable goals: {unreachable} (failures, and left out of NE)",
        "ndtw": "DTW: {protocol[dtw]}",
        "predictions": "With no goals, it is not scored. Predictions are in {out}/{predictions}",
        "not_for_leaderboard": "DO NOT SUBMIT them: {not_for_leaderboard}",
        "steps_per_second": "{steps_per_second:.1f} steps a second on each device, which waited "
        "{policy_waiting:.1f}% of the time",
    }
    lines = [text.format_map(result) for key, text in remarks.items() if result.get(key)]
    if (mass := result["action_share"]) is not None and mass < LOW_ACTION_PROBABILITY:
        lines.append(
            f"WARNING: the action tokens got only {mass:.1%} of the model's probability; "
            "see `adageo doctor --checkpoint`"
        )
    if result["simulator"] == "habitat" and result["departures"] and result["sr"] is not None:
        lines.append(f"Not comparable with the paper. {' '.join(result['departures'])}")
    return lines
