"""The encoded frames of each slot, on the host, for the windows of later steps."""

from collections.abc import Sequence

import jax
import numpy as np

from adageo_jax.sequence.tokens import EncodedFrame


class FrameHistory:
    def __init__(self, batch_size: int) -> None:
        self.frames: list[list[EncodedFrame]] = [[] for _ in range(batch_size)]
        self._pending: tuple[EncodedFrame, Sequence[int]] | None = None

    def append_async(self, batched_frame: EncodedFrame, slot_indices: Sequence[int]) -> None:
        """Starts the device-to-host transfer. `finish_append` must follow."""
        jax.copy_to_host_async(batched_frame)
        self._pending = batched_frame, slot_indices

    def finish_append(self) -> None:
        """Waits for the transfer, and appends each slot's frame with a batch axis of size 1."""
        if self._pending:
            (batched_frame, slot_indices), self._pending = self._pending, None
            host_frame = jax.device_get(batched_frame)
            for index in slot_indices:
                self.frames[index].append(jax.tree.map(lambda x, i=index: x[[i]], host_frame))

    def gather_frames(self, indices_by_slot: Sequence[Sequence[int]]) -> list[EncodedFrame]:
        """Batched frames, as NumPy arrays: jit transfers them faster than `device_put` does."""
        pairs = list(zip(self.frames, indices_by_slot, strict=True))
        if any(max(indices) >= len(frames) for frames, indices in pairs):
            self.finish_append()
        by_slot = [[frames[i] for i in indices if frames] for frames, indices in pairs]
        if len(by_slot) == 1:  # stacking would copy
            return by_slot[0]
        if not all(by_slot):  # another slot's frames could be non-finite, so the padding is zeros
            padding = jax.tree.map(np.zeros_like, max(by_slot, key=len))
            by_slot = [frames or padding for frames in by_slot]
        return jax.tree.map(lambda *slots: np.concatenate(slots), *by_slot)

    def copy(self) -> "FrameHistory":
        """Returns a shallow copy, which is safe because frames are immutable."""
        clone = FrameHistory(0)
        clone.frames = [list(frames) for frames in self.frames]
        return clone
