"""The choice between the window and the stream layout in training."""

from collections.abc import Callable
from typing import Any, NamedTuple

from adageo_jax.train.config import TrainingConfig
from adageo_jax.train.forward import ForwardPass
from adageo_jax.train.input_pipeline.batch import create_empty_batch
from adageo_jax.train.input_pipeline.stream import StreamPipeline, create_empty_chunk
from adageo_jax.train.input_pipeline.window import WindowPipeline
from adageo_jax.train.stream_forward import StreamForwardPass
from adageo_jax.train.window_forward import WindowForwardPass


class TrainingLayout(NamedTuple):
    pipeline_class: type[WindowPipeline]
    forward_class: type[ForwardPass]
    create_empty_batch: Callable[..., Any]
    row_name: str  # the unit of `train.batch_size`, for log messages
    samples_per_row: int  # training samples in one row of a microbatch


def select_training_layout(training: TrainingConfig) -> TrainingLayout:
    if training.is_stream_layout:
        return TrainingLayout(
            StreamPipeline, StreamForwardPass, create_empty_chunk, "episodes", training.stream.chunk
        )
    return TrainingLayout(
        WindowPipeline, WindowForwardPass, create_empty_batch, "windows", training.instructions
    )
