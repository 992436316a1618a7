"""The converted policy matches recordings of the authors' code, through the public API."""

import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import adageo_jax
from adageo_client import Client
from adageo_jax import Action
from adageo_jax.converters.convert import convert_checkpoint
from adageo_jax.data.frames import list_image_files
from adageo_jax.memory.ghost import Ghost
from adageo_jax.policy.checkpoint import Checkpoint, CheckpointMetadata
from adageo_jax.train.input_pipeline.batch import prepare_frame
from tests.support.agents import record_compilations
from tests.support.recordings import POLICY, VGGT, OracleCase
from tests.support.serving import create_random_image, start_test_server


def select_greedy_action(logprobs):
    stop, move, left, right = logprobs
    verb = np.argmax([stop, move, np.logaddexp(left, right)])
    return Action(verb + (verb == 2 and right > left))


def compute_margin(logprobs):
    """Returns the smallest log-prob gap that would change the greedy action."""
    stop, move, left, right = logprobs
    _, second, best = sorted([stop, move, np.logaddexp(left, right)])
    return min(best - second, abs(left - right) if select_greedy_action(logprobs) >= 2 else np.inf)


def compute_final_signals(policy, case):
    episode = policy.start(case.instruction)
    for frame in case.frames:
        episode.step(frame)
    return episode.signals()


SLOW_CASES = "nav_hindi", "nav_640", "window", "full", "ghost", "infinitevggt"


