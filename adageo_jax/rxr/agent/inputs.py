"""Input paths of training and prediction. Imports no JAX, so that validation is fast."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import validate_output_directory
from adageo_jax.rxr.agent.config import AgentConfig, Experiment

RUN_FILE = "rxr_run.json"


@dataclasses.dataclass(frozen=True)
class FeaturePaths:
    views: Path | None = None
    text: Path | None = None

    def select_for_agent(self, config: AgentConfig) -> "FeaturePaths":
        """Drops the paths that `config` does not use, so ablations accept the same arguments."""
        if config.vision and not self.views:
            raise InputError("agent.vision is true, so the agent needs --view-features")
        if config.text == "features" and not self.text:
            raise InputError("agent.text is features, so the agent needs --text-features")
        uses_views, uses_text = config.vision, config.text == "features"
        return FeaturePaths(self.views if uses_views else None, self.text if uses_text else None)


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    experiment: Experiment
    graphs: Path
    annotations: Sequence[Path]
    out: Path
    followers: Sequence[Path] = ()
    features: FeaturePaths = dataclasses.field(default_factory=FeaturePaths)
    pose_traces: Path | None = None
    validation: Sequence[Path] = ()

    def __post_init__(self) -> None:
        training = self.experiment.train
        self.features.select_for_agent(self.experiment.agent)
        if bool(self.pose_traces) != bool(training.view_attention or training.text_attention):
            raise InputError(
                "--pose-traces requires train.view_attention or text_attention, and vice versa"
            )
        if bool(self.followers) != (training.paths != "guide"):
            hint = "omit --followers" if self.followers else "pass --followers, or use guide"
            raise InputError(f"train.paths is {training.paths}: {hint}")
        # The pattern also matches the temporary file of a run that was killed at startup.
        if not any(self.out.glob(f"*{RUN_FILE}*")):
            validate_output_directory(self.out)
