"""The stored format of a house: rooms, doors and landmarks in 2D, and boxes to render."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import read_json
from adageo_jax.core.schema import FrozenSchema

FORMAT_VERSION = 1
ROOM_HEIGHT = 2.6  # metres above the floor, which is at y = 0

Point2D = tuple[float, float]  # x, z on the floor plan
Rectangle = tuple[float, float, float, float]  # min x, min z, max x, max z
Door = tuple[Point2D, Point2D]  # the endpoints of the door's threshold
Channel = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[Channel, Channel, Channel]
Pattern = Literal["plain", "fabric", "planks", "tiles", "checks", "stripes", "bricks", "books"]
Material = tuple[Pattern, Colour]


class Room(FrozenSchema):
    kind: str  # unique within a house
    bounds: Rectangle


class Landmark(FrozenSchema):
    name: str
    room: str
    bounds: Rectangle


class Box(FrozenSchema):
    bounds: Rectangle
    bottom: float
    top: float
    material: Material


class House(FrozenSchema):
    format_version: int = FORMAT_VERSION
    rooms: tuple[Room, ...]
    doors: tuple[Door, ...]
    landmarks: tuple[Landmark, ...]
    walls: tuple[Rectangle, ...] = Field(min_length=1)
    boxes: tuple[Box, ...] = Field(min_length=1)

    @property
    def obstacles(self) -> list[Rectangle]:
        return [*self.walls, *(landmark.bounds for landmark in self.landmarks)]

    @classmethod
    def read(cls, path: Path) -> Self:
        values = read_json(path)
        version = values.get("format_version") if isinstance(values, dict) else None
        if version != FORMAT_VERSION:
            raise InputError(
                f"{path} has house format {version}, and this release reads {FORMAT_VERSION}; "
                "run `adageo houses` again"
            )
        return cls.parse(values, path)


def get_house_path(scene: Path) -> Path:
    return scene.with_suffix(".house.json")
