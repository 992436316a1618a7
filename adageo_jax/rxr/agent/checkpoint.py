"""A trained agent as one safetensors file, with its metadata in the header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import write_file_atomically
from adageo_jax.models.navigator import get_parameters, set_parameters
from adageo_jax.rxr.agent import AGENT_FILE
from adageo_jax.rxr.agent.model import Agent, AgentMetadata
from adageo_jax.rxr.encoders import EncoderSketches

FORMAT_VERSION = "2"  # format 1 has no encoder sketches
_READABLE_VERSIONS = ("1", FORMAT_VERSION)
Weights = Mapping[str, Any]  # arrays by parameter name


class StoredAgent(NamedTuple):
    metadata: AgentMetadata
    weights: Weights
    encoders: EncoderSketches | None


def restore_agent(metadata: AgentMetadata, weights: Weights) -> Agent:
    agent = _create_abstract_agent(metadata)
    set_parameters(agent, weights)
    return agent


def write_agent(
    path: Path, metadata: AgentMetadata, weights: Weights, encoders: EncoderSketches
) -> None:
    header = {
        "rxr_agent_format": FORMAT_VERSION,
        "description": metadata.model_dump_json(),
        "encoders": encoders.model_dump_json(),
    }
    arrays = {name: np.ascontiguousarray(weight) for name, weight in weights.items()}
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(arrays, header))


def read_agent(path: Path) -> StoredAgent:
    """`path` is the checkpoint file, or the run directory that contains it."""
    path = path / AGENT_FILE if path.is_dir() else path
    try:
        with safetensors.safe_open(path, "np") as file:
            header, names = file.metadata() or {}, file.keys()
            if (version := header.get("rxr_agent_format")) not in _READABLE_VERSIONS:
                raise ValueError(f"rxr_agent_format={version}, expected at most {FORMAT_VERSION}")
            values = json.loads(header.get("description", ""))
            sketches = None if version == "1" else json.loads(header.get("encoders", ""))
            weights = {name: file.get_tensor(name) for name in names}
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is not an agent from `adageo rxr train`: {error}") from None
    metadata = AgentMetadata.parse(values, path)
    shapes = {name: weight.shape for name, weight in weights.items()}
    expected_weights = get_parameters(_create_abstract_agent(metadata))
    if {name: weight.shape for name, weight in expected_weights.items()} != shapes:
        raise InputError(f"{path} has weights whose names or shapes do not match its metadata")
    encoders = None if version == "1" else EncoderSketches.parse(sketches, path)
    return StoredAgent(metadata, weights, encoders)


def _create_abstract_agent(metadata: AgentMetadata) -> Agent:
    return nnx.eval_shape(lambda: Agent(metadata, nnx.Rngs(0)))
