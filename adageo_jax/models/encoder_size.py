from typing import Self

from pydantic import PositiveInt, model_validator

from adageo_jax.core.schema import FrozenSchema


class EncoderSize(FrozenSchema):
    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    mlp_width: PositiveInt

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}")
        return self

    @property
    def head_width(self) -> int:
        return self.width // self.heads
