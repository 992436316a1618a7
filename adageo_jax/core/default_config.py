"""A ConfigDict of defaults that records which keys a config file assigns."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict


class DefaultConfig(ConfigDict):
    """Every default can be read and assigned, but only the assigned keys override a checkpoint."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.__dict__.setdefault("_assigned_keys", set()).add(key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._restore_assignments(state)

    def copy_and_resolve_references(self, visit_map: Any = None) -> "DefaultConfig":
        copy = super().copy_and_resolve_references(visit_map)
        copy._restore_assignments(self.__dict__)
        return copy

    def _restore_assignments(self, state: dict[str, Any]) -> None:
        """Restores the assigned keys after a copy, since ConfigDict copies assign every key."""
        assigned_keys = set(state.get("_assigned_keys", ()))
        self.__dict__.update(_assigned_keys=assigned_keys, _defaults=state.get("_defaults", {}))


def create_default_config(defaults: Mapping[str, Any]) -> DefaultConfig:
    config = DefaultConfig()
    for key, value in defaults.items():
        config[key] = create_default_config(value) if isinstance(value, Mapping) else value
    # Attribute assignment on a ConfigDict would create config keys, so `__dict__` is used.
    config.__dict__.update(_assigned_keys=set(), _defaults=defaults)
    return config


def get_assigned_values(config: ConfigDict) -> dict[str, Any]:
    """Returns the assigned values as nested dicts. A plain ConfigDict has every key assigned."""
    assigned_keys = config.__dict__.get("_assigned_keys", config.keys())
    defaults = config.__dict__.get("_defaults", {})
    values = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            values[key] = get_assigned_values(value)
        elif key in assigned_keys or value != defaults.get(key):  # changed via FieldReference
            values[key] = value
    return values
