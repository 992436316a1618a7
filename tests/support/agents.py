"""A mock policy and a tiny checkpoint, for the tests of rollouts."""

import contextlib
import threading
import time

import jax
import numpy as np

from adageo_jax import Action
from adageo_jax.policy import replica
from adageo_jax.policy.checkpoint import CheckpointMetadata, write_checkpoint
from adageo_jax.policy.results import ActionProbabilityMass, StepResult
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.train.config import Experiment
from adageo_jax.train.random_weights import create_random_weights
from adageo_jax.train.sizes import with_fusion
from adageo_jax.train.vocabulary import build_word_tokenizer
from tests.support import tiny_config
from tests.support.generated import iterate_episode_cases


class ScriptedPolicy:
    """A mock of `Policy` with a list of actions for each instruction. An error in one is returned.

    Like a device, it runs one step at a time, each in `seconds`.
    """

    def __init__(self, scripts=None, seconds=0):
        self.scripts = scripts or {
            episode.instruction.instruction_text: truth.actions
            for _, episode, truth in iterate_episode_cases()
        }
        self.seconds, self.device_lock = seconds, threading.Lock()
        self.frames, self.load_count, self.action_mass, self.max_batch_size = [], 0, 1.0, 32
        self.engine = self
        self.before_step = lambda rgb: self.frames.append(rgb)

    def load_replicas(self, checkpoint, settings, devices):
        self.load_count += 1
        return [replica.PolicyReplica(self, devices[0])]

    def estimate_episode_bytes(self):
        return 0

    def find_max_instruction_length(self, instructions):
        return max(map(len, instructions))

    def estimate_max_batch_size(self, max_instruction_length, batch_count, replica_count):
        return self.max_batch_size

    def start_sized_batch(self, batch_size, max_instruction_length):
        return _ScriptedBatch(self, batch_size)


class _ScriptedBatch:
    def __init__(self, policy, batch_size):
        self.policy, self.scripts, self.steps = policy, {}, [0] * batch_size

    def reset(self, slot_index, instruction):
        self.scripts[slot_index], self.steps[slot_index] = iter(self.policy.scripts[instruction]), 0

    def try_step(self, frames):
        with self.policy.device_lock:
            if self.policy.seconds:
                time.sleep(self.policy.seconds)
            return [self._step_slot(index, rgb) for index, rgb in enumerate(frames)]

    def _step_slot(self, slot_index, rgb):
        if rgb is None:
            return None
        self.policy.before_step(rgb)
        self.steps[slot_index] += 1
        action = next(self.scripts[slot_index], Action.STOP)
        return action if isinstance(action, Exception) else StepResult(Action(action), np.zeros(4))

    def action_share(self, slot_index):
        return ActionProbabilityMass(self.policy.action_mass, "Hello")

    def kept_shares(self, slot_index):
        return None

    def cache_bytes(self, slot_index):
        return 0


@contextlib.contextmanager
def record_compilations():
    """Yields a list that gains an entry whenever JAX traces or compiles anything."""
    events = []

    def record_event(event, seconds, **details):
        if "/compile/" in event:
            events.append((event, details))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def write_random_checkpoint(directory, layers=("full_attention",), stream_frames=None):
    """A tiny random checkpoint that compiles quickly. Its geometry cache fills in a few steps."""
    config = tiny_config.get_config()
    config.camera.update(width=64, height=32)
    config.max_steps, config.memory.budget = 6, 40
    config.train.sizes.decoder.update(mlp_width=32, layers=layers)
    experiment = Experiment().override(config.to_dict())
    tokenizer = build_word_tokenizer(
        (e.instruction.instruction_text for _, e, _ in iterate_episode_cases()), ()
    )
    model = with_fusion(
        experiment.train.sizes.create_navigator_config(PromptTokenizer(tokenizer).vocabulary_size),
        ((0, 0),),
    )
    rng = np.random.default_rng(0)
    weights = {  # non-zero, so that fusion and the geometry cache affect the output
        name: weight if weight.any() else rng.normal(0, 0.1, weight.shape).astype(np.float32)
        for name, weight in create_random_weights(model, 0).items()
    }
    stop_token_id = PromptTokenizer(tokenizer).codec.name_token_ids[Action.STOP][0]
    weights["embedding"][stop_token_id] = 0  # so that STOP is seldom the argmax
    directory.mkdir()
    metadata = CheckpointMetadata(
        model=model, settings=experiment.settings, min_pixels=1024, stream_frames=stream_frames
    )
    write_checkpoint(directory, metadata, tokenizer, weights)
    return directory
