"""Estimates the cost of a step with a full geometry KV cache and a full window."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax

from adageo_jax.bench.cost.flops import count_flops
from adageo_jax.bench.cost.launches import count_kernel_launches
from adageo_jax.bench.cost.memory import apply_sharding, compute_memory_metrics
from adageo_jax.bench.cost.spec import CostModelSpec
from adageo_jax.models.navigator import create_abstract_navigator
from adageo_jax.ops.compilation import RecordedCall, record_calls
from adageo_jax.ops.target import get_compilation_target
from adageo_jax.policy.compilation import compile_calls, create_abstract_inputs
from adageo_jax.policy.parameters import create_step_params, get_required_parameters
from adageo_jax.policy.slots import initialize_state
from adageo_jax.policy.state import StepConfig, StepParams
from adageo_jax.policy.step import compute_action_logits, run_step
from adageo_jax.sequence.layout import create_layout
from adageo_jax.sequence.window import HISTORY_LENGTH
from adageo_jax.train.config import Experiment


class StepPlan:
    """Traces the policy's `run_step` on abstract inputs. Means are over the window's cycle."""

    def __init__(
        self,
        experiment: Experiment,
        model_spec: CostModelSpec,
        sharding: jax.sharding.Sharding | None,
        batch_size: int = 1,
    ) -> None:
        model, prompt, grid, self._instruction_length = model_spec
        settings, camera = experiment.settings, experiment.camera
        layout = create_layout(prompt, experiment.train.stream_frames)
        self.config = StepConfig(model, settings, grid, layout, prompt.codec)
        self._sharding, self._frames_shape = sharding, (batch_size, camera.height, camera.width, 3)
        self._suffix_length = min(model_spec.suffix_length, layout.max_suffix_length)
        cycle = range(HISTORY_LENGTH + 1, 2 * HISTORY_LENGTH + 1)
        self.history_sizes = [layout.count_uncached_frames(step_index) for step_index in cycle]

        def create_params(weights: dict[str, Any]) -> StepParams:
            navigator = create_abstract_navigator(model)
            return create_step_params(navigator, weights.items(), prompt, settings)

        weights = get_required_parameters(create_abstract_navigator(model), settings)
        self.params = jax.eval_shape(create_params, weights)

    def create_state(self, config: StepConfig | None = None) -> Any:
        with record_calls():
            last_step = self.config.settings.max_steps - 1
            return initialize_state(config or self.config, self._frames_shape[0], last_step)

    def record_step(
        self, history_size: int, config: StepConfig | None = None
    ) -> list[RecordedCall]:
        config = config or self.config
        state, inputs = self.create_state(config), self._create_inputs(config, history_size)
        with record_calls(self._sharding) as calls:
            run_step(self.params, state, inputs, config)
        return calls

    def compute_tflop(self) -> float:
        # Kernels skip cache rows past the prompt, so size the decoder cache to the prompt.
        layout: Any = self.config.layout
        short_layout = dataclasses.replace(layout, max_instruction_length=self._instruction_length)
        config = dataclasses.replace(self.config, layout=short_layout)
        return self._average_over_cycle(lambda call: count_flops(call.traced), config) / 1e12

    def compute_metrics(self) -> dict[str, Any]:
        state, history_size = self.create_state(), max(self.history_sizes)
        config, inputs = self.config, self._create_inputs(self.config, history_size)
        with record_calls():
            _, output, geometry_output = compute_action_logits(self.params, state, inputs, config)
        resident = {
            "weights": self.params,
            "geometry memory": [state.geometry_cache, state.segment_directions, geometry_output],
            "decoder state": state.decoder,
            # The history is counted twice: as separate frames, and concatenated.
            "frames being read": [output.frame, inputs.history, inputs.history],
        }
        resident = {name: apply_sharding(arrays, None) for name, arrays in resident.items()}
        metrics = compute_memory_metrics(resident, self._list_executables())
        launch_count = None
        if get_compilation_target().platform == "gpu":
            counts: dict[Any, int] = {}
            for key, executable in self.executables.items():
                counts[key] = count_kernel_launches(executable.as_text())
            launch_count = round(self._average_over_cycle(lambda call: counts[call.key]))
        tflop = self.compute_tflop()
        return metrics | {"tflop": tflop, "per": "step", "kernel_launches": launch_count}

    @functools.cached_property
    def _calls(self) -> dict[Any, RecordedCall]:
        calls = (call for size in set(self.history_sizes) for call in self.record_step(size))
        return {call.key: call for call in calls}

    @functools.cached_property
    def executables(self) -> dict[Any, Any]:
        return dict(zip(self._calls, compile_calls(self._calls.values()), strict=True))

    def _create_inputs(self, config: StepConfig, history_size: int) -> Any:
        return create_abstract_inputs(config, self._frames_shape, history_size, self._suffix_length)

    def _list_executables(self) -> Iterator[tuple[str, Any]]:
        for key, executable in self.executables.items():
            yield self._calls[key].name.strip("_"), executable

    def _average_over_cycle(
        self, measure_call: Callable[[RecordedCall], int], config: StepConfig | None = None
    ) -> float:
        totals = {}
        for size in set(self.history_sizes):
            calls = self.record_step(size, config)
            totals[size] = sum(call.call_count * measure_call(call) for call in calls)
        return statistics.fmean(totals[size] for size in self.history_sizes)
