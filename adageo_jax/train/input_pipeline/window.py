"""The window layout's input pipeline, built on grain.

A step's samples depend only on the seed and the step index, never on hosts or devices, so resuming
needs no iterator state. They are sorted by text length and split into microbatches, each padded to
its own bucket. A host decodes only its shard of a microbatch.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import grain

from adageo_jax.core.errors import InputError
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.policy.checkpoint import CheckpointMetadata
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.train.config import TrainingConfig
from adageo_jax.train.input_pipeline import batch
from adageo_jax.train.input_pipeline.batch import Pixels, TrainingBatch, Window
from adageo_jax.train.input_pipeline.samples import EpochSamples, WindowSample


class MicrobatchSplit(NamedTuple):
    microbatch_count: int  # microbatches per step
    rows_per_device: int  # rows per device in one microbatch

    @classmethod
    def from_config(cls, training: TrainingConfig, device_count: int) -> "MicrobatchSplit":
        row_count, remainder = divmod(training.batch_size, device_count)
        if remainder:
            raise InputError(
                f"train.batch_size={training.batch_size} is not divisible by {device_count} devices"
            )
        candidates = range(1, min(training.micro_batch, row_count) + 1)
        rows_per_device = max(size for size in candidates if row_count % size == 0)
        return cls(row_count // rows_per_device, rows_per_device)


@dataclasses.dataclass
class WindowPipeline:
    datasets: Sequence[Trajectories]
    weights: Sequence[float] | None  # with None, an epoch is one shuffled pass over `datasets`
    metadata: CheckpointMetadata
    prompt: PromptTokenizer
    training: TrainingConfig
    source_class = EpochSamples

    def __post_init__(self) -> None:
        training, weights = self.training, self.weights
        epochs = [self.source_class(dataset, self.prompt, training) for dataset in self.datasets]
        sources = list(map(grain.MapDataset.source, epochs))
        self.epoch_size = sum(map(len, sources))
        if weights is None:
            sources, weights = [grain.MapDataset.concatenate(sources)], [1]
        repeated = [source.shuffle(training.seed + i).repeat() for i, source in enumerate(sources)]
        self._samples = grain.MapDataset.mix(repeated, weights)

        camera = self.metadata.settings.camera
        cache_size = training.frame_cache_mib * 2**20 // (2 * 3 * camera.width * camera.height)
        self._get_frame = functools.lru_cache(cache_size)(self._read_frame)

    def count_microbatches(self, step_index: int, split: MicrobatchSplit) -> int:
        return split.microbatch_count

    def iterate_microbatches(
        self, step_indices: range, split: MicrobatchSplit, host_index: int = 0, host_count: int = 1
    ) -> Iterable[Any]:
        """Iterates over this host's shard of each microbatch of `step_indices`."""
        count, shard = split.microbatch_count, slice(host_index, None, host_count)
        indices = range(step_indices.start * count, step_indices.stop * count)
        return self._prefetch(indices, functools.partial(self._load_microbatch, count, shard))

    def _prefetch(self, items: Sequence[Any], load: Callable[[Any], Any]) -> Iterable[Any]:
        thread_count = self.training.loader_threads
        options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=thread_count + 2)
        return grain.MapDataset.source(items).map(load).to_iter_dataset(options)

    def _get_step_samples(self, step_index: int) -> Iterable[Any]:
        batch_size = self.training.batch_size
        return self._samples[step_index * batch_size : (step_index + 1) * batch_size]

    def _load_microbatch(self, microbatch_count: int, shard: slice, index: int) -> TrainingBatch:
        step_index, microbatch_index = divmod(index, microbatch_count)
        training, size = self.training, self.training.batch_size // microbatch_count
        step_samples = sorted(self._get_step_samples(step_index), key=self._count_tokens)
        samples = step_samples[microbatch_index * size : (microbatch_index + 1) * size]
        token_count = batch.select_bucket_length(self._count_tokens(samples[-1]), training.buckets)
        windows = [Window(self._load_frames(x), x.actions, x.suffixes) for x in samples[shard]]
        model, sample_count = self.metadata.model, training.instructions
        return batch.collate_windows(windows, model, self.prompt, sample_count, token_count)

    def _count_tokens(self, sample: WindowSample) -> int:
        return batch.count_text_tokens(max(sample.suffixes, key=len), self.prompt)

    def _load_frames(self, sample: WindowSample) -> list[Pixels]:
        dataset, route_index = sample.dataset, sample.route_index
        frames = [self._get_frame(dataset, route_index, index) for index in sample.step_indices]
        return [frame.to_mirrored() for frame in frames] if sample.is_mirrored else frames

    def _read_frame(self, dataset: Trajectories, route_index: int, step_index: int) -> Pixels:
        return batch.prepare_frame(dataset.frame(route_index, step_index), self.metadata)
