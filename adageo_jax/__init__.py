"""AdaGeoVLN in JAX: follow a natural-language instruction, from one RGB camera.

policy = adageo_jax.load("checkpoint/")
episode = policy.start("Walk past the sofa and stop next to the plant.")
action = episode.step(rgb).action
"""

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from adageo_jax.core.actions import Action
from adageo_jax.core.errors import AdaGeoError, InputError, RunError

if TYPE_CHECKING:
    from adageo_jax.policy.policy import Policy

__all__ = ["Action", "AdaGeoError", "InputError", "RunError", "load"]


def load(checkpoint: str | PathLike[str], overrides: Mapping[str, Any] | None = None) -> "Policy":
    """Opens a converted checkpoint. `overrides` maps settings such as "memory.budget" to values."""
    # Imported lazily so that the command line and the simulators start without JAX.
    from adageo_jax.policy.policy import Policy

    return Policy.load(checkpoint, overrides or {})
