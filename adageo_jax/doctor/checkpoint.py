"""Checks that a checkpoint loads, runs, and assigns its probability mass to action tokens."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import adageo_jax
from adageo_jax.core.errors import AdaGeoError
from adageo_jax.data.episodes import Episode
from adageo_jax.doctor.check_result import CheckResult, create_check_result
from adageo_jax.policy.replica import CHECKED_STEP_COUNT
from adageo_jax.sim.scenes import open_simulator
from adageo_jax.sim.simulator import expert


def check_checkpoint(
    directory: str, overrides: Mapping[str, Any], scenes: Path, episode: Episode
) -> Iterator[CheckResult]:
    """Runs the policy on the expert's first frames of `episode`, in a generated house."""
    try:
        policy = adageo_jax.load(directory, overrides)
        settings = policy.settings
        policy_episode = policy.start(episode.instruction.instruction_text)
        yield CheckResult("checkpoint", "ok", f"{directory} is complete, and loads")
        masses = []
        with open_simulator(scenes, settings.camera, settings.motion) as simulator:
            simulator.reset(episode)
            step_count = min(CHECKED_STEP_COUNT, settings.max_steps)
            for action in itertools.islice(expert(simulator, episode), step_count):
                policy_episode.step(simulator.render())
                masses.append(policy_episode.action_share())
                simulator.step(action)
    except AdaGeoError as error:
        remedy = "fix the reported error; if the checkpoint is damaged, copy or convert it again"
        yield CheckResult("checkpoint", "failed", str(error), remedy)
        return
    remedy = (
        "convert the fine-tuned policy, not the base Qwen, from a directory that holds its own "
        "tokenizer.json; or train for longer"
    )
    yield create_check_result("action tokens", not min(masses).is_low, str(min(masses)), remedy)
