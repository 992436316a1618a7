"""A checkpoint's weights, as an Orbax tree of NumPy arrays under dotted names."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from adageo_jax.policy.commit_marker import clear_commit_marker

_BATCH_VALUES = 2**29  # array elements per Orbax restore call


def save_weights(directory: epath.Path, weights: Mapping[str, np.ndarray]) -> None:
    with _create_checkpointer() as checkpointer:
        checkpointer.save(directory, dict(weights))
    clear_commit_marker(directory)


def restore_weights(
    directory: epath.Path, abstract_weights: Mapping[str, Any]
) -> Iterator[tuple[str, np.ndarray]]:
    # Orbax starts every NumPy read at once, and can then hold each weight twice.
    ends = itertools.accumulate(weight.size for weight in abstract_weights.values())
    ends_by_name = dict(zip(abstract_weights, ends, strict=True))
    with _create_checkpointer() as checkpointer:
        for _, names in itertools.groupby(ends_by_name, lambda x: ends_by_name[x] // _BATCH_VALUES):
            restore_args = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
            request = ocp.args.PyTreeRestore(
                restore_args, restore_args=restore_args, partial_restore=True
            )
            yield from checkpointer.restore(directory, request).items()


def _create_checkpointer() -> ocp.Checkpointer:
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),
    )
    # With multiple hosts, each process reads independently and only the primary writes.
    index = jax.process_index()
    single_process = ocp.options.MultiprocessingOptions(index, {index}, f"policy{index}")
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(
            save_concurrent_gb=2,
            use_compression=False,  # compression saves little space and slows loading
            type_handler_registry=handlers,
            multiprocessing_options=single_process,
        ),
        multiprocessing_options=single_process,
    )
