"""The inputs of a benchmark: a model, its settings and a prompt."""

import json
from typing import Any, cast

from adageo_jax.bench.cost.spec import CostModelSpec
from adageo_jax.bench.full_state import count_attended_entries, count_frames_to_fill
from adageo_jax.bench.random_checkpoint import RandomCheckpoint, create_instruction
from adageo_jax.bench.workload import WINDOW_FRAME_COUNT, VggtWorkload, Workload
from adageo_jax.converters.qwen_sizes import create_qwen_config, unflatten_mapping
from adageo_jax.core.errors import InputError
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.policy.state import create_retention_rule
from adageo_jax.train.config import Experiment

_HEAD_OUTPUTS = {"depth_head": 2, "point_head": 4}


class BenchmarkSpec:
    """The model, prompt and retention rule to benchmark. Construction initializes no device."""

    def __init__(self, experiment: Experiment, instruction_tokens: int) -> None:
        self.experiment, self.instruction_tokens = experiment, instruction_tokens
        self.instruction = create_instruction(instruction_tokens)
        self.checkpoint = cast(Checkpoint, RandomCheckpoint(experiment))
        spec = CostModelSpec.from_experiment(experiment, self.checkpoint, instruction_tokens)
        self.model_spec, model, settings = spec, spec.model, experiment.settings
        self.rule = create_retention_rule(model, settings, spec.grid) if model.geometry else None

    def count_warmup_frames(self, step_count: int) -> int:
        """Returns the frame count that fills the cache, if `step_count` more steps then fit."""
        frame_count, max_steps = count_frames_to_fill(self.rule), self.experiment.max_steps
        if frame_count + step_count > max_steps:
            raise InputError(
                f"{frame_count} steps to fill the cache plus {step_count} timed steps exceed "
                f"max_steps={max_steps}; raise max_steps, or lower --cycles or memory.budget"
            )
        return frame_count

    def summarize(self) -> dict[str, Any]:
        model, prompt, grid, suffix_length = self.model_spec
        frame_tokens = WINDOW_FRAME_COUNT * (grid.merged.cells + 2)
        return {
            "settings": self.experiment.settings.model_dump(),
            "decoder_layers": len(model.decoder.layers),
            "decoder_width": model.decoder.width,
            "instruction_tokens": self.instruction_tokens,
            "prompt_tokens": len(prompt.prefix_ids) + frame_tokens + suffix_length - 1,
        }

    def create_workload(self) -> Workload:
        (model, prompt, grid, suffix_length), experiment = self.model_spec, self.experiment
        qwen_config = unflatten_mapping(create_qwen_config(model.vision, model.decoder).items())
        return Workload(
            qwen=json.loads(json.dumps(qwen_config)),  # converts tuples to lists
            vggt=self._create_vggt_workload(),
            frame=(experiment.camera.height, experiment.camera.width),
            grid=grid,
            prefix_length=len(prompt.prefix_ids),
            suffix_length=suffix_length - 1,  # without the query token
            answer_length=prompt.codec.max_answer_length,
            micro_batch=min(experiment.train.micro_batch, experiment.train.batch_size),
            batch_size=experiment.train.batch_size,
        )

    def _create_vggt_workload(self) -> VggtWorkload | None:
        rule, geometry = self.rule, self.model_spec.model.geometry
        if rule is None or geometry is None:
            return None
        frame_index = count_frames_to_fill(rule)
        heads = rule.vggt_heads(rule.settings) if rule.observes(frame_index) else ()
        return VggtWorkload(
            sizes=geometry.vggt,
            attended_lengths=tuple(count_attended_entries(rule, frame_index)),
            fusion=tuple((branch.mlp_width, branch.gate_width) for branch in geometry.fusion),
            head_outputs=tuple(count for head, count in _HEAD_OUTPUTS.items() if head in heads),
        )
