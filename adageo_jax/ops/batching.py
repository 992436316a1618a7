"""The batch axis of the step. Models and retention rules are written for one episode."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Bool

Tree = TypeVar("Tree")


def map_slots(function: Callable[..., Any], *batched: Any) -> Any:
    """`vmap` over the first axis. Batch size 1 skips `vmap`, to keep conditionals and slices."""
    if len(jax.tree.leaves(batched)[0]) > 1:
        return jax.vmap(function)(*batched)
    return add_batch_axis(function(*remove_batch_axis(batched)))


def add_batch_axis(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.expand_dims(x, 0), tree)


def remove_batch_axis(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.squeeze(x, 0), tree)


def select_if_active(active: Bool[ArrayLike, ""] | None, updated: Tree, previous: Tree) -> Tree:
    """Selects `updated` or `previous` for one slot. `active=None` means statically active."""
    if active is None:
        return updated
    return jax.tree.map(lambda new, old: jnp.where(active, new, old), updated, previous)
