"""GHOST: retains salient patches of frames where the camera moved and the depth varies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from einops import reduce
from jax.nn import sigmoid
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from adageo_jax.memory import kv_cache
from adageo_jax.memory.budgets import compute_layer_budgets, validate_budget
from adageo_jax.memory.frame import Frame
from adageo_jax.memory.kv_cache import EntryIds, EntryScores, KVEntries, LayerKVCache
from adageo_jax.memory.rule import GeometryKVCache, Rule
from adageo_jax.memory.signals import normalize_l2
from adageo_jax.models.array_types import Patches
from adageo_jax.models.patches import MERGE
from adageo_jax.models.vggt.camera_head import POSE_WIDTH, PoseCache, initialize_pose_cache
from adageo_jax.ops.buffers import round_up_capacity
from adageo_jax.ops.top_k import compute_top_k_mask
from adageo_jax.settings import MemorySettings

PLACEHOLDER = 0.5  # substitutes for pose and depth signals that are not computed yet
EPSILON = 1e-8


class GhostState(NamedTuple):
    saliency: Float[Array, "frames patches"]
    poses: Float[Array, "frames 9"]  # NaN where the heads did not run
    depth_variation: Float[Array, " frames"]  # NaN where the heads did not run
    pose_cache: PoseCache


class Ghost(Rule):
    """Evicts before attention. Scores are independent of keys, so one top-k serves all layers."""

    CAMERA, GEOMETRY, RECENCY = 0.55, 0.55, 0.25  # weights in a frame's score
    SALIENCY, CONFIDENCE = 0.28, 0.80  # weights in a patch's score
    SPECIAL_BONUS, SPECIAL_STEP = 0.3, 1e-6

    @classmethod
    def vggt_heads(cls, settings: MemorySettings) -> frozenset[str]:
        return super().vggt_heads(settings) | {"depth_head", "camera_head"}

    def capacities(self, frame: int) -> list[int]:
        validate_budget(self.settings.budget, self.layer_count, 1, "one token")
        budgets = compute_layer_budgets(self.settings.budget, self.layer_count)
        return [min(budget, self.episode_tokens) for budget in budgets]

    def get_first_evictions(self) -> Int[np.ndarray, " layers"]:
        """The frame index at which each layer first exceeds its budget, or `max_frames`."""
        return np.array(self.capacities(0)) // self.frame_tokens

    def first_notes(self) -> GhostState:
        assert self.camera_head is not None
        return GhostState(
            jnp.zeros((self.max_frames, self.grid.cells)),
            jnp.full((self.max_frames, POSE_WIDTH), jnp.nan, jnp.float32),
            jnp.full(self.max_frames, jnp.nan, jnp.float32),
            initialize_pose_cache(self.camera_head),
        )

    def empty_memory(self, width: int, dtype: DTypeLike, frame: int = 0) -> GeometryKVCache:
        """The ids have one row for each budgeted slot. Keys and values are padded for attention."""
        cache, layers = super().empty_memory(width, dtype, frame), []
        for layer in cache.layers:
            entries = kv_cache.expand_cache(layer, round_up_capacity(len(layer.tokens.ids))).tokens
            layers.append(layer._replace(tokens=entries._replace(ids=layer.tokens.ids)))
        return cache._replace(layers=tuple(layers))

    def before_frame(self, memory: GeometryKVCache, patches: Patches) -> GeometryKVCache:
        """Stores in each layer's note the rows that the frame's entries will overwrite."""
        frame_saliency = _compute_gradient_magnitude(patches).ravel()
        saliency = memory.notes.saliency.at[memory.frame].set(frame_saliency)
        notes, count = memory.notes._replace(saliency=saliency), self.frame_tokens
        ids, valid_mask = kv_cache.stack_entry_ids(memory.layers)
        new_ids = jnp.tile(memory.frame * count + jnp.arange(count), (self.layer_count, 1))
        ids = jnp.concatenate([ids, new_ids], axis=1)
        valid_mask = jnp.pad(valid_mask, ((0, 0), (0, count)), constant_values=True)
        scores, budgets = self.scores(notes, ids), jnp.array(self.capacities(0))
        retained_mask = compute_top_k_mask(scores, ids, valid_mask, budgets)
        new_mask, old_mask = retained_mask[:, -count:], retained_mask[:, :-count]
        targets = zip(memory.layers, kv_cache.find_free_indices(new_mask, old_mask), strict=True)
        layers = tuple(layer._replace(note=rows) for layer, rows in targets)
        return memory._replace(layers=layers, notes=notes)

    def before_attention(self, layer: LayerKVCache, newest: KVEntries) -> LayerKVCache:
        length = jnp.minimum(layer.filled + self.frame_tokens, len(layer.tokens.ids))
        return LayerKVCache(kv_cache.scatter_entries(layer.tokens, newest, layer.note), length)

    def observes(self, frame: int) -> bool:
        """Pose and depth affect only a layer's first eviction."""
        return any(frame < limit < self.max_frames for limit in self.get_first_evictions())

    def observe(self, frame: Frame, notes: Any) -> dict[str, Any]:
        variation = _compute_gradient_magnitude(frame.depth[..., None]).var(ddof=1)
        return {"camera_pose": frame.pose(notes.pose_cache), "depth_variation": variation}

    def after_frame(
        self, memory: GeometryKVCache, newest: Sequence[KVEntries], observed: dict[str, Any]
    ) -> GeometryKVCache:
        if not observed:
            return memory
        notes, (pose, cache) = memory.notes, observed["camera_pose"]
        poses = notes.poses.at[memory.frame].set(pose)
        variation = notes.depth_variation.at[memory.frame].set(observed["depth_variation"])
        return memory._replace(notes=GhostState(notes.saliency, poses, variation, cache))

    def scores(self, notes: GhostState, ids: EntryIds) -> EntryScores:
        """Frames up to a layer's first eviction are scored together, and each later one alone.

        A score's inputs never change after its frame, so scores are recomputed and not stored.
        """
        frames, first = np.arange(self.max_frames), self.get_first_evictions()[:, None]
        is_joint = frames <= first
        patch = self.SALIENCY * sigmoid(notes.saliency) + self.CONFIDENCE * sigmoid(PLACEHOLDER)

        def get_divisor(x: Array, default: Array | float) -> Array:
            """Returns the maximum of `x` for jointly scored frames, and `default` for others."""
            x = jnp.where(is_joint, x, 0)
            return jnp.where(is_joint, x.max(axis=1, keepdims=True) + EPSILON, default)

        def score_special(frame_score: Array, index: Array | int) -> Array:
            return frame_score + self.SPECIAL_BONUS + self.SPECIAL_STEP * index

        motion = jnp.where(frames < first, _compute_camera_motion(notes.poses), PLACEHOLDER)
        frame_score = self.CAMERA * sigmoid(motion)
        variation = jnp.where(frames < first, notes.depth_variation, PLACEHOLDER)
        frame_score += self.GEOMETRY * sigmoid(variation)
        frame_score += self.RECENCY * sigmoid((jnp.asarray(frames) + 1) / (first + 1))
        frame_score = jnp.where(is_joint, frame_score / get_divisor(frame_score, 1), 1)
        patch_divisor = get_divisor(patch.max(axis=1), 1)
        max_score = score_special(frame_score, self.special_tokens - 1)  # no patch scores over 1
        max_score = get_divisor(max_score, max_score + EPSILON)

        frame, index = jnp.divmod(ids, self.frame_tokens)
        frame_score, patch_divisor, max_score = (
            jnp.take_along_axis(table, frame, axis=1)
            for table in (frame_score, patch_divisor, max_score)
        )
        patch_score = patch[frame, jnp.maximum(index - self.special_tokens, 0)] / patch_divisor
        is_special, special_score = index < self.special_tokens, score_special(frame_score, index)
        scores = jnp.where(is_special, special_score, (frame_score + patch_score) / 2)
        return jnp.where(frame == 0, jnp.inf, scores / max_score)

    def signals(self, notes: Any, frames: int) -> dict[str, np.ndarray]:
        saliency = notes.saliency[:frames].reshape(frames, *self.grid)
        return {
            "saliency": reduce(saliency, "f (r y) (c x) -> f r c", "mean", y=MERGE, x=MERGE),
            "camera_pose": notes.poses[:frames],
            "depth_variation": notes.depth_variation[:frames],
        }


def _compute_gradient_magnitude(
    x: Float[Array, "rows columns channels"],
) -> Float[Array, "rows columns"]:
    """The magnitude of the forward differences, with the last ones repeated at the border."""
    dy, dx = (
        jnp.square(jnp.diff(x.astype(jnp.float32), axis=axis)).sum(axis=-1) for axis in (0, 1)
    )
    squared_norm = jnp.pad(dy, ((0, 1), (0, 0)), "edge") + jnp.pad(dx, ((0, 0), (0, 1)), "edge")
    return jnp.sqrt(squared_norm)


def _compute_camera_motion(poses: Float[Array, "frames 9"]) -> Float[Array, " frames"]:
    """Returns the camera's translation plus rotation since the previous frame."""
    distance = jnp.linalg.norm(jnp.diff(poses[:, :3], axis=0), axis=1)
    quaternions = normalize_l2(poses[:, 3:7])
    rotation = 1 - jnp.abs((quaternions[1:] * quaternions[:-1]).sum(axis=1))
    return jnp.pad(distance + rotation, (1, 0), constant_values=PLACEHOLDER)
