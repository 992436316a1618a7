"""Times the compiled functions of a training step on one device."""

import itertools
import time
from typing import Any

import jax
import numpy as np

from adageo_jax.bench import device, timing
from adageo_jax.bench.cost.flops import count_flops
from adageo_jax.bench.full_state import count_frames_to_fill, create_full_cache
from adageo_jax.bench.spec import BenchmarkSpec
from adageo_jax.bench.workload import WINDOW_FRAME_COUNT
from adageo_jax.core.actions import Action
from adageo_jax.core.errors import RunError
from adageo_jax.ops.target import get_default_device
from adageo_jax.policy.compilation import enable_compilation_cache
from adageo_jax.policy.engine import use_device_context
from adageo_jax.sequence.action_codec import NO_LABEL
from adageo_jax.train.input_pipeline import batch as batches
from adageo_jax.train.input_pipeline import stream
from adageo_jax.train.loss import LossInputs
from adageo_jax.train.parameters import ParameterPartition, Weights
from adageo_jax.train.sharding import create_device_mesh, from_host
from adageo_jax.train.train_step import TrainStepFunctions

SHARED_INSTRUCTION_COUNT = 3  # instructions per window; R2R has three per route
_STAGE_NAMES = "frozen towers", "gradients", "update"


def time_training(spec: BenchmarkSpec, config: timing.TimingConfig) -> dict[str, Any]:
    """Measures the training time per sample, including its fraction of an optimizer update."""
    peak_tflops = device.measure_peak_tflops()
    enable_compilation_cache()
    with use_device_context("fewer --layers, or a smaller train.micro_batch"):
        benchmark = TrainingBenchmark(spec, config)
        with device.count_compilations() as counts:
            if spec.experiment.train.is_stream_layout:
                results = benchmark.time_batch(benchmark.create_chunk(), peak_tflops)
            else:
                shared_batch = benchmark.create_window_batch(SHARED_INSTRUCTION_COUNT)
                results = {"three_instructions": benchmark.time_batch(shared_batch, peak_tflops)}
                results |= benchmark.time_batch(benchmark.create_window_batch(1), peak_tflops)
    return results | {
        "compilation": device.summarize_compilation(benchmark.compile_seconds, counts),
        "remat": spec.experiment.train.remat,
        "trained_parameters": sum(weight.size for weight in benchmark.state.weights.values()),
        **device.get_device_metrics(spec),
    }


