"""A replica's agents, parameter updates and batch plans."""

import os
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest

from adageo_jax import InputError, RunError
from adageo_jax.models.navigator import create_abstract_navigator
from adageo_jax.policy import memory_usage
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.policy.frame_history import FrameHistory
from adageo_jax.policy.parameters import get_required_parameters
from adageo_jax.policy.replica import PolicyReplica, load_replicas, plan_batches
from adageo_jax.sequence.tokens import EncodedFrame
from tests.support.agents import ScriptedPolicy, record_compilations
from tests.support.generated import iterate_episode_cases

FRAME = np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8)


def load_replica(directory, overrides=None):
    checkpoint = Checkpoint(directory)
    settings = checkpoint.manifest.settings.override(overrides or {})
    return load_replicas(checkpoint, settings, jax.local_devices()[:1])[0]


@pytest.fixture
def replica(tiny_checkpoint):
    return load_replica(tiny_checkpoint)


@pytest.fixture
def agent(replica):
    """It has the executables of `adageo eval --in-flight=4`."""
    texts = [episode.instruction.instruction_text for _, episode, _ in iterate_episode_cases()]
    return replica.create_agent(2, replica.policy.engine.find_max_instruction_length(texts))


@pytest.fixture
def weights(tiny_checkpoint):
    checkpoint = Checkpoint(tiny_checkpoint)
    model = create_abstract_navigator(checkpoint.manifest.model)
    required = get_required_parameters(model, checkpoint.manifest.settings)
    return {name: np.array(weight) for name, weight in checkpoint.read_weights(required)}


def predict_second_step(agent, instructions):
    for slot_index, instruction in enumerate(instructions):
        agent.reset_slot(slot_index, instruction)
    agent.predict_actions([FRAME, FRAME])
    return agent.predict_actions([FRAME, FRAME])


def test_parameter_update_copies_device_arrays_without_recompiling(replica, agent, weights):
    instructions = "turn left", "turn right"
    for _ in range(2):  # the second also resets slots that have stepped
        original = predict_second_step(agent, instructions)[0]
    scaled = {name: jax.device_put(1.5 * w, replica.device) for name, w in weights.items()}
    replica.update_parameters(scaled)
    for array in scaled.values():
        array.delete()  # as a training step that donates them does
    with record_compilations() as events:
        updated = predict_second_step(agent, instructions)[0]
    assert not events
    replica.update_parameters(weights)
    restored = predict_second_step(agent, instructions)[0]
    assert [each.parameter_version for each in (original, updated, restored)] == [0, 1, 2]
    assert abs(updated.logprobs - original.logprobs).max() > 1e-3
    np.testing.assert_array_equal(restored.logprobs, original.logprobs)


def test_parameter_update_names_a_missing_or_misshapen_weight(replica, weights):
    with pytest.raises(InputError, match=r"weights\['embedding'\] has shape \(1,\)"):
        replica.update_parameters(weights | {"embedding": np.zeros(1)})
    del weights["embedding"]
    with pytest.raises(InputError, match="weights has no 'embedding'"):
        replica.update_parameters(weights)
    assert replica.parameter_version == 0


def test_non_finite_slot_fails_alone_and_is_reusable(replica, agent, weights):
    expected = predict_second_step(agent, ["turn left", "turn left"])[1]
    tokenize = replica.policy.engine.prompt.tokenize_instruction
    [token_id] = set(tokenize("turn kitchen").ids) - set(tokenize("turn left").ids)
    weights["embedding"][token_id] = np.nan
    replica.update_parameters(weights)
    error, healthy = predict_second_step(agent, ["turn kitchen", "turn left"])
    assert isinstance(error, RunError) and "non-finite" in str(error)
    for prediction in (healthy, *predict_second_step(agent, ["turn left", "turn left"])):
        np.testing.assert_allclose(prediction.logprobs, expected.logprobs, atol=1e-5)


def test_instruction_longer_than_the_caches_is_rejected(agent):
    with pytest.raises(InputError, match="max_instruction_length="):
        agent.reset_slot(0, "left " * 1000)


def test_caches_fit_empty_slots_if_every_instruction_is_invalid(replica):
    agent = replica.create_agent(2, replica.policy.engine.find_max_instruction_length([" "]))
    with pytest.raises(InputError, match="the instruction is empty"):
        agent.reset_slot(0, " ")


def test_history_padding_is_not_taken_from_a_non_finite_slot():
    history = FrameHistory(2)
    history.append_async(EncodedFrame(np.full((2, 3, 4), np.nan), {}), [0])
    [frame] = history.gather_frames([[0], [0]])
    assert np.isnan(frame.tokens[0]).all() and not frame.tokens[1].any()


def test_large_steps_and_growing_caches_are_not_batched(tiny_checkpoint, replica, monkeypatch):
    assert replica.policy.engine.estimate_max_batch_size(100, 2, 1) >= 8
    growing = load_replica(tiny_checkpoint, {"memory.kind": "full", "max_steps": 400})
    assert growing.policy.engine.estimate_max_batch_size(100, 2, 1) == 1
    monkeypatch.setattr(memory_usage, "_estimate_step_flops", lambda *_: 10**13)  # the paper's size
    assert replica.policy.engine.estimate_max_batch_size(100, 2, 1) == 1


@pytest.mark.parametrize(
    ("episode_count", "in_flight", "uses_habitat", "max_batch_size", "expected"),
    [
        (1000, None, False, 29, (16, 2)),
        (1000, None, False, 1, (1, 3)),
        (1000, None, True, 29, (4, 2)),
        (30, None, False, 29, (4, 2)),
        (23, None, False, 29, (1, 3)),
        (5, 8, False, 29, (4, 2)),
        (1000, 6, False, 29, (2, 3)),
        (1000, 5, False, 29, (1, 5)),
        (1000, 8, False, 1, (1, 8)),
    ],
)
def test_batch_plan(monkeypatch, episode_count, in_flight, uses_habitat, max_batch_size, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    policy = ScriptedPolicy()
    policy.max_batch_size = max_batch_size
    plan = plan_batches(
        [PolicyReplica(policy)], ["Go."] * episode_count, 1, in_flight, uses_habitat
    )
    assert (plan.batch_size, plan.batch_count) == expected
    assert plan.max_instruction_length == len("Go.")


@pytest.mark.parametrize(
    ("device_gib", "host_gib", "expected"), [(16, 512, 1), (24, 512, 2), (80, 512, 3), (80, 64, 1)]
)
def test_episode_count_is_limited_by_device_and_host_memory(
    monkeypatch, device_gib, host_gib, expected
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=host_gib << 30))
    statistics = {"bytes_limit": int(0.85 * device_gib * 2**30), "bytes_in_use": 10 * 2**30}
    policy, device = ScriptedPolicy(), SimpleNamespace(memory_stats=lambda: statistics)
    policy.estimate_episode_bytes = lambda: 4 * 2**30
    assert PolicyReplica(policy, device).count_fitting_episodes(8) == expected
