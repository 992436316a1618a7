"""Segments, signals, budgets and eviction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from adageo_jax.memory import kv_cache, segments
from adageo_jax.memory.budgets import compute_layer_budgets
from adageo_jax.memory.frame import Frame, GeometryFeatures
from adageo_jax.memory.navigation import Navigation
from adageo_jax.memory.rules import Full
from adageo_jax.models.config import BranchConfig
from adageo_jax.models.fusion import FusionBranch
from adageo_jax.models.layers import create_kernel_parameter
from adageo_jax.models.patches import PatchGrid
from adageo_jax.ops.target import H100, use_compilation_target
from adageo_jax.ops.top_k import compute_top_k_mask
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.settings import MemorySettings
from tests.support.recordings import POLICY, OracleCase


@pytest.mark.parametrize(
    "expected_segments",
    [
        ["Walk on"],
        ["Go left,  ", "stop. "],
        ["Exit ", "and then wait ", "AFTER THAT rest ", "then sit"],
        ["Stand next to the table and chairs ", "and turn round ", "next leave"],
        ["Walk 1.", "5 m;", "wait:", "rest"],
        ["आगे बढ़ें। रुकें।"],
    ],
)
def test_instruction_splits_into_segments(expected_segments):
    text = "".join(expected_segments)
    assert [
        text[start:end] for start, end in segments.find_segment_spans(text)
    ] == expected_segments


@pytest.mark.parametrize("name", ["nav", "nav_hindi"])
def test_segments_match_oracle(name):
    case = OracleCase(name)
    instruction = PromptTokenizer((POLICY / "tokenizer.json").read_text()).tokenize_instruction(
        case.instruction
    )
    membership_mask = segments.assign_segment_tokens(
        instruction.segment_spans, instruction.token_spans
    )
    assert instruction.ids == case.expected["instruction/token_ids"].tolist()
    assert (instruction.segment_spans == case.expected["instruction/segment_spans"]).all()
    assert (membership_mask.argmax(axis=0) == case.expected["instruction/token_segment"]).all()


def test_empty_segment_gets_overlapping_tokens():
    membership_mask = segments.assign_segment_tokens(
        np.array([[0, 3], [3, 4]]), np.array([[0, 1], [1, 4]])
    )
    assert membership_mask.tolist() == [[True, True], [False, True]]


def test_layer_budgets_match_oracle():
    budgets = compute_layer_budgets(900_000, 24)
    assert (min(budgets), max(budgets), sum(budgets)) == (30_974, 64_607, 899_985)
    assert compute_layer_budgets(7700, 24) == OracleCase("nav").metadata["layer_budgets"]


# XLA flushes subnormal numbers to zero. Real scores are never subnormal.
SCORES = st.sampled_from([-1.5, -0.0, 0.0, 2.0]) | st.floats(
    allow_nan=False, allow_subnormal=False, width=32
)


@pytest.mark.parametrize("target", [None, H100])
@given(
    arrays(np.float32, 20, elements=SCORES),
    st.permutations(range(20)),
    st.integers(0, 20),
    st.integers(1, 20),
)
def test_top_k_mask_matches_stable_sort(target, scores, ids, count, budget):
    inputs = scores, np.array(ids), np.arange(20) < count, np.array(budget)
    with use_compilation_target(target):
        mask = jax.jit(compute_top_k_mask)(*(x[None] for x in inputs))[0]
    ranking = sorted(range(count), key=lambda slot: (-scores[slot], ids[slot]))
    assert np.flatnonzero(mask).tolist() == sorted(ranking[:budget])


def create_entries(ids):
    rows = jnp.asarray(ids, jnp.float32)[:, None]
    return kv_cache.KVEntries(rows, -rows, jnp.asarray(ids))


@given(st.lists(st.randoms(use_true_random=False), min_size=6, max_size=6))
def test_eviction_keeps_each_key_with_its_value_and_id(rngs):
    layer, expected = kv_cache.initialize_layer_cache(12, 1, jnp.float32), []
    for frame, rng in enumerate(rngs):
        new_entries = create_entries(np.arange(5) + 5 * frame + 1)
        layer = kv_cache.append_entries(layer, new_entries)
        expected = rng.sample(expected + new_entries.ids.tolist(), min(7, len(expected) + 5))
        ids, valid_mask = kv_cache.stack_entry_ids([layer])
        [layer] = jax.jit(kv_cache.evict_entries)(
            [layer], [new_entries], valid_mask & np.isin(ids, expected)
        )
        keys, values, ids = (np.ravel(x)[: layer.filled] for x in layer.tokens)
        assert sorted(ids) == sorted(expected) and (keys == ids).all() and (values == -ids).all()


def test_full_rule_doubles_capacity_up_to_max_steps():
    rule = Full(MemorySettings(), 100, PatchGrid(2, 2), 1, 1, 8)
    frame_capacities = [rule.capacities(frame)[0] // 5 for frame in range(100)]
    assert all(capacity > frame for frame, capacity in enumerate(frame_capacities))
    assert sorted(set(frame_capacities)) == [16, 32, 64, 102]  # rounded up for attention


@pytest.mark.parametrize("novel_index", [1, 2, 3])
def test_bfloat16_ranks_frames_whose_cosine_is_0_999(novel_index):
    """Four frames differ only in novelty, by less than bfloat16 resolves near 1."""
    rng, grid, width = np.random.default_rng(novel_index), PatchGrid(2, 2), 512
    branch = FusionBranch(
        BranchConfig(level=0, layer=0, mlp_width=width, gate_width=1), 128, width, nnx.Rngs(0)
    )
    branch.mlp.down.kernel = create_kernel_parameter(nnx.Rngs(1), (width, width))
    branch = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), branch)
    base, *changes = rng.standard_normal((5, *grid, 128))

    def compute_constant_confidence(levels):
        return None, jnp.full((28, 28), 2.0)

    def compute_signals(frame):
        level = base + (0.032 if frame == novel_index else 0.023) * changes[frame]
        modules = dict.fromkeys(["depth_head", "point_head"], compute_constant_confidence), branch
        features = GeometryFeatures([], level.astype(jnp.bfloat16), None)
        return rule.observe(
            Frame(frame, None, level, jnp.zeros((1, width)), features, *modules), None
        )

    rule = Navigation(MemorySettings(budget=4 + 4), 4, grid, 1, 1, width)
    frames = [compute_signals(frame) for frame in range(4)]
    descriptors = np.array([frame["novelty"] for frame in frames], float)
    cosines = (descriptors @ descriptors.T)[np.triu_indices(4, 1)]
    assert 0.9985 < cosines.min() < cosines.max() < 0.9996

    memory = rule.empty_memory(1, jnp.bfloat16)
    for frame, frame_signals in enumerate(frames):
        notes = memory.notes.record(frame, frame_signals)
        memory = memory._replace(notes=notes, frame=jnp.int32(frame))
    ids = jnp.arange(20)[None]
    scores = rule.scores(memory, ids, ids >= 0).reshape(4, 5)[:, 1]
    gram = descriptors @ descriptors.T - 2 * np.eye(4)
    assert scores.argmax() == novel_index
    np.testing.assert_allclose(memory.notes.get_novelty(3), (1 - gram.max(axis=1)) / 2, atol=1e-6)
