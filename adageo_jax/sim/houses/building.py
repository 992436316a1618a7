"""Generates a random house: floors, walls, windows and furniture on a random floor plan."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely

from adageo_jax.sim.houses.catalogue import COLOURS, FURNITURE, GLASS, ROOM_KINDS, WHITE, Part
from adageo_jax.sim.houses.house import ROOM_HEIGHT, Box, Door, House, Landmark, Material, Room
from adageo_jax.sim.houses.layout import generate_doors, generate_rooms

WALL_THICKNESS = 0.06  # per room, so a shared wall is twice as thick
DOOR_HEIGHT = 2.1
FRAME_WIDTH = 0.08  # width of a door or window frame, in metres
# Habitat rounds heights up to multiples of 0.2 m above the lowest point. With this thickness,
# its agent stands exactly on the floor.
FLOOR_THICKNESS = 0.199
CLEARANCE = 0.45  # metres between reference paths and obstacles; furniture preserves a passage


class Wall(NamedTuple):
    """One side of a room, as a coordinate frame: metres along the wall and into the room."""

    axis: int  # the floor plan axis that the wall is parallel to
    start: float
    end: float
    position: float  # the coordinate on the other axis
    normal_sign: int  # 1 or -1, pointing into the room

    def create_box(
        self, part: Part, offset: float = 0, inset: float = 0, fill: Material = WHITE
    ) -> Box:
        """Returns `part` as a box, shifted by `offset` along the wall and `inset` into the room."""
        start, end, back, front, bottom, top, material = part
        near, far = sorted(self.position + self.normal_sign * (inset + d) for d in (back, front))
        corners = np.array([[offset + start, near], [offset + end, far]])
        x0, z0, x1, z1 = corners[:, [self.axis, 1 - self.axis]].round(3).ravel().tolist()
        return Box(bounds=(x0, z0, x1, z1), bottom=bottom, top=top, material=material or fill)

    def find_openings(self, doors: list[Door]) -> list[tuple[float, float]]:
        return sorted(
            (door_start[self.axis], door_end[self.axis])
            for door_start, door_end in doors
            if door_start[1 - self.axis] == door_end[1 - self.axis] == self.position
            and self.start < door_start[self.axis] < self.end
        )


def generate_house(rng: np.random.Generator) -> House:
    while True:
        rooms = generate_rooms(rng)
        doors = generate_doors(rooms, rng)
        outline = shapely.union_all([shapely.box(*room.bounds) for room in rooms]).bounds
        shell = [box for room in rooms for box in _create_shell(room, doors, outline, rng)]
        furniture = [_generate_furniture(room, doors, rng) for room in rooms]
        if all(furniture):
            items = list(itertools.chain(*furniture))
            walls = [box.bounds for box in shell if (box.bottom, box.top) == (0, ROOM_HEIGHT)]
            return House(
                rooms=tuple(rooms),
                doors=tuple(doors),
                landmarks=tuple(landmark for landmark, _ in items),
                walls=tuple(walls),
                boxes=(*shell, *(box for _, boxes in items for box in boxes)),
            )


def _get_walls(room: Room) -> list[Wall]:
    x0, z0, x1, z1 = room.bounds
    x_walls = [Wall(0, x0, x1, z0, 1), Wall(0, x0, x1, z1, -1)]
    return [*x_walls, Wall(1, z0, z1, x0, 1), Wall(1, z0, z1, x1, -1)]


def _create_shell(
    room: Room, doors: list[Door], outline: tuple[float, ...], rng: np.random.Generator
) -> Iterator[Box]:
    kind = ROOM_KINDS[room.kind]
    wall_material = _shift_colour(kind.wall, rng)
    floor_material = _shift_colour(kind.floor, rng)
    yield Box(bounds=room.bounds, bottom=-FLOOR_THICKNESS, top=0, material=floor_material)
    yield Box(bounds=room.bounds, bottom=ROOM_HEIGHT, top=ROOM_HEIGHT + 0.1, material=WHITE)
    for wall in _get_walls(room):
        openings = wall.find_openings(doors)
        edges = [wall.start, *itertools.chain(*openings), wall.end]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield wall.create_box((start, end, 0, WALL_THICKNESS, 0, ROOM_HEIGHT, wall_material))
        for start, end in openings:
            yield from map(wall.create_box, _create_doorway(start, end, wall_material))
        if wall.position in outline[1 - wall.axis :: 2]:
            offset = rng.uniform(wall.start + 0.4, wall.end - 1.6)
            pane: Part = FRAME_WIDTH, 1.2 - FRAME_WIDTH, 0, 0.01, 1.08, 2.02, GLASS
            yield wall.create_box((0, 1.2, 0, 0.005, 1, 2.1, WHITE), offset, WALL_THICKNESS)
            yield wall.create_box(pane, offset, WALL_THICKNESS)


def _create_doorway(start: float, end: float, wall_material: Material) -> list[Part]:
    protrusion = 0.01  # prevents coplanar faces between the frame and the wall
    depth, top = WALL_THICKNESS + protrusion, DOOR_HEIGHT - protrusion
    return [
        (start, end, 0, WALL_THICKNESS, DOOR_HEIGHT, ROOM_HEIGHT, wall_material),
        (start - FRAME_WIDTH, end + FRAME_WIDTH, 0, depth, top, DOOR_HEIGHT + FRAME_WIDTH, WHITE),
        (start - FRAME_WIDTH, start + protrusion, 0, depth, 0, top, WHITE),
        (end - protrusion, end + FRAME_WIDTH, 0, depth, 0, top, WHITE),
    ]


def _shift_colour(material: Material, rng: np.random.Generator) -> Material:
    """Varies the colour, so that rooms of one kind are similar across houses but not identical."""
    pattern, colour = material
    red, green, blue = np.clip(colour + rng.integers(-12, 13, 3), 0, 255).tolist()
    return pattern, (red, green, blue)


def _generate_furniture(
    room: Room, doors: list[Door], rng: np.random.Generator
) -> list[tuple[Landmark, list[Box]]]:
    """Places furniture without blocking the room. Returns [] if the first item does not fit."""
    occupied_area = shapely.MultiLineString(doors).buffer(1.1, cap_style="flat").buffer(0.1)
    walkable_area = shapely.box(*room.bounds).buffer(-WALL_THICKNESS - CLEARANCE)
    items: list[tuple[Landmark, list[Box]]] = []
    for name in ROOM_KINDS[room.kind].furniture:
        parts = FURNITURE[name]
        colour = str(rng.choice([*COLOURS]))
        width, depth = max(part[1] for part in parts), max(part[3] for part in parts)
        for wall in (_get_walls(room)[side] for side in rng.integers(4, size=30)):
            offsets = rng.uniform(wall.start + 0.1, wall.end - width - 0.1), WALL_THICKNESS + 0.02
            bounds = wall.create_box((0, width, 0, depth, 0, 0, None), *offsets).bounds
            footprint = shapely.box(*bounds)
            if footprint.intersects(occupied_area):
                continue
            remaining = walkable_area - footprint.buffer(CLEARANCE, join_style="mitre")
            if isinstance(remaining, shapely.Polygon):
                occupied_area, walkable_area = occupied_area | footprint.buffer(0.25), remaining
                label = f"{colour} {name}" if any(part[6] is None for part in parts) else name
                fabric: Material = "fabric", COLOURS[colour]
                boxes = [wall.create_box(part, *offsets, fabric) for part in parts]
                items.append((Landmark(name=label, room=room.kind, bounds=bounds), boxes))
                break
        if not items:
            break
    return items
