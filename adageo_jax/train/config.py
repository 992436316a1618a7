"""The training config. The defaults are the paper's hyperparameters."""

from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import FrozenSchema
from adageo_jax.models.config import PAPER_FUSION
from adageo_jax.policy.checkpoint import MAX_STREAM_FRAMES, CheckpointMetadata
from adageo_jax.rollout.controllers import DEFAULT_EXPERT_PROBABILITY
from adageo_jax.settings import Settings
from adageo_jax.train.sizes import PAPER_SIZES, ModelSizes


class OptimizerConfig(FrozenSchema):
    learning_rate: PositiveFloat = 2e-5  # the peak of the cosine schedule
    merger_learning_rate: PositiveFloat = 1e-5
    muon_learning_rate: PositiveFloat | None = None  # if given, Muon trains the linear layers
    warm_up: float = Field(default=0.03, ge=0, lt=1)  # fraction of the steps
    weight_decay: NonNegativeFloat = 0.01
    clip: PositiveFloat = 1.0  # the maximum global gradient norm


class LoraConfig(FrozenSchema):
    rank: int = Field(default=0, ge=0, le=1024)  # 0 fine-tunes all decoder weights
    alpha: PositiveFloat = 64.0  # an update is scaled by alpha / rank


class AuxiliaryTrainingConfig(FrozenSchema):
    """Auxiliary losses and augmentation for training from scratch. The paper uses none."""

    inflection_repeats: int = Field(default=1, ge=1, le=20)  # oversampling of action changes
    early_stops: int = Field(default=0, ge=0)  # steps before the last that are labeled STOP too
    mirror: bool = False  # flips half of the windows, and swaps the words "left" and "right"
    frame_loss: NonNegativeFloat = 0.0  # image tokens predict their own frame's action
    text_loss: NonNegativeFloat = 0.0  # the instruction is predicted from the frames


class StreamConfig(FrozenSchema):
    frames: int = Field(default=8, ge=1, le=MAX_STREAM_FRAMES)  # attention window length in frames
    chunk: int = Field(default=8, ge=1, le=1024)  # frames per microbatch; truncates gradients


class DaggerConfig(FrozenSchema):
    rounds: int = Field(default=2, ge=1, le=100)
    expert_share: float = Field(default=DEFAULT_EXPERT_PROBABILITY, ge=0, le=1)  # P(expert action)
    episodes: PositiveInt | None = None  # rolled out per round; all by default
    steps: PositiveInt | None = None  # training steps per round; overrides `steps` and `epochs`
    data_share: float = Field(default=0.5, gt=0, lt=1)  # the rollouts' fraction of all labels


class RuntimeConfig(FrozenSchema):
    """Settings that do not affect the weights, and so may change when a run resumes."""

    micro_batch: PositiveInt = 2  # the maximum microbatch size per device
    remat: Literal["layers", "products", "none"] = "products"
    buckets: tuple[PositiveInt, ...] = (96, 128, 192, 320, 640)  # lengths that text is padded to
    loader_threads: int = Field(default=8, ge=1, le=256)
    frame_cache_mib: NonNegativeInt = 0
    log_every: PositiveInt = 10
    save_every: PositiveInt = 1000
    keep: PositiveInt = 3  # the number of checkpoints retained
    validate_every: PositiveInt = 1000
    validation_batches: PositiveInt = 16
    dagger: DaggerConfig = DaggerConfig()  # only read by `adageo dagger`


class TrainingConfig(RuntimeConfig):
    layout: Literal["window", "stream"] = "window"
    stream: StreamConfig = StreamConfig()
    sizes: ModelSizes = PAPER_SIZES  # used only for a randomly initialized model
    phrases: tuple[str, ...] = ()  # phrases that a new tokenizer encodes as single tokens
    # (VGGT level, decoder layer) pairs. None keeps the branches of the initial checkpoint.
    fusion: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] | None = PAPER_FUSION
    vision_blocks: bool = False  # whether the vision blocks are trained
    lora: LoraConfig = LoraConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    aids: AuxiliaryTrainingConfig = AuxiliaryTrainingConfig()
    batch_size: int = Field(default=64, ge=1, le=2**16)  # windows or episodes in a step
    instructions: int = Field(default=1, ge=1, le=20)  # maximum instructions per window
    epochs: float = Field(default=1.0, gt=0, le=10**6)
    steps: int | None = Field(default=None, gt=0, le=10**9)  # overrides `epochs`
    seed: int = Field(default=0, ge=0, lt=2**31)

    @model_validator(mode="after")
    def _validate_layout(self) -> Self:
        if self.is_stream_layout and (self.instructions > 1 or self.aids.text_loss):
            raise ValueError(
                "layout=stream prefills its instruction first, so it needs instructions=1 and "
                f"aids.text_loss=0, but got {self.instructions} and {self.aids.text_loss}"
            )
        return self

    @property
    def is_stream_layout(self) -> bool:
        return self.layout == "stream"

    @property
    def stream_frames(self) -> int | None:
        return self.stream.frames if self.is_stream_layout else None

    @property
    def supports_random_initialization(self) -> bool:
        return self.vision_blocks and not self.lora.rank

    def validate_random_initialization(self) -> None:
        if not self.supports_random_initialization:
            raise InputError(
                "this config keeps parts of the model frozen, so it must start from a checkpoint: "
                "give --init (`--config demo` and `--config small` start from random weights)"
            )


class Experiment(Settings):
    """A complete config file. Its settings become the defaults of the checkpoints."""

    train: TrainingConfig = TrainingConfig()

    @classmethod
    def from_checkpoint(cls, metadata: CheckpointMetadata) -> Self:
        """The checkpoint's settings, layout and fusion branches, for configs to override."""
        training = TrainingConfig(fusion=None)
        if metadata.stream_frames:
            stream = StreamConfig(frames=metadata.stream_frames)
            training = TrainingConfig(fusion=None, layout="stream", stream=stream)
        return cls(**dict(metadata.settings), train=training)

    @property
    def settings(self) -> Settings:
        return Settings(**{name: getattr(self, name) for name in Settings.model_fields})

    @property
    def run_config(self) -> dict[str, Any]:
        """The settings that determine the trained weights."""
        return self.model_dump(exclude={"train": set(RuntimeConfig.model_fields)})
