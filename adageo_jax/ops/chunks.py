"""The chunked token layout that the delta rule's kernels share."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

CHUNK_SIZE = 64


@dataclasses.dataclass(frozen=True)
class ChunkLayout:
    """Pads each span to a multiple of `CHUNK_SIZE`, so that the scan yields its final state."""

    spans: tuple[int, ...]

    @property
    def span_ends(self) -> Int[np.ndarray, " spans"]:
        """The number of chunks up to the end of each span."""
        return np.cumsum([-(-span // CHUNK_SIZE) for span in self.spans])

    def split_chunks(self, x: Shaped[Array, "tokens *row"]) -> Shaped[Array, "chunks size *row"]:
        if len(self.spans) == 1:  # training has one span, and a gather's gradient is slow
            padded_rows = jnp.pad(x, [(0, -len(x) % CHUNK_SIZE)] + [(0, 0)] * (x.ndim - 1))
        else:
            rows = np.full(self.span_ends[-1] * CHUNK_SIZE, len(x), np.int32)
            rows[self._get_token_rows()] = np.arange(len(x))
            padded_rows = jnp.take(x, rows, axis=0, mode="fill", fill_value=0)
        return padded_rows.reshape(-1, CHUNK_SIZE, *x.shape[1:])

    def join_chunks(self, x: Shaped[Array, "chunks size *row"]) -> Shaped[Array, "tokens *row"]:
        rows = x.reshape(-1, *x.shape[2:])
        if len(self.spans) == 1:
            return rows[: self.spans[0]]
        return jnp.take(rows, self._get_token_rows(), axis=0, mode="clip")

    def _get_token_rows(self) -> Int[np.ndarray, " tokens"]:
        starts = CHUNK_SIZE * np.array([0, *self.span_ends[:-1]])
        rows = [start + np.arange(span) for start, span in zip(starts, self.spans, strict=True)]
        return np.concatenate(rows, dtype=np.int32)
