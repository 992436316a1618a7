"""Batched and forked episodes match single episodes."""

import copy
import functools
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import adageo_jax
from adageo_jax import InputError, RunError
from adageo_jax.policy import memory_usage
from adageo_jax.policy.slots import initialize_state, prefill_slot
from adageo_jax.policy.state import StepInputs
from adageo_jax.policy.step import run_step
from tests.memory.test_plugins import Brightest
from tests.support.agents import record_compilations, write_random_checkpoint

MAX_STEPS = 20
FRAMES = np.random.default_rng(0).integers(256, size=(4, MAX_STEPS, 32, 64, 3), dtype=np.uint8)
# The second instruction spans three text chunks.
INSTRUCTIONS = ["Turn left.", "Go on, then turn right. " * 40, "Stop by the door.", "Go back."]
HYBRID_LAYERS = "linear_attention", "full_attention"
# Decoder layers and `stream_frames` by model. The window layout compiles per history size.
MODELS = {
    "window": (("full_attention",), None),
    "hybrid_window": (HYBRID_LAYERS, None),
    "stream": (HYBRID_LAYERS, 3),
}
SLOW_MODELS = [pytest.param(name, marks=pytest.mark.slow) for name in ("hybrid_window", "stream")]


@pytest.fixture(scope="module")
def load_policy(tmp_path_factory):
    @functools.cache
    def get_checkpoint(name):
        return write_random_checkpoint(tmp_path_factory.mktemp(name) / "checkpoint", *MODELS[name])

    @functools.cache
    def load(model_name, kind="navigation"):
        memory = {
            "kind": kind,
            "budget": 140,
            "start_frames": 1,
            "recent_frames": 2,
            "weights.confidence": 0,
        }
        return adageo_jax.load(
            get_checkpoint(model_name), {"max_steps": MAX_STEPS, "memory": memory}
        )

    return load


def assert_same_results(actual, expected):
    np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=2e-4, rtol=0)
    assert actual.action is expected.action


def assert_same_cache(batch, slot_index, episode):
    assert_equal = functools.partial(jax.tree.map, np.testing.assert_array_equal)
    assert_equal(batch.kept_tokens(slot_index), episode.kept_tokens())
    assert_equal(batch.kept_shares(slot_index), episode.kept_shares())
    assert batch.cache_bytes(slot_index) == episode.cache_bytes()
    if episode.steps:
        assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4)
        jax.tree.map(assert_close, batch.signals(slot_index), episode.signals())
        assert_close(batch.action_share(slot_index).total, episode.action_share().total)


@pytest.mark.parametrize(
    "model_name, kind",
    [
        ("window", "navigation"),
        pytest.param("hybrid_window", "navigation", marks=pytest.mark.slow),
        *(
            pytest.param("stream", kind, marks=pytest.mark.slow)
            for kind in ("navigation", "window", "full", "ghost", "infinitevggt", Brightest)
        ),
    ],
)
def test_slots_at_different_steps_equal_single_episodes(load_policy, model_name, kind):
    policy = load_policy(model_name, kind)
    batch = policy.start_batch(INSTRUCTIONS[:3])
    episodes = list(map(policy.start, INSTRUCTIONS[:3]))
    frames, recompilations = list(FRAMES[:3]), []
    for tick in range(26):
        if tick == 18:
            batch.reset(1, INSTRUCTIONS[3])
            episodes[1], frames[1] = policy.start(INSTRUCTIONS[3]), FRAMES[3]
        # One slot reaches max_steps, one pauses periodically, and one starts late.
        is_active = [tick < MAX_STEPS, tick % 5 != 3, tick >= 11]
        inputs = [frames[i][episodes[i].steps] if is_active[i] else None for i in range(3)]
        with record_compilations() as compilations:
            results = batch.step(inputs)
        recompilations += compilations if tick else []
        for slot_index, (episode, frame) in enumerate(zip(episodes, inputs, strict=True)):
            if frame is None:
                assert results[slot_index] is None
            else:
                assert_same_results(results[slot_index], episode.step(frame))
            assert_same_cache(batch, slot_index, episode)
    assert batch.steps == [MAX_STEPS, 6, 15]
    assert not recompilations or kind in ("full", "ghost", "infinitevggt")
    assert (len(episodes[0].kept_tokens()[0].T) < MAX_STEPS * 13) == (kind != "full")


@pytest.mark.parametrize("model_name", ["window", *SLOW_MODELS])
@pytest.mark.parametrize("fork", [lambda x: x.fork(), copy.copy, copy.deepcopy])
def test_forks_continue_independently(load_policy, model_name, fork):
    policy = load_policy(model_name)
    original, *references = (policy.start(INSTRUCTIONS[0]) for _ in range(3))
    initial_fork = fork(original)
    for frame in FRAMES[0, :10]:
        for episode in (original, *references):
            episode.step(frame)
    episodes = original, fork(original)
    for step_index in range(10, MAX_STEPS):
        for episode, reference, frames in zip(episodes, references, FRAMES, strict=False):
            assert_same_results(
                episode.step(frames[step_index]), reference.step(frames[step_index])
            )
    assert not np.array_equal(*(episode.kept_tokens() for episode in episodes))
    assert initial_fork.steps == 0


def test_a_forked_batch_is_independent(load_policy):
    batch = load_policy("window").start_batch(INSTRUCTIONS[:3])
    batch.step(FRAMES[:3, 0])
    forked_batch = copy.copy(batch)
    expected = batch.step(FRAMES[:3, 1])
    batch.reset(0, INSTRUCTIONS[3])
    forked_batch.reset(1, INSTRUCTIONS[1])
    assert_same_results(forked_batch.step(FRAMES[:3, 1])[0], expected[0])
    assert (batch.steps, forked_batch.steps) == ([0, 2, 2], [2, 1, 2])


