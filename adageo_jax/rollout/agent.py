"""The interface through which the rollout runner steps a policy."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from adageo_jax.core.actions import Action
from adageo_jax.core.errors import AdaGeoError
from adageo_jax.sim.simulator import Frame


class Prediction(NamedTuple):
    action: Action
    logprobs: Float[np.ndarray, "4"]
    parameter_version: int = 0  # how many times the parameters had been replaced


class BatchAgent(Protocol):
    """One episode in each slot. Its methods may be called from several threads."""

    @property
    def batch_size(self) -> int: ...

    def reset_slot(self, slot_index: int, instruction: str) -> None: ...

    def predict_actions(
        self, frames: Sequence[Frame | None]
    ) -> Sequence[Prediction | AdaGeoError | None]:
        """A slot whose frame is None pauses. An error in the result ends that slot's episode."""

    def fetch_cache_bytes(self, slot_index: int) -> int: ...

    def fetch_retained_fractions(
        self, slot_index: int
    ) -> Float[np.ndarray, "frames rows columns"] | None: ...
