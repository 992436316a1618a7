"""The RxR agent's training task."""

import collections
import functools
import logging
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from flax import nnx

from adageo_jax.core.output_directory import lock_output_directory, validate_run_config
from adageo_jax.eval.metrics import summarize_scores
from adageo_jax.models.navigator import get_parameters
from adageo_jax.policy.compilation import enable_compilation_cache
from adageo_jax.policy.engine import use_device_context
from adageo_jax.rxr.agent import AGENT_FILE
from adageo_jax.rxr.agent.batched_graphs import BatchedGraphs, GraphIndex
from adageo_jax.rxr.agent.checkpoint import Weights, restore_agent, write_agent
from adageo_jax.rxr.agent.config import Experiment, RuntimeConfig
from adageo_jax.rxr.agent.examples import BatchSampler, hash_examples, read_examples
from adageo_jax.rxr.agent.inputs import RUN_FILE, TrainingJob
from adageo_jax.rxr.agent.loss import Batch, compute_loss
from adageo_jax.rxr.agent.model import Agent, AgentMetadata
from adageo_jax.rxr.agent.prediction import PredictionInputs
from adageo_jax.rxr.agent.supervision import AttentionTargets
from adageo_jax.rxr.agent.texts import TextBatcher, build_vocabulary
from adageo_jax.rxr.annotations import read_guides
from adageo_jax.rxr.encoders import compute_encoder_sketches
from adageo_jax.rxr.features import find_text_feature_files, read_text_features
from adageo_jax.rxr.files import hash_archives
from adageo_jax.rxr.graphs import Graphs
from adageo_jax.rxr.scoring import require_goals, score_trajectory
from adageo_jax.train.loop import LoopConfig, StepOutput, run_training_loop
from adageo_jax.train.optimizer import make_optimizer
from adageo_jax.train.state_store import TrainStateStore
from adageo_jax.train.train_step import TrainState, update_if_finite

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # the format version of the run config


def train_agent(job: TrainingJob) -> dict[str, Any]:
    enable_compilation_cache()
    with use_device_context("a smaller train.batch_size, agent.width or agent.max_tokens"):
        trainer, training = Trainer(job), job.experiment.train
        defaults, migrate = Experiment().model_dump(), trainer.migrate_run_config
        with lock_output_directory(job.out / RUN_FILE, trainer.run_config, True, defaults, migrate):
            intervals = training.log_every, training.save_every, training.validate_every
            config = LoopConfig(epath.Path(job.out), trainer.restore(), training.steps, *intervals)
            summary = run_training_loop(trainer, config)
    return summary.to_json() | {
        "agent": str(trainer.agent_path),
        "examples": trainer.example_count,
        "trained_parameters": sum(weight.size for weight in trainer.state.weights.values()),
    }


