"""Reads the frame directories that JanusVLN and StreamVLN publish."""

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from adageo_jax.collect.importing import FrameSource
from adageo_jax.collect.motion import infer_motion
from adageo_jax.collect.plan import take_first
from adageo_jax.core.actions import Action
from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import read_json
from adageo_jax.data.episodes import Episode, ExternalSchema, read_episodes, read_ground_truth
from adageo_jax.data.frames import list_image_files
from adageo_jax.data.languages import ENGLISH, filter_by_language
from adageo_jax.settings import Motion

_JANUSVLN_FILE_STEM = re.compile(r"\D*(\d+)_(.*)")  # step_0007_TURN_LEFT
_RANK_FILE = re.compile(r"annotations_(\d+)\.json")


def read_janusvln(
    directory: Path,
    data: Path,
    split: str,
    motion: Motion,
    languages: Sequence[str] = ENGLISH,
    limit: int | None = None,
    split_episodes: list[Episode] | None = None,
) -> list[FrameSource]:
    """`directory/EPISODE_ID/` holds frames named by action. `split` gives the instructions."""
    if not directory.is_dir():
        raise InputError(f"there is no directory at {directory}")
    episodes = filter_by_language(languages, split_episodes or read_episodes(data, split), split)
    sources = {
        episode.episode_id: FrameSource(
            name=f"episode {episode.episode_id}",
            directory=directory / episode.episode_id,
            actions=_parse_actions_from_names(directory / episode.episode_id),
            instructions=(episode.instruction.instruction_text,),
        )
        for episode in take_first(limit, episodes)
    }
    # Frames that replay the ground truth were taken with its motion, which can be measured.
    truths = read_ground_truth(data, split, episodes, allow_gaps=True) or {}
    shared_ids = sources.keys() & truths
    replay_count = sum(truths[key].actions == sources[key].actions for key in shared_ids)
    recorded = infer_motion(episodes, truths) if replay_count > len(sources) / 2 else None
    if recorded and recorded != motion:
        raise InputError(
            f"the frames in {directory} replay ground truth that steps {recorded.forward:g} m and "
            f"turns {recorded.turn:g} degrees, not {motion.forward:g} and {motion.turn:g}; set "
            "--config.motion.forward and --config.motion.turn to match, or render the split"
        )
    return list(sources.values())


def _parse_actions_from_names(directory: Path) -> tuple[Action, ...]:
    if not directory.is_dir():
        return ()
    actions: list[Action] = []
    previous = None
    for path in list_image_files(directory):
        match = _JANUSVLN_FILE_STEM.fullmatch(path.stem.upper())
        if not match or match[2] not in Action.__members__:
            raise InputError(
                f"{path} names no known action; a name is like step_0007_TURN_LEFT.png, "
                f"with one of {', '.join(Action.__members__)}"
            )
        step = int(match[1])
        if step not in ((0, 1) if previous is None else (previous + 1,)):
            raise InputError(f"a frame is missing or repeated just before {path}")
        previous = step
        actions.append(Action[match[2]])
    return tuple(actions)


class _Annotation(ExternalSchema):
    video: str
    instructions: tuple[str, ...] | str
    actions: tuple[int, ...]  # the action before each frame, so -1 for the first


def read_streamvln(path: Path, limit: int | None = None) -> list[FrameSource]:
    """`path` is a file of annotations, or a directory with one such file or one for each rank."""
    entries = []
    for file in _find_annotation_files(path) if path.is_dir() else [path]:
        entries += [(file, index, values) for index, values in enumerate(_read_annotations(file))]
    if not entries:
        raise InputError(f"{path} holds none of StreamVLN's annotations")
    return [
        _parse_annotation(values, file.parent, f"{file}, entry {index}")
        for file, index, values in take_first(limit, entries)
    ]


def _find_annotation_files(directory: Path) -> list[Path]:
    merged_path = directory / "annotations.json"
    matches = filter(None, (_RANK_FILE.fullmatch(path.name) for path in directory.iterdir()))
    ranks = {int(match[1]) for match in matches}
    if merged_path.exists() or not ranks:
        return [merged_path]
    # With a gap in the ranks, one of these does not exist, and reading it reports that.
    paths = [directory / f"annotations_{rank}.json" for rank in range(len(ranks))]
    # Every rank appends a line to the summary for each episode, and writes its own file last.
    if (summary_path := directory / "summary.json").exists():
        annotated = {_get_video(entry) for path in paths for entry in _read_annotations(path)}
        for line in summary_path.read_bytes().splitlines():
            with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):
                if (video := _get_video(json.loads(line))) and video not in annotated:
                    raise InputError(
                        f"{summary_path} lists {video}, which no annotations_RANK.json does, so a "
                        "rank is missing or unfinished; remove the summary to import the rest"
                    )
    return paths


def _read_annotations(path: Path) -> list[object]:
    if not isinstance(content := read_json(path), list):
        raise InputError(f"{path} is not a list of StreamVLN's annotations")
    return content


def _get_video(entry: object) -> str:
    return str(entry.get("video", "")) if isinstance(entry, dict) else ""


def _parse_annotation(values: object, root: Path, location: str) -> FrameSource:
    entry = _Annotation.parse(values, location)
    if entry.actions[:1] != (-1,):
        raise InputError(f"{location}: the actions should start with -1")
    if unknown := set(entry.actions[1:]).difference(Action):
        raise InputError(f"{location}: unknown action {min(unknown)}; the actions are 0 to 3")
    actions = tuple(map(Action, entry.actions[1:]))
    directory = root / entry.video / "rgb"
    frame_count = len(list_image_files(directory)) if directory.is_dir() else 0
    if actions[-1:] != (Action.STOP,) or frame_count > len(actions):
        actions += (Action.STOP,)  # the last frame's label is usually omitted
    if frame_count and frame_count != len(actions):
        raise InputError(
            f"{location} has actions for {len(actions)} frames, but {directory} has {frame_count}"
        )
    texts = entry.instructions
    return FrameSource(
        name=entry.video,
        directory=directory,
        actions=actions if frame_count else (),
        instructions=(texts,) if isinstance(texts, str) else texts,
    )
