"""`adageo replay`: run a policy over a directory of frames or a video."""

import argparse
import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments
from adageo_jax.cli.config_flags import add_config_arguments, parse_config_overrides
from adageo_jax.core import memory_usage
from adageo_jax.core.actions import Action
from adageo_jax.core.errors import InputError
from adageo_jax.core.progress import track_progress
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.data.camera_fit import validate_hfov
from adageo_jax.data.frames import DEFAULT_FPS, read_frames, read_image
from adageo_jax.data.served import ServedEpisode, is_served, list_served_episodes
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.policy.results import StepResult
from adageo_jax.settings import Settings

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_shared_arguments(parser, "checkpoint", required=True)
    help_text = "a step for each frame; or an episode that `adageo serve` recorded"
    add("--frames", type=Path, required=True, metavar="DIR_OR_VIDEO", help=help_text)
    help_text = "the navigation instruction (default: the recorded one)"
    add("--instruction", metavar="TEXT", help=help_text)
    add_shared_arguments(parser, "hfov", help="horizontal field of view (default: crop nothing)")
    help_text = "steps per second of a video of over 15 frames per second (default: 2)"
    add("--fps", type=_parse_fps, default=DEFAULT_FPS, metavar="N|all", help=help_text)
    help_text = "a new file for the retention signals and retained tokens"
    add("--signals", type=Path, metavar="FILE.npz", help=help_text)
    add_config_arguments(parser)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    if args.signals and args.signals.exists():
        raise InputError(f"{args.signals} already exists; choose another file for --signals")
    if args.signals and not args.signals.parent.is_dir():
        raise InputError(f"there is no directory {args.signals.parent} to write --signals in")
    recording = ServedEpisode.read(args.frames) if is_served(args.frames) else None
    instruction, hfov = _get_instruction(args, recording), _get_hfov(args, recording)
    frames, overrides = _read_frames(args, recording), parse_config_overrides(args)
    memory_usage.reserve_device_memory(memory_usage.HABITAT_MEMORY_FRACTION)
    checkpoint = Checkpoint(args.checkpoint)
    settings = _get_settings(checkpoint, recording, overrides)
    # This extra decoding pass is cheap relative to inference, and finds unreadable frames early.
    frame_count = sum(1 for _ in track_progress(frames, "checking", "frame"))
    if not frame_count:
        raise InputError(f"{args.frames} has no frames")
    if frame_count > settings.max_steps:
        raise InputError(
            f"{args.frames} has {frame_count} frames, but max_steps is {settings.max_steps}; "
            f"give --config.max_steps={frame_count}"
        )

    from adageo_jax.policy.policy import Policy
    from adageo_jax.policy.signal_dump import SignalDump

    logger.info("settings: %s", settings)
    policy = Policy.from_checkpoint(checkpoint, settings)
    episode, steps = policy.start(instruction, hfov), []
    dump = SignalDump(policy, episode, frame_count) if args.signals else None
    frames = _read_frames(args, recording)
    for name, frame in track_progress(frames, "replay", "frame", frame_count, "compiling"):
        try:
            steps.append(episode.step(frame))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if dump:
            dump.record_step()
    if dump:
        dump.write(args.signals)
    result = {
        "actions": [step.action for step in steps],
        "logprobs": [step.logprobs.tolist() for step in steps],
        "settings": policy.settings.model_dump(),
    }
    return result | {"recorded": _compare_with_recording(steps, recording)} if recording else result


def format_result(result: dict[str, Any]) -> str:
    lines = ["step  action      " + "".join(f"{action.name:>14}" for action in Action)]
    for step_index, action in enumerate(result["actions"]):
        cells = "".join(f"{logprob:14.4f}" for logprob in result["logprobs"][step_index])
        lines.append(f"{step_index:4}  {action.name:<12}{cells}")
    if "recorded" in result:
        lines.append(
            "{same_actions} of {steps} actions are the recording's, and log-probs differ from its "
            "by at most {largest_difference:.2g}".format_map(result["recorded"])
        )
    return "\n".join(lines)


def _parse_fps(text: str) -> float | None:
    if text == "all":
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number or `all`, not {text!r}")


def _get_instruction(args: argparse.Namespace, served: ServedEpisode | None) -> str:
    if not served and (episodes := list_served_episodes(args.frames)):
        raise InputError(f"{args.frames} holds recorded episodes; give one, such as {episodes[-1]}")
    if args.instruction is not None:
        if not args.instruction.strip():
            raise InputError("--instruction is empty")
        return args.instruction
    if not served:
        raise InputError("give --instruction: only a recording from `adageo serve` has its own")
    return served.header.instruction


def _get_hfov(args: argparse.Namespace, served: ServedEpisode | None) -> float | None:
    if not served:
        return validate_hfov(args.hfov)
    if args.hfov is not None:
        raise InputError(f"the frames in {args.frames} are already fitted; give no --hfov")
    # Recorded frames were fitted to the server's camera, which may differ from this policy's.
    return served.header.hfov and served.camera_and_motion[0].hfov


def _read_frames(
    args: argparse.Namespace, served: ServedEpisode | None
) -> Iterator[tuple[str, Any]]:
    if served:
        return ((str(path), read_image(path)) for path in served.list_frame_paths())
    return read_frames(args.frames, args.fps)


def _get_settings(
    checkpoint: Checkpoint, served: ServedEpisode | None, overrides: dict[str, Any]
) -> Settings:
    """Applies a recording's settings only if it was recorded with `checkpoint`."""
    recorded_settings: dict[str, Any] = {}
    if served and (
        served.header.checkpoint_fingerprint == checkpoint.storage_fingerprint  # release 0.5.0
        or served.header.checkpoint_fingerprint == checkpoint.fingerprint
    ):
        recorded_settings = dict(flatten_mapping(served.header.settings))
    return checkpoint.manifest.settings.override(recorded_settings | overrides)


def _compare_with_recording(steps: list[StepResult], served: ServedEpisode) -> dict[str, Any]:
    pairs = list(zip(steps, served.steps, strict=True))
    differences = (abs(step.logprobs - served_step.logprobs).max() for step, served_step in pairs)
    return {
        "steps": len(pairs),
        "same_actions": sum(step.action == served_step.chosen for step, served_step in pairs),
        "largest_difference": float(max(differences)),
    }
