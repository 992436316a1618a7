"""A policy's inference settings. The defaults are the paper's."""

import ast
import contextlib
import difflib
import functools
import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PlainSerializer, PlainValidator, model_validator

from adageo_jax.core.errors import InputError
from adageo_jax.core.plugins import Plugin
from adageo_jax.core.schema import FrozenSchema, flatten_mapping

MAX_PIXELS = 1_605_632  # per frame; the limit in the authors' evaluation
MAX_INSTRUCTION_TOKENS = 4096
RULE_NAMES = ("navigation", "window", "full", "ghost", "infinitevggt")
EXTENSIBLE_GROUPS = ("memory.signals", "memory.weights")  # groups that accept custom keys


class Camera(FrozenSchema):
    width: int = Field(default=640, ge=16, le=4096)
    height: int = Field(default=480, ge=16, le=4096)
    hfov: float = Field(default=79.0, gt=0, lt=180)  # degrees
    elevation: float = Field(default=1.25, gt=0)  # metres above the agent's feet


class Motion(FrozenSchema):
    forward: float = Field(default=0.25, gt=0)  # metres
    turn: float = Field(default=15.0, gt=0, le=180)  # degrees


def _parse_rule(value: Any) -> str | Plugin:
    if rule := value if value in RULE_NAMES else Plugin.from_value(value):
        return rule
    raise ValueError(
        f"memory.kind={value!r} is unknown; "
        f"give one of {', '.join(RULE_NAMES)}, or a rule's class in a config file"
    )


def _parse_signal(value: Any) -> Plugin:
    if signal := Plugin.from_value(value):
        return signal
    raise ValueError(f"give the function itself for memory.signals in a config file, not {value!r}")


Weight = Annotated[float, Field(ge=0, le=1e6)]
SignalCode = Annotated[Plugin, PlainValidator(_parse_signal), PlainSerializer(str, return_type=str)]
RuleOption = Annotated[
    str | Plugin, PlainValidator(_parse_rule), PlainSerializer(str, return_type=str)
]


class Weights(FrozenSchema):
    """The weights of the `navigation` rule's signals, with an extra field per custom signal."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Weight] = Field(init=False)

    confidence: Weight = 0.333334
    relevance: Weight = 0.333333
    novelty: Weight = 0.333333


class CustomSignals(FrozenSchema):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, SignalCode] = Field(init=False)


class MemorySettings(FrozenSchema):
    kind: RuleOption = "navigation"
    budget: int = Field(default=900_000, gt=0, le=10**9)  # KV entries over all layers
    start_frames: int = Field(default=8, ge=0)  # for the `window` rule
    recent_frames: int = Field(default=48, ge=0)  # for the `window` rule
    weights: Weights = Weights()  # for the `navigation` rule
    signals: CustomSignals = CustomSignals()  # for the `navigation` rule

    @model_validator(mode="before")
    @classmethod
    def _add_default_signal_weights(cls, values: Any) -> Any:
        with contextlib.suppress(KeyError, TypeError, ValueError):  # validation names the key
            defaults = dict.fromkeys(dict(values["signals"]), Weights().novelty)
            return {**values, "weights": defaults | dict(values.get("weights", {}))}
        return values

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        weights, custom_signals = dict(self.weights), dict(self.signals)
        for name in custom_signals:
            if not name.isidentifier() or name in (*Weights.model_fields, "novelty_by_step"):
                raise ValueError(f"a signal cannot be named {name!r}")
        names = [*Weights.model_fields, *custom_signals]
        if extras := [name for name in weights if name not in names]:
            raise ValueError(f"weights.{extras[0]} is for none of the signals {', '.join(names)}")
        if not any(weights.values()):
            raise ValueError("the weights are all 0; give at least one signal a positive weight")
        return self

    @property
    def plugins(self) -> dict[str, Plugin]:
        """The custom rule and signals, by dotted key."""
        signals = {f"memory.signals.{name}": signal for name, signal in self.signals}
        return {"memory.kind": self.kind, **signals} if isinstance(self.kind, Plugin) else signals


class Settings(FrozenSchema):
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    quantization: Literal["none", "int8", "fp8"] = "none"
    max_steps: int = Field(default=400, gt=0, le=20_000)
    # Smaller frames are enlarged to this area. None is the value that the checkpoint stores.
    min_pixels: int | None = Field(default=None, gt=0, le=MAX_PIXELS)
    memory: MemorySettings = MemorySettings()
    camera: Camera = Camera()
    motion: Motion = Motion()

    def override(self, overrides: Mapping[str, Any]) -> Self:
        """Returns a copy with `overrides`, which has dotted keys or nested mappings."""
        values = self.model_dump()
        current_values = dict(flatten_mapping(values))
        plugins = self.memory.plugins
        for key, value in [*plugins.items(), *flatten_mapping(overrides)]:
            if key in plugins and isinstance(value, str) and value == current_values[key]:
                value = plugins[key]  # a serialized plug-in is only a label
            if key not in current_values and key.rpartition(".")[0] not in EXTENSIBLE_GROUPS:
                raise InputError(describe_unknown_key(key, current_values))
            assign_key(values, key, value, current_values.get(key, ""))
        settings = self.parse(values, "bad setting")
        # Only new values are checked, so that stored settings still load.
        for key, value in flatten_mapping(settings.model_dump(include={"camera", "motion"})):
            if value != current_values[key]:
                validate_unit(key, value)
        return settings

    def validate_storable(self) -> None:
        """Rejects plug-ins, which a checkpoint cannot store."""
        for key, plugin in self.memory.plugins.items():
            raise InputError(
                f"{key}={plugin} is a plug-in, and a checkpoint holds no code; "
                "leave it out here, and give it to `replay` or `eval`"
            )

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in flatten_mapping(self.model_dump()))


def validate_unit(key: str, value: float) -> None:
    """Rejects a camera or motion value that is plausible only in radians or centimetres."""
    if (key == "camera.hfov" and value < 10) or (key == "motion.turn" and value < 2 and value != 1):
        raise InputError(
            f"{key}={value:g} is too small: the unit is degrees, and {value:g} radians are "
            f"{math.degrees(value):.0f} degrees"
        )
    if (key == "camera.elevation" and value > 10) or (key == "motion.forward" and value > 3):
        raise InputError(
            f"{key}={value:g} is too large: the unit is metres, and {value:g} centimetres are "
            f"{value / 100:g} metres"
        )


def describe_unknown_key(key: str, known_keys: Collection[str]) -> str:
    """Suggests keys with the same last component, or else similar keys, or else lists them."""
    suffix = "." + key.rpartition(".")[2]
    same_suffix = [known for known in known_keys if f".{known}".endswith(suffix)]
    if matches := difflib.get_close_matches(key, same_suffix, cutoff=0) or (
        difflib.get_close_matches(key, known_keys, cutoff=0.8)
    ):
        return f"unknown setting {key!r}; did you mean {' or '.join(matches)}?"
    groups = dict.fromkeys(".".join(known.split(".")[:2]) for known in known_keys)
    if "memory.kind" in groups:
        groups["memory.signals.NAME"] = None
    return f"unknown setting {key!r}; the settings are {', '.join(groups)}"


def assign_key(values: dict[str, Any], key: str, value: Any, default: Any) -> None:
    """Sets a dotted key. A string is parsed as a Python literal if `default` is a tuple or None."""
    if isinstance(value, str) and isinstance(default, tuple | None):
        with contextlib.suppress(SyntaxError, ValueError):  # validation names the key
            value = ast.literal_eval(value)
    *groups, name = key.split(".")
    functools.reduce(dict.__getitem__, groups, values)[name] = value