class Trainer:
    def __init__(self, job: TrainingJob) -> None:
        """Validates the job before anything is compiled or written."""
        self.agent_path = job.out / AGENT_FILE
        self.experiment = experiment = job.experiment
        config, training = experiment.agent, experiment.train
        features, graphs = job.features.select_for_agent(config), Graphs(job.graphs)
        examples = read_examples(graphs, job)
        guides = [example.trajectory.guide for example in examples]
        held_out = read_guides(job.validation, training.language_list) if job.validation else []
        require_goals(held_out)

        index = GraphIndex([graphs[guide.scan] for guide in guides + held_out], features.views)
        text_files = find_text_feature_files(features.text, guides) if features.text else []
        self.metadata = metadata = AgentMetadata(
            config=config,
            words=build_vocabulary(g.instruction for g in guides) if config.text == "words" else (),
            text_width=read_text_features(text_files[0]).shape[1] if text_files else 0,
            view_width=index.batched_graphs.features.shape[-1],
        )
        masks = AttentionTargets(job.pose_traces, examples, experiment) if job.pose_traces else None
        texts = TextBatcher(metadata, guides, features.text)
        self.batched_graphs, self.example_count = index.batched_graphs, len(examples)
        self.batches = BatchSampler(examples, index, texts, masks, experiment)
        self.validation = None
        if held_out:
            self.validation = PredictionInputs(metadata, held_out, graphs, index, features.text)
        self.encoders = compute_encoder_sketches(features.views, features.text)
        training_graphs = [graphs[scan] for scan in sorted({guide.scan for guide in guides})]
        node_count = sum(len(graph.names) for graph in training_graphs)
        trace_files = masks.paths if masks else []
        self.run_config = {
            "format_version": FORMAT_VERSION,
            **experiment.model_dump(exclude={"train": set(RuntimeConfig.model_fields)}),
            **metadata.model_dump(include={"text_width", "view_width"}),
            "examples": hash_examples(examples),
            "views": zlib.crc32(np.asarray(self.batched_graphs.features[:node_count]).tobytes()),
            "graphs": {graph.scan: graph.compute_hash() for graph in training_graphs},
            "text_features": hash_archives(text_files, "text features"),
            "pose_traces": hash_archives(trace_files, "pose traces"),
        }
        self._text_files, self._trace_count = text_files, len(trace_files) or None

    def migrate_run_config(self, stored_config: dict[str, Any]) -> dict[str, Any]:
        """Upgrades format 1, which stored only the first text file's CRC and the trace count."""
        if stored_config.get("format_version") != 1:
            return stored_config
        texts = [zlib.crc32(read_text_features(path).tobytes()) for path in self._text_files[:1]]
        legacy_values = {"text": texts, "traces": self._trace_count}
        stored_values = {key: stored_config.pop(key, None) for key in legacy_values}
        validate_run_config(self.agent_path.parent, stored_values, legacy_values)
        new_keys = "format_version", "graphs", "text_features", "pose_traces"
        return stored_config | {key: self.run_config[key] for key in new_keys}

    def restore(self) -> int:
        """Loads the saved or initial state onto the device, and returns its step."""
        self.store = TrainStateStore(epath.Path(self.agent_path.parent))
        # Commit the state to a device, as restoring does, so a resume hits the compilation cache.
        state = _initialize_state(self.metadata, self.experiment)
        self.state: TrainState = jax.device_put(state, jax.local_devices()[0])
        step, self.state = self.store.restore(self.state) or (0, self.state)
        if step:  # the run may have been killed after saving only the state
            write_agent(self.agent_path, self.metadata, self.state.weights, self.encoders)
        logger.info("%d examples; starting at step %d", self.example_count, step)
        return step

    def load_batch(self, step_index: int) -> tuple[Batch, int]:
        return self.batches[step_index], step_index

    def run_train_step(self, batch: tuple[Batch, int]) -> StepOutput:
        self.state, self.last_output = _run_train_step(
            self.metadata, self.experiment, self.state, self.batched_graphs, *batch
        )
        return self.last_output

    def summarize_steps(self, step_metrics: Sequence[Any], seconds: float) -> dict[str, float]:
        means = jax.tree.map(lambda *values: float(np.mean(values)), *jax.device_get(step_metrics))
        means["steps_per_second"] = len(step_metrics) / seconds
        return {f"train/{name}": value for name, value in means.items()}

    def run_validation(self) -> dict[str, float]:
        scores_by_group = collections.defaultdict(list)
        for trajectory in self.validation.predict(self.state.weights) if self.validation else []:
            group = "r2r" if trajectory.guide.from_r2r else trajectory.guide.base_language
            scores_by_group[group].append(score_trajectory(trajectory))
        metrics = {}
        for group, scores in sorted(scores_by_group.items()):
            means = summarize_scores(scores)
            logger.info("validation, %s: SR=%.1f", group, means["sr"])
            for name in ("sr", "spl", "ne", "ndtw", "sdtw"):
                if (mean := means[name]) is not None:
                    metrics[f"validation_{group}/{name}"] = mean
        return metrics

    def save_checkpoint(self, step: int) -> None:
        with self.store.wrap_errors():
            self.store.save(step, self.state)
            self.store.wait()
            write_agent(self.agent_path, self.metadata, self.state.weights, self.encoders)
        loss = float(self.last_output.loss)
        logger.info("saved checkpoint at step %d, loss=%.4g: %s", step, loss, self.agent_path)

    def get_checkpoint_path(self, step: int) -> Path:
        return self.agent_path

    def close(self) -> None:
        self.store.close()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _initialize_state(metadata: AgentMetadata, experiment: Experiment) -> TrainState:
    weights = get_parameters(Agent(metadata, nnx.Rngs(experiment.train.seed)))
    optimizer = make_optimizer(experiment.train.optimizer, experiment.train.steps)
    return TrainState(weights, optimizer.init(weights))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _run_train_step(
    metadata: AgentMetadata,
    experiment: Experiment,
    state: TrainState,
    graphs: BatchedGraphs,
    batch: Batch,
    step_index: int,
) -> tuple[TrainState, StepOutput]:
    def compute_step_loss(weights: Weights) -> Any:
        key = jax.random.fold_in(jax.random.key(experiment.train.seed), step_index)
        return compute_loss(restore_agent(metadata, weights), graphs, batch, key, experiment)

    gradients, metrics = jax.grad(compute_step_loss, has_aux=True)(state.weights)
    metrics["gradient_norm"] = optax.tree.norm(gradients)
    is_finite = jnp.isfinite(sum(metrics.values()))
    optimizer = make_optimizer(experiment.train.optimizer, experiment.train.steps)
    state = update_if_finite(optimizer, state, gradients, is_finite)
    return state, StepOutput(is_finite, metrics["loss"], metrics)
