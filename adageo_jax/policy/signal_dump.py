"""The file of `adageo replay --signals`: a rule's signals and retained token ids."""

import json
from pathlib import Path
from typing import Any, Final

import numpy as np

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import write_file_atomically
from adageo_jax.models.patches import MERGE
from adageo_jax.policy.episode import PolicyEpisode
from adageo_jax.policy.policy import Policy

FORMAT_VERSION: Final = 1


class SignalDump:
    """Stores each token's lifetime, since the ids of every step would take gigabytes."""

    def __init__(self, policy: Policy, episode: PolicyEpisode, frame_count: int) -> None:
        if (geometry := policy.engine.metadata.model.geometry) is None:
            raise InputError("this checkpoint has no fusion, and so no memory and no signals")
        self._special_tokens = geometry.vggt.special_tokens
        self._settings, self._episode, self._frame_count = policy.settings, episode, frame_count

    def record_step(self) -> None:
        entries = self._episode.kept_tokens()
        if self._episode.steps == 1:
            image_tokens = np.asarray(self._episode.kept_shares()).size
            frame_tokens = self._special_tokens + MERGE**2 * image_tokens
            shape = (len(entries), *entries[0].shape[:-1], self._frame_count, frame_tokens)
            self._lifetimes = np.zeros(shape, np.uint16)
        for counts, ids in zip(self._lifetimes, entries, strict=True):
            counts = counts.reshape(*ids.shape[:-1], -1)
            np.put_along_axis(counts, ids, np.take_along_axis(counts, ids, -1) + 1, -1)

    def write(self, path: Path) -> None:
        retained_ids = self._episode.kept_tokens()
        max_count = max(ids.shape[-1] for ids in retained_ids)
        kept_ids = np.full((*self._lifetimes.shape[:-2], max_count), -1, np.int32)
        for row, ids in zip(kept_ids, retained_ids, strict=True):
            row[..., : ids.shape[-1]] = ids
        content: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "settings": json.dumps(self._settings.model_dump()),
            "kept_ids": kept_ids,
            "steps_kept": self._lifetimes,
            **{f"signals/{name}": values for name, values in self._episode.signals().items()},
        }
        with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, **content)
