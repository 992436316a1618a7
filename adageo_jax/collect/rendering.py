"""Plans a collection that renders episodes in the format of VLN-CE."""

import functools
import logging
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from adageo_jax.collect import plan
from adageo_jax.collect.labeling import ExpertLabeler
from adageo_jax.collect.motion import infer_motion
from adageo_jax.collect.plan import DROPPED, CollectionPlan, Notes, group_by_key, take_first
from adageo_jax.collect.rollouts import Learner, RouteRenderer, Task
from adageo_jax.core.errors import InputError
from adageo_jax.data.episodes import Episode, read_episodes, read_ground_truth
from adageo_jax.data.languages import ENGLISH, filter_by_language
from adageo_jax.data.shards import ImageFormat
from adageo_jax.settings import Settings
from adageo_jax.sim.scenes import check_scenes, find_scene_directory, hash_scene, open_simulator

logger = logging.getLogger(__name__)

MAX_STARTS_PER_BATCH = 200  # a scene with more start poses is split between workers


def plan_rendering(
    data: Path,
    split: str,
    settings: Settings,
    *,
    scenes: Path | None = None,
    habitat_python: str | None = None,
    languages: Sequence[str] = ENGLISH,
    limit: int | None = None,
    image_format: ImageFormat = "jpeg",
    noise: float = 0.0,
    seed: int = 0,
    sample: int | None = None,
    pupil: Learner | None = None,
    split_episodes: list[Episode] | None = None,
) -> CollectionPlan:
    """The arguments are the options of `adageo collect`, and the split if it is already read."""
    if not 0 <= noise < 1:
        raise InputError(f"--noise must be at least 0 and under 1, not {noise}")
    episodes = filter_by_language(languages, split_episodes or read_episodes(data, split), split)
    selected = take_first(limit, episodes)
    if sample is not None and sample < 1:
        raise InputError(f"--sample must be at least 1, not {sample}")
    if sample is not None and sample < len(selected):
        indices = random.Random(seed).sample(range(len(selected)), sample)
        selected = [selected[index] for index in sorted(indices)]
    truths = read_ground_truth(data, split, episodes, allow_gaps=True) or {}
    recorded_motion = infer_motion(episodes, truths)
    if recorded_motion:
        forward, turn = recorded_motion.forward, recorded_motion.turn
        logger.info("the ground truth steps %g m and turns %g degrees", forward, turn)

    notes: Notes = defaultdict(list)
    tasks = []
    for episode in selected:
        truth = truths.get(episode.episode_id)
        if not episode.instruction.instruction_text.strip():
            notes[DROPPED + "an empty instruction"].append(episode.episode_id)
        elif not (episode.goals or truth):
            notes[DROPPED + "no goal"].append(episode.episode_id)
        else:
            tasks.append(Task(episode=episode, truth=truth))
    scenes = scenes or find_scene_directory(data)
    check_scenes(scenes, [task.episode for task in tasks], habitat_python)

    batches = []
    for scene_tasks in group_by_key(tasks, lambda task: task.episode.scene_id):
        jobs = group_by_key(scene_tasks, lambda task: task.start_pose)
        batches += plan.split_into_batches(jobs, MAX_STARTS_PER_BATCH)
    camera, motion = settings.camera, settings.motion
    renderer = RouteRenderer(
        functools.partial(open_simulator, scenes, camera, motion, habitat_python),
        bool(habitat_python),
        ExpertLabeler(recorded_motion, settings.max_steps, noise, seed),
        image_format,
        pupil,
        [task.episode.instruction.instruction_text for task in tasks if pupil],
    )
    options: dict[str, Any] = {"image_format": image_format, "max_steps": settings.max_steps}
    options |= {"noise": noise, "seed": seed}
    if pupil:
        options |= {"checkpoint": pupil.fingerprint, "expert_share": pupil.expert_probability}
        options["settings"] = settings.model_dump()
    simulator_name = "Habitat" if habitat_python else "the built-in simulator"
    hash_scene_once = functools.cache(hash_scene)

    def hash_sources(task: Task) -> Iterator[tuple[str, str]]:
        path = task.episode.get_scene_path(scenes)
        yield f"scene {path.name}", hash_scene_once(path)

    return CollectionPlan(
        source=f"split {split}, rendered in {simulator_name}",
        camera=camera,
        motion=motion,
        options=options,
        generator=renderer,
        batches=batches,
        episode_count=len(selected),
        notes=notes,
        hash_sources=hash_sources,
        legacy_options={"checkpoint": pupil.storage_fingerprint} if pupil else {},
        supports_workers=pupil is None,
    )
