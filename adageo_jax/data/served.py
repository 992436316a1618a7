"""Episodes that `adageo serve` recorded: one directory each, consistent after every step."""

import contextlib
import datetime
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple, Self

from adageo_jax.core import file_io
from adageo_jax.core.actions import Action
from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import FrozenSchema
from adageo_jax.data.frames import list_image_files
from adageo_jax.settings import Camera, Motion

FORMAT_VERSION = 1
EPISODE_FILE, STEPS_FILE, FRAMES_DIRECTORY = "served.json", "steps.jsonl", "frames"


class ServedHeader(FrozenSchema):
    format_version: int = FORMAT_VERSION
    instruction: str
    hfov: float | None  # of the robot's camera, if the client sent it
    checkpoint: str  # the checkpoint directory's name; release 0.5.0 stored the absolute path
    checkpoint_fingerprint: int
    settings: dict[str, Any]  # `Settings`, with only a label for a plug-in


class ServedStep(FrozenSchema):
    step: int
    chosen: Action  # the action that the policy predicted
    answered: Action  # the action sent to the client: `chosen`, or STOP at `max_steps`
    logprobs: tuple[float, float, float, float]
    time: float  # Unix time in seconds


class _OperatorOverride(FrozenSchema):
    step: int
    operator: Action


class ServedEpisode(NamedTuple):
    directory: Path
    header: ServedHeader
    steps: list[ServedStep]
    operator: list[Action | None]  # the operator's override at each step, if any

    @classmethod
    def read(cls, directory: Path) -> Self:
        values = file_io.read_json(path := directory / EPISODE_FILE)
        if isinstance(values, dict) and values.get("format_version", 1) != FORMAT_VERSION:
            raise InputError(f"{path} has another format version; upgrade adageo-jax to read it")
        header = ServedHeader.parse(values, path)
        return cls(directory, header, *_read_steps(directory / STEPS_FILE))

    @property
    def camera_and_motion(self) -> tuple[Camera, Motion]:
        settings, path = self.header.settings, self.directory / EPISODE_FILE
        camera = Camera.parse(settings.get("camera"), f"{path}, camera")
        return camera, Motion.parse(settings.get("motion"), f"{path}, motion")

    @property
    def executed_actions(self) -> list[Action]:
        pairs = zip(self.steps, self.operator, strict=True)
        return [step.answered if action is None else action for step, action in pairs]

    def list_frame_paths(self) -> list[Path]:
        """Returns one frame path per step. An extra frame left by a killed server is ignored."""
        files = list_image_files(self.directory / FRAMES_DIRECTORY)[: len(self.steps)]
        if [file.stem for file in files] != [_format_frame_stem(step.step) for step in self.steps]:
            raise InputError(
                f"{self.directory / FRAMES_DIRECTORY} must have one frame for each of its "
                f"{len(self.steps)} steps, and no other image"
            )
        return files


def is_served(directory: Path) -> bool:
    return (directory / EPISODE_FILE).exists()


def list_served_episodes(directory: Path) -> list[Path]:
    subdirectories = (path.parent for path in directory.glob(f"[!.]*/{EPISODE_FILE}"))
    return [directory] if is_served(directory) else sorted(subdirectories)


class ServedWriter:
    """Each `add_` method syncs before it returns. The first step creates the directory."""

    def __init__(self, directory: Path, header: ServedHeader) -> None:
        self.name, self._directory, self._header = directory.name, directory, header
        self._step_count = 0

    def set_frame_size(self, width: int, height: int) -> None:
        """Stores the actual frame size, which may be below the camera's. Call before `add_step`."""
        settings = self._header.settings
        camera = settings["camera"] | {"width": width, "height": height}
        self._header = self._header.model_copy(update={"settings": settings | {"camera": camera}})

    def add_step(
        self, suffix: str, image: bytes, chosen: Action, answered: Action, logprobs: list[float]
    ) -> None:
        with contextlib.ExitStack() as stack:
            directory = self._directory
            if not self._step_count:
                directory = stack.enter_context(file_io.write_directory_atomically(directory))
                (directory / FRAMES_DIRECTORY).mkdir()
                file_io.write_json(directory / EPISODE_FILE, self._header.model_dump())
            path = directory / FRAMES_DIRECTORY / (_format_frame_stem(self._step_count) + suffix)
            with file_io.write_file_atomically(path) as temporary_path:
                temporary_path.write_bytes(image)
            fields = {"chosen": chosen, "answered": answered, "logprobs": logprobs}
            _append_record(directory, step=self._step_count, **fields, time=round(time.time(), 3))
        self._step_count += 1

    def add_override(self, step_index: int, action: Action) -> None:
        _append_record(self._directory, step=step_index, operator=action)


class RecordingDirectory:
    """The parent directory of recorded episodes. Concurrent servers may share it."""

    def __init__(self, directory: Path, **header_fields: Any) -> None:
        """`header_fields` are the `ServedHeader` fields that all episodes share."""
        try:
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError as error:
            raise InputError(f"cannot record in {directory}: {error.strerror}") from None
        self._directory, self._header_fields = directory, header_fields

    def create_writer(self, episode_id: str, instruction: str, hfov: float | None) -> ServedWriter:
        name = f"{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S}-{episode_id[:8]}"
        header = ServedHeader(instruction=instruction, hfov=hfov, **self._header_fields)
        return ServedWriter(self._directory / name, header)


def _format_frame_stem(step_index: int) -> str:
    return f"{step_index:05}"


def _append_record(directory: Path, **record: Any) -> None:
    with (directory / STEPS_FILE).open("ab") as file:
        file.write(json.dumps(record).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def _read_steps(path: Path) -> tuple[list[ServedStep], list[Action | None]]:
    steps: list[ServedStep] = []
    operator: list[Action | None] = []
    for line_number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        source = f"{path}, line {line_number}"
        try:
            values = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError):
            if not line.endswith(b"\n"):
                break  # truncated by a full disk or SIGKILL, before the response was sent
            raise InputError(f"{source} is not JSON") from None
        if isinstance(values, dict) and "operator" in values:
            override = _OperatorOverride.parse(values, source)
            if not 0 <= override.step < len(steps):
                raise InputError(f"{source}: there is no step {override.step} before it")
            operator[override.step] = override.operator
        elif values is not None:
            steps.append(ServedStep.parse(values, source))
            operator.append(None)
            if steps[-1].step != len(steps) - 1:
                raise InputError(f"{source} should be step {len(steps) - 1}")
    if not steps:
        raise InputError(f"{path} holds no step")
    return steps, operator
