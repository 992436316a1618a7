"""Plans a collection whose frames already exist as image files."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path, PurePath

from PIL import ExifTags, Image
from pydantic import Field

from adageo_jax.collect import plan
from adageo_jax.collect.plan import DROPPED, CollectionPlan, JobResult, Notes, group_by_key
from adageo_jax.core.actions import Action
from adageo_jax.core.errors import InputError
from adageo_jax.core.fingerprint import hash_files
from adageo_jax.data.camera_fit import fit_frame, warn_if_cropped
from adageo_jax.data.frames import list_image_files, validate_no_depth_images
from adageo_jax.data.image_metadata import drop_metadata
from adageo_jax.data.images import read_image
from adageo_jax.data.shards import ImageFormat, Route, encode_image
from adageo_jax.settings import Camera, Motion, Settings

logger = logging.getLogger(__name__)

JOBS_PER_BATCH = 16
HFOV_OPTION = "frame_hfov"  # absent from the `command.json` of release 0.5.0


class FrameSource(plan.JobItem):
    name: str
    directory: Path = Field(exclude=True)  # of its frames; excluded from the plan's checksum
    actions: tuple[Action | None, ...]  # one for each frame; empty if the directory is missing
    instructions: tuple[str, ...]
    # The camera and motion, if the recording stores them.
    camera_and_motion: tuple[Camera, Motion] | None = Field(default=None, exclude=True)

    @property
    def label(self) -> str:
        return PurePath(self.name).name if PurePath(self.name).is_absolute() else self.name

    def list_frames(self) -> list[Path]:
        return list_image_files(self.directory)[: len(self.actions)]

    def hash_frames(self) -> str:
        return hash_files(self.list_frames())


def plan_import(
    origin: str,
    sources: Sequence[FrameSource],
    settings: Settings,
    image_format: ImageFormat | None = None,
    hfov: float | None = None,
    *,
    keep_size: bool = False,
) -> CollectionPlan:
    """Frames, whose field of view is `hfov` if known, are fitted to `settings.camera`.

    `keep_size` resumes an import of release 0.5.0, which stored frames at their own size.
    """
    notes: Notes = defaultdict(list)
    usable = []
    for source in sources:
        instructions = tuple(text for text in source.instructions if text.strip())
        if not source.actions:
            notes[DROPPED + "no directory of frames"].append(source.label)
        elif not instructions:
            notes[DROPPED + "an empty instruction"].append(source.label)
        else:
            usable.append(source.model_copy(update={"instructions": instructions}))
    policy_camera, motion = _get_camera_and_motion(usable, settings)
    camera = policy_camera
    if usable:
        sample_path = usable[0].list_frames()[0]
        frame = read_image(sample_path)
        if not keep_size:
            fitted = fit_frame(frame, policy_camera, None if usable[0].camera_and_motion else hfov)
            warn_if_cropped(fitted, policy_camera, hfov)
            frame = fitted.rgb
        size = {"width": frame.shape[1], "height": frame.shape[0]}
        camera = Camera.parse(policy_camera.model_dump() | size, sample_path)
    jobs = group_by_key(usable, lambda source: source.actions)
    return CollectionPlan(
        source=origin,
        camera=camera,
        motion=motion,
        options={"image_format": image_format} | ({} if keep_size else {HFOV_OPTION: hfov}),
        generator=_FrameCopier(camera if keep_size else policy_camera, camera, hfov, image_format),
        batches=plan.split_into_batches(jobs, JOBS_PER_BATCH),
        episode_count=len(sources),
        notes=notes,
        hash_sources=lambda source: [(f"a frame of {source.label}", source.hash_frames())],
        is_import=True,
    )


def _get_camera_and_motion(
    sources: Sequence[FrameSource], settings: Settings
) -> tuple[Camera, Motion]:
    camera, motion = settings.camera, settings.motion
    if any(source.camera_and_motion is None for source in sources):
        logger.info(
            "the frames store no camera or motion, so these are assumed from the config: "
            "camera.hfov=%g camera.elevation=%g motion.forward=%g motion.turn=%g",
            *(camera.hfov, camera.elevation, motion.forward, motion.turn),
        )
    default = camera, motion
    labels_by_setup = {source.camera_and_motion or default: source.label for source in sources}
    if len(labels_by_setup) > 1:
        first, second, *_ = (
            f"{name} has {' '.join(map(str, setup))}" for setup, name in labels_by_setup.items()
        )
        raise InputError(f"{first}, but {second}; collect each camera and motion separately")
    return next(iter(labels_by_setup), default)


@dataclasses.dataclass
class _FrameCopier(plan.RouteGenerator):
    policy_camera: Camera
    dataset_camera: Camera  # smaller than `policy_camera` if `fit_frame` keeps the frames' size
    hfov: float | None
    image_format: ImageFormat | None

    def generate_routes(
        self, jobs: Sequence[Sequence[FrameSource]]
    ) -> Generator[JobResult, None, None]:
        for job in jobs:
            yield JobResult(self._read_routes(job), {})

    def _read_routes(self, job: Sequence[FrameSource]) -> Iterator[tuple[Route, Iterator[bytes]]]:
        groups = group_by_key(job, FrameSource.hash_frames) if len(job) > 1 else [list(job)]
        for group in groups:
            source, paths = group[0], group[0].list_frames()
            validate_no_depth_images(paths)
            texts = tuple(text for other in group for text in other.instructions)
            route = Route(name=source.label, actions=source.actions, instructions=texts)
            # The server has already applied the field of view of a recording that it stored.
            hfov = None if source.camera_and_motion else self.hfov
            yield route, (self._encode_frame(path, hfov) for path in paths)

    def _encode_frame(self, path: Path, hfov: float | None) -> bytes:
        frame = read_image(path)  # decoded in full, to detect corruption before training
        fitted, camera = fit_frame(frame, self.policy_camera, hfov), self.dataset_camera
        if fitted.rgb.shape[:2] != (camera.height, camera.width):
            raise InputError(
                f"{path} is {frame.shape[1]}x{frame.shape[0]}, but the dataset's frames are "
                f"{camera.width}x{camera.height}; give --hfov, or collect each size separately"
            )
        with Image.open(path) as image:
            file_format = "jpeg" if image.format == "MPO" else str(image.format).lower()
            is_plain = image.mode in ("RGB", "RGBA", "L") and file_format in ("jpeg", "png")
            is_unchanged = fitted.is_unchanged and self.image_format in (None, file_format)
            if is_plain and is_unchanged and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
                return drop_metadata(path.read_bytes())
        return encode_image(fitted.rgb, self.image_format or "png")  # lossless, as in `serve`
