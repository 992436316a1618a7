"""Reads users' recordings. Each is a directory with frames, an instruction and actions."""

import logging
import re
from pathlib import Path

import natsort

from adageo_jax.collect.importing import FrameSource
from adageo_jax.collect.plan import take_first
from adageo_jax.core.actions import Action
from adageo_jax.core.errors import InputError
from adageo_jax.data.frames import list_image_files, validate_no_depth_images
from adageo_jax.data.served import FRAMES_DIRECTORY, ServedEpisode, is_served

logger = logging.getLogger(__name__)

ACTIONS_FILE = "actions.txt"
_INSTRUCTION_FILE = re.compile(r"instruction[0-9]*\.txt")
_BACKUP_SUFFIXES = ("~", "#", ".bak", ".orig", ".swp")
_VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".ts", ".webm")
ACTIONS_BY_NAME = {
    name: action
    for action in Action
    for name in (action.name, action.name.rpartition("_")[2], str(action.value))
}


def read_recordings(directory: Path, limit: int | None = None) -> list[FrameSource]:
    """`directory` is one recording, or holds a directory for each."""
    if not directory.is_dir():
        raise InputError(f"there is no directory at {directory}")
    if (directory / ACTIONS_FILE).exists() or (directory / FRAMES_DIRECTORY).exists():
        recordings = [directory]
    else:
        recordings = [path for path in directory.iterdir() if path.is_dir() and path.name[0] != "."]
    if not recordings:
        raise InputError(
            f"{directory} holds no recordings; each is a directory with "
            f"{FRAMES_DIRECTORY}/, instruction.txt and {ACTIONS_FILE}"
        )
    selected = take_first(limit, natsort.natsorted(sorted(recordings)))
    sources = [_read_served_episode(p) if is_served(p) else _read_recording(p) for p in selected]
    labelled = [source for source in sources if source is not None]
    if not labelled:
        raise InputError(
            f"no episode in {directory} has an operator's action, and only those become labels"
        )
    if skipped := len(sources) - len(labelled):
        logger.info("left out: %d of %d episodes, with no operator's action", skipped, len(sources))
    return labelled


def _read_served_episode(directory: Path) -> FrameSource | None:
    """Only the operator's actions become labels, since the policy's may be wrong."""
    episode = ServedEpisode.read(directory)
    labelled = [step for step, action in enumerate(episode.operator) if action is not None]
    if not labelled:
        return None
    return FrameSource(
        name=directory.resolve().name,
        directory=episode.list_frame_paths()[0].parent,
        actions=tuple(episode.operator[: labelled[-1] + 1]),  # no window has a later frame
        instructions=(episode.header.instruction,),
        camera_and_motion=episode.camera_and_motion,
    )


def _read_recording(recording: Path) -> FrameSource:
    path, directory = recording / ACTIONS_FILE, recording / FRAMES_DIRECTORY
    actions = _read_actions(path)
    if not directory.is_dir():
        for video in sorted(recording.iterdir()):
            if video.suffix.lower() in _VIDEO_SUFFIXES:
                raise InputError(
                    f"{video} is a video, which does not record at which frame each action was "
                    f"taken; save one image for each action in {directory}"
                )
        raise InputError(f"there is no directory of frames at {directory}")
    if len(files := list_image_files(directory)) != len(actions):
        validate_no_depth_images(files)
        raise InputError(
            f"{path} has {len(actions)} actions, but {directory} has {len(files)} frames; "
            "give the action taken after each frame, with `stop` for the last"
        )
    if actions.count(Action.STOP) != 1 or actions[-1] != Action.STOP:
        raise InputError(f"{path}: the last action must be `stop`, and no other")
    return FrameSource(
        name=recording.resolve().name,
        directory=directory,
        actions=actions,
        instructions=tuple(map(_read_instruction, _find_instruction_files(recording))),
    )


def _find_instruction_files(recording: Path) -> list[Path]:
    paths = []
    for path in sorted(recording.iterdir()):
        is_ignored = path.name.startswith((".", "~")) or path.name.endswith(_BACKUP_SUFFIXES)
        if _INSTRUCTION_FILE.fullmatch(path.name):
            paths.append(path)
        elif "instruction" in path.name.lower() and not is_ignored:
            raise InputError(
                f"{path} is not a valid instruction file name; rename it to instruction.txt, "
                "instruction2.txt and so on, or move it out of the recording's directory"
            )
    return natsort.natsorted(paths, lambda path: path.stem) or [recording / "instruction.txt"]


def _read_actions(path: Path) -> tuple[Action, ...]:
    actions = []
    for line_number, line in enumerate(_read_text(path).splitlines(), 1):
        for entry in filter(None, map(str.strip, re.split("[,;]", line.partition("#")[0]))):
            name = re.sub(r"[\s_-]+", "_", entry.upper())
            if name not in ACTIONS_BY_NAME:
                raise InputError(
                    f"{path}, line {line_number}: unknown action {entry[:40]!r}; "
                    "write forward, left, right or stop, one to a line"
                )
            actions.append(ACTIONS_BY_NAME[name])
    return tuple(actions)


def _read_instruction(path: Path) -> str:
    if not (text := " ".join(_read_text(path).split())):
        raise InputError(f"{path} is empty")
    return text


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it with that encoding") from None
