"""The single-episode API, which takes NumPy frames and returns actions."""

import numpy as np
from jaxtyping import Float, Int, UInt8

from adageo_jax.policy import images
from adageo_jax.policy.batch import PolicyBatch
from adageo_jax.policy.results import ActionProbabilityMass, StepResult


class PolicyEpisode:
    """A batch of size 1. Not thread-safe. Dropping the last reference frees device memory."""

    def __init__(self, batch: PolicyBatch) -> None:
        self._batch = batch

    @property
    def steps(self) -> int:
        return self._batch.steps[0]

    def step(self, rgb: UInt8[np.ndarray, "height width 3"]) -> StepResult:
        """The action for the next frame. A rejected frame leaves the episode unchanged."""
        [result] = self._batch.step([images.validate_frame(rgb)])
        assert result is not None
        return result

    def fork(self) -> "PolicyEpisode":
        return PolicyEpisode(self._batch.fork())

    __copy__ = fork  # `deepcopy` forks too, through the batch

    def action_share(self) -> ActionProbabilityMass:
        """The last step's action probability mass. Uses the full output head, so it is slow."""
        return self._batch.action_share(0)

    def kept_tokens(self) -> list[Int[np.ndarray, "*heads retained"]]:
        """Each VGGT layer's cache, as sorted ids: frame * tokens per frame + index in the frame."""
        return self._batch.kept_tokens(0)

    def kept_shares(self) -> Float[np.ndarray, "frames rows columns"] | None:
        """The fraction of each image token that is in the geometry cache. None with no cache."""
        return self._batch.kept_shares(0)

    def signals(self) -> dict[str, np.ndarray]:
        """The retention rule's signals for the tokens of each frame."""
        return self._batch.signals(0)

    def cache_bytes(self) -> int:
        """The maximum size of the retained keys and values after any step."""
        return self._batch.cache_bytes(0)