class TrainingBenchmark:
    def __init__(self, spec: BenchmarkSpec, config: timing.TimingConfig) -> None:
        self.spec, self.config, self.training = spec, config, spec.experiment.train
        self.model, self.prompt, self.grid, _ = spec.model_spec
        self.instruction = self.prompt.tokenize_instruction(spec.instruction)
        self.row_count = min(self.training.micro_batch, self.training.batch_size)
        partition = ParameterPartition(self.model, spec.experiment)
        mesh = create_device_mesh([get_default_device()])
        self.functions = functions = TrainStepFunctions(partition, self.prompt, mesh, 1000)

        def load_weights(shapes: Weights) -> Weights:
            stored_weights = spec.checkpoint.read_weights(shapes)
            return {name: from_host(weight, shapes[name]) for name, weight in stored_weights}

        self.frozen = load_weights(functions.frozen_shapes)
        self.state = functions.initialize_state(load_weights(functions.state_shapes.weights))
        self.gradients = functions.create_zeros(self.state.weights)
        self.compile_seconds = 0.0
        self._executables: dict[str, Any] = {}
        self._flops: dict[str, int] = {}

    def time_batch(self, local_batch: Any, peak_tflops: float) -> dict[str, Any]:
        sample_count = int(np.sum(local_batch.labels[..., 0] != NO_LABEL))
        for name in ("compute_features", "accumulate_gradients"):  # compiled per batch shape
            self._executables.pop(name, None)
        batch = jax.make_array_from_process_local_data(self.functions.batch_sharding, local_batch)
        self.cache, self.carry = self.functions.initialize_slots(batch)
        if self.cache is not None:
            self.cache = None  # free the empty caches first, since both sets may not fit
            self.cache = self._create_full_caches()
        step_count = self.config.warmup_count + self.config.passes
        step_ms = [self._time_step(batch) for _ in range(step_count)]
        divisors = [sample_count, sample_count, self.training.batch_size]
        sample_ms = np.array(step_ms[-self.config.passes :]) / divisors
        flops = self._flops["compute_features"] + self._flops["accumulate_gradients"]
        tflop = flops / sample_count / 1e12
        peak_tflops = max(peak_tflops, device.measure_peak_tflops())
        return timing.summarize_timings(sample_ms.sum(axis=1).tolist(), tflop, peak_tflops) | {
            "stages_ms": dict(zip(_STAGE_NAMES, sample_ms.mean(axis=0).tolist(), strict=True)),
            "samples_in_a_pass": sample_count,
        }

    def create_window_batch(self, sample_count: int) -> batches.TrainingBatch:
        suffix_ids = np.array(self.instruction.suffix_ids)
        actions = [Action.MOVE_FORWARD] * WINDOW_FRAME_COUNT
        frames = self._create_frames(WINDOW_FRAME_COUNT)
        length = batches.count_text_tokens(suffix_ids, self.prompt)
        token_count = batches.select_bucket_length(length, self.training.buckets)
        windows = [batches.Window(frames, actions, [suffix_ids] * sample_count)] * self.row_count
        return batches.collate_windows(windows, self.model, self.prompt, sample_count, token_count)

    def create_chunk(self) -> stream.Chunk:
        """Returns a chunk in which every slot holds the second chunk of an episode."""
        count = self.training.stream.chunk
        frames, actions = self._create_frames(count), [Action.MOVE_FORWARD] * count
        segment = stream.EpisodeSegment(self.instruction, count, frames, actions, [1] * count)
        capacity = stream.get_text_capacity(self.instruction)
        length = batches.select_bucket_length(capacity, self.training.buckets)
        layout, shape = self.functions.forward.sequence_layout, (self.row_count, count, length)
        chunk = stream.create_empty_chunk(self.model, self.prompt, self.grid, shape)
        return stream.fill_chunk(chunk, [segment] * self.row_count, self.prompt, layout)

    def _time_step(self, batch: Any) -> list[float]:
        """Runs one microbatch and one update, and returns the milliseconds of each stage."""
        (features, self.cache), encoder_ms = self._time_call(
            "compute_features", self.cache, self.state.weights, self.frozen, batch
        )
        inputs = LossInputs(self.frozen, batch, features)
        (self.gradients, totals, self.carry), gradient_ms = self._time_call(
            "accumulate_gradients", self.gradients, self.carry, self.state.weights, inputs
        )
        (self.state, self.gradients, update), update_ms = self._time_call(
            "apply_gradients", self.state, self.gradients, totals
        )
        if not update.is_finite:
            raise RunError("the loss or its gradient is non-finite")
        return [encoder_ms, gradient_ms, update_ms]

    def _time_call(self, name: str, *arguments: Any) -> tuple[Any, float]:
        """Compiles ahead of time, so that a slow device needs few warm-up steps."""
        if name not in self._executables:
            start_time = time.perf_counter()
            traced_call = getattr(self.functions, name).trace(*arguments)
            self._executables[name] = traced_call.lower().compile()
            self.compile_seconds += time.perf_counter() - start_time
            self._flops[name] = count_flops(traced_call)
        jax.block_until_ready(arguments)
        start_time = time.perf_counter()
        result = jax.block_until_ready(self._executables[name](*arguments))
        return result, timing.log_timing(name, 1000 * (time.perf_counter() - start_time))

    def _create_frames(self, count: int) -> list[batches.Pixels]:
        camera, metadata = self.spec.experiment.camera, self.spec.checkpoint.manifest
        frames = timing.generate_random_frames(camera.height, camera.width)
        return [batches.prepare_frame(frame, metadata) for frame in itertools.islice(frames, count)]

    def _create_full_caches(self) -> Any:
        rule, geometry = self.spec.rule, self.model.geometry
        assert rule and geometry
        width, dtype = geometry.vggt.aggregator.width, self.spec.experiment.dtype
        empty_cache = rule.empty_memory(width, dtype, rule.max_frames - 1)
        cache = create_full_cache(rule, empty_cache, count_frames_to_fill(rule))
        caches = jax.tree.map(lambda x: np.broadcast_to(x, (self.row_count, *x.shape)), cache)
        return jax.device_put(caches, self.functions.batch_sharding)
