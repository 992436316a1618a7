"""The paper's memory settings. `adageo sweep` applies them before each table row's config."""

from ml_collections import ConfigDict

from adageo_jax.settings import MemorySettings


def get_config() -> ConfigDict:
    return ConfigDict({"memory": MemorySettings().model_dump()})
