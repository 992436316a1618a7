"""Validated, immutable records: the base of settings, model sizes and stored metadata."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import pydantic

from adageo_jax.core.errors import InputError


class FrozenSchema(pydantic.BaseModel):
    """An immutable model that is hashable, and so can be a static argument of `jax.jit`."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any, source: object) -> Self:
        """Validates external data. The error names `source` and the invalid fields."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            details = "; ".join(format_validation_errors(error)[:5])
            raise InputError(f"{source}: {details}") from None


def format_validation_errors(error: pydantic.ValidationError) -> list[str]:
    messages = []
    for detail in error.errors():
        location = ".".join(map(str, detail["loc"]))
        messages.append(f"{location}: {detail['msg']}" if location else detail["msg"])
    return messages


def flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the leaves of nested mappings, under dotted keys."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