@pytest.mark.parametrize(
    "name", ["nav", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)]
)
def test_float32_logprobs_and_retained_ids_match_oracle(checkpoint, name):
    case = OracleCase(name)
    policy = adageo_jax.load(checkpoint, case.overrides)
    episode = policy.start(case.instruction)
    oracle_steps = zip(case.expected["action_logprobs"], case.expected["kept_ids"], strict=True)
    for frame, (logprobs, retained_ids) in zip(case.frames, oracle_steps, strict=True):
        step = episode.step(frame)
        assert step.logprobs.dtype == np.float32
        np.testing.assert_allclose(step.logprobs, logprobs, atol=2e-4, rtol=0)
        assert step.action is select_greedy_action(logprobs)
        for actual, ids in zip(episode.kept_tokens(), retained_ids, strict=True):
            np.testing.assert_array_equal(actual, ids[ids >= 0].reshape(*ids.shape[:-1], -1))

    stop, move, left, right = case.expected["token_logprobs"][-1]
    mass, argmax_id = episode.action_share(), case.expected["next_token_logits"][-1].argmax()
    actions = np.exp([stop[0], move[0], left.sum(), right.sum()])
    assert mass.total == pytest.approx(actions.sum(), rel=2e-4)
    assert mass.likeliest == policy.engine.prompt.get_token_text(int(argmax_id))

    counts, head_count = case.expected["kept_counts"], math.prod(retained_ids.shape[1:-1])
    assert episode.cache_bytes() == counts.sum(axis=1).max() * 2 * 48 * 4
    fractions = episode.kept_shares()
    frame, patch = np.divmod(retained_ids[retained_ids >= 0], case.metadata["tokens_per_frame"])
    row, column = np.divmod(patch - 5, 2 * fractions.shape[2])
    expected = np.zeros((len(counts), *fractions.shape[1:]))
    np.add.at(expected, tuple(x[patch >= 5] for x in (frame, row // 2, column // 2)), 1)
    np.testing.assert_allclose(fractions, expected / (4 * 24 * head_count), atol=1e-6)

    if name == "nav":
        assert_signals_match_oracle(episode.signals(), case)
    if name == "infinitevggt":
        budgets = episode.signals()["layer_budgets"]
        np.testing.assert_array_equal(budgets, case.expected["layer_budgets"])
    if name == "ghost":
        # The last layer to evict does so at frame 6. The recording has the later poses too.
        assert np.isnan(episode.signals()["camera_pose"][6:]).all()
        with mock.patch.object(Ghost, "observes", return_value=True):
            poses = compute_final_signals(policy, case)["camera_pose"]
        np.testing.assert_allclose(poses, case.expected["camera_pose"], atol=5e-5, rtol=0)


@pytest.mark.slow
def test_server_matches_oracle_without_recompiling(checkpoint):
    case = OracleCase("nav_640")
    policy = adageo_jax.load(checkpoint, case.overrides)
    files = [path.read_bytes() for path in list_image_files(case.directory / "frames")]
    other_inputs = [
        (create_random_image(0, (1280, 720)), 69),
        (create_random_image(1, (33, 57)), None),
        (create_random_image(2), 120),
    ]
    with start_test_server(policy, policy.settings) as server, record_compilations() as compiled:
        client = Client(server.url, timeout=120)
        with client.open(case.instruction) as episode:
            sequential = [episode.step(file).logprobs for file in files]
        episode, interleaved_logprobs = client.open(case.instruction), []
        for file, (frame, hfov), repeat_count in zip(files, other_inputs, (1, 9, 70), strict=True):
            with ThreadPoolExecutor() as threads:
                neighbor = Client(server.url, timeout=120).open("Turn left. " * repeat_count, hfov)
                future = threads.submit(neighbor.step, frame)
                interleaved_logprobs.append(episode.step(file).logprobs)
                future.result()
    np.testing.assert_allclose(sequential, case.expected["action_logprobs"], atol=2e-4, rtol=0)
    assert interleaved_logprobs == sequential and not compiled


def test_min_pixels_is_that_of_authors_evaluation_unless_set(tmp_path):
    convert_checkpoint(POLICY, VGGT, tmp_path / "out", {})
    metadata, frame = Checkpoint(tmp_path / "out").manifest, np.zeros((240, 320, 3), np.uint8)
    for min_pixels, token_count in [(None, 221), (12_544, 80)]:
        policy = adageo_jax.load(tmp_path / "out", {"min_pixels": min_pixels})
        assert policy.engine.create_config(frame.shape).grid.merged.cells == token_count
        training_metadata = CheckpointMetadata(
            model=metadata.model, settings=policy.settings, min_pixels=metadata.min_pixels
        )
        assert prepare_frame(frame, training_metadata).vision.size == token_count * 32**2 * 3


@pytest.mark.slow
def test_bfloat16_error_is_bounded(checkpoint):
    case = OracleCase("nav")
    policy = adageo_jax.load(checkpoint, case.overrides | {"dtype": "bfloat16"})
    episode = policy.start(case.instruction)
    steps = [episode.step(frame) for frame in case.frames]
    expected = case.expected["action_logprobs"]
    errors = np.abs([step.logprobs for step in steps] - expected)
    margins = [
        compute_margin(row)
        for s, row in zip(steps, expected, strict=True)
        if s.action != select_greedy_action(row)
    ]
    final_ids = zip(episode.kept_tokens(), case.expected["kept_ids"][-1], strict=True)
    overlap = np.concatenate([np.isin(actual, ids) for actual, ids in final_ids]).mean()
    print(f"{errors.max()=} {errors.mean()=} {overlap=}; other actions at {margins=}")
    # Dropping one signal, or eviction, moves a log-prob by 0.19 or more.
    assert 1e-3 < errors.max() < 0.18 and errors.mean() < 0.05
    # Which near ties flip depends on the CPU.
    assert max(margins, default=0) < 0.1 and overlap > 0.9


@pytest.mark.slow
def test_interleaved_episodes_do_not_affect_each_other(oracle_policy):
    case = OracleCase("nav")
    episode, neighbor = map(oracle_policy.start, [case.instruction, "Go back the way you came."])
    for frame, logprobs in zip(case.frames[:12], case.expected["action_logprobs"], strict=False):
        neighbor.step(255 - frame)
        np.testing.assert_allclose(episode.step(frame).logprobs, logprobs, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_small_max_steps_does_not_change_logprobs(checkpoint):
    """With max_steps=6, some layers' buffers are smaller than their budgets."""
    case = OracleCase("nav")
    logprobs = case.compute_logprobs(checkpoint, 6, max_steps=6)
    np.testing.assert_allclose(logprobs, case.expected["action_logprobs"][:6], atol=2e-4, rtol=0)


def assert_signals_match_oracle(signals, case):
    novelty = np.where(case.expected["novelty"] < 0, np.nan, case.expected["novelty"])
    for name in ("confidence", "relevance"):
        actual = signals[name].reshape(len(case.frames), -1)
        np.testing.assert_allclose(actual, case.expected[name], atol=5e-5, rtol=0)
    np.testing.assert_allclose(signals["novelty_by_step"], novelty, atol=5e-5, rtol=0)
    np.testing.assert_allclose(signals["novelty"][:, 2, 1], novelty[-1], atol=5e-5, rtol=0)