class LateStateRule(Brightest):
    def before_attention(self, layer, newest):
        return super().before_attention(layer._replace(note=newest.keys.mean(0)), newest)

    def rows_needed(self, memory, frame):
        assert memory.layers[0].tokens.ids.max() == 0
        return self.capacities(frame)


@pytest.mark.slow
def test_rule_with_changing_state_structure_requires_batch_size_1(load_policy):
    policy = load_policy("stream", LateStateRule)
    with pytest.raises(RunError, match=r"LateStateRule.* changed the structure of its notes"):
        policy.start_batch(INSTRUCTIONS[:3]).step(FRAMES[:3, 0])
    batch = policy.start_batch(INSTRUCTIONS[:1])
    [first_result] = batch.step(FRAMES[:1, 0])
    batch.reset(0, INSTRUCTIONS[0])
    assert_same_results(batch.step(FRAMES[:1, 0])[0], first_result)


def test_a_fork_that_does_not_fit_is_rejected(load_policy, monkeypatch):
    episode = load_policy("window").start(INSTRUCTIONS[0])
    episode.step(FRAMES[0, 0])
    monkeypatch.setattr(memory_usage, "_get_free_bytes", lambda device: 1000)
    with pytest.raises(InputError, match="a fork does not fit"):
        episode.fork()


@pytest.mark.slow
def test_run_step_is_one_pure_function(load_policy):
    policy = load_policy("stream")
    engine, episode = policy.engine, policy.start(INSTRUCTIONS[0])
    config = engine.create_config()
    instruction = engine.prompt.tokenize_instruction(INSTRUCTIONS[0])
    prompt, suffix = engine.create_prompt_inputs(instruction), engine.embed_suffixes([instruction])

    @jax.jit
    def run_episode(params, frames):
        def scan_step(state, frame):
            state, output = run_step(params, state, StepInputs(frame[None], suffix), config)
            return state, output.logprobs[0, 0]

        state = prefill_slot(params, initialize_state(config, 1), prompt, 0, config)
        return jax.lax.scan(scan_step, state, frames)[1]

    expected = [episode.step(frame).logprobs for frame in FRAMES[0]]
    np.testing.assert_allclose(run_episode(engine.params, FRAMES[0]), expected, atol=2e-4)


FRAME = FRAMES[0, 1]


@pytest.mark.parametrize(
    "frames, message",
    [
        ([FRAME, FRAME, FRAME / 255], r"frames\[2\]: .* not float64"),
        ([FRAME, "frame.png", None], r"frames\[1\]: .* not str"),
        ([None, FRAME[:31, :62], FRAME], r"frames\[1\]: .* a batch, from 64x32 to 62x31"),
        ([FRAME, FRAME], "frames must be a list with 3 entries, but has 2"),
        (FRAME, "3 entries, but has 32"),
        (None, "3 entries, but is NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_frame_is_reported_and_advances_no_episode(load_policy, frames, message):
    batch = load_policy("window").start_batch(INSTRUCTIONS[:3])
    batch.step(FRAMES[:3, 0])
    reference = batch.fork()
    with pytest.raises(InputError, match=message):
        batch.step(frames)
    assert batch.step([None] * 3) == [None] * 3 and batch.steps == [1, 1, 1]
    for results in zip(batch.step(FRAMES[:3, 1]), reference.step(FRAMES[:3, 1]), strict=True):
        assert_same_results(*results)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda policy: policy.start_batch("Stop."), "instructions must be a list, not str"),
        (lambda policy: policy.start_batch([]), "instructions is empty"),
        (lambda policy: policy.start_batch(["Go.", " "]), r"instructions\[1\]: .* is empty"),
        (lambda policy: policy.start_batch(["Go."] * 2).reset(2, "Go."), "from 0 to 1, not 2"),
        (lambda policy: policy.start_batch(["Go."] * 2).kept_tokens(-1), "from 0 to 1, not -1"),
        (lambda policy: policy.start_batch(["Go."] * 2).signals(0), "has had no step yet"),
    ],
)
def test_invalid_arguments_are_rejected(load_policy, call, message):
    with pytest.raises(InputError, match=message):
        call(load_policy("window"))


def test_oversized_batch_error_reports_max_batch_size(load_policy, monkeypatch):
    policy, statistics = load_policy("stream"), {"bytes_limit": 2**30, "bytes_in_use": 2**28}
    device = SimpleNamespace(memory_stats=lambda: statistics)
    monkeypatch.setattr(memory_usage, "get_default_device", lambda: device)
    array_count = len(jax.live_arrays())
    with pytest.raises(InputError, match="a batch of 100000 does not fit") as error_info:
        policy.start_batch(["Stop."] * 100_000)
    assert len(jax.live_arrays()) <= array_count
    max_size = int(re.search(r"largest batch that fits is (\d+)", str(error_info.value))[1])
    assert 2**27 < max_size * policy.engine.estimate_episode_bytes() < 2**28
    with pytest.raises(InputError, match="does not fit"):
        policy.start_batch(["Stop."] * (max_size + 1))

    batch = policy.start_batch(["Stop."] * max_size)
    statistics["bytes_in_use"] += 2**26
    with pytest.raises(InputError, match="does not fit"):
        batch.step([FRAME] * max_size)
