"""Room kinds, and the furniture of each."""

from typing import NamedTuple

from adageo_jax.sim.houses.house import Colour, Material

WOOD: Material = ("planks", (150, 100, 55))
DARK_WOOD: Material = ("planks", (90, 55, 35))
WHITE: Material = ("plain", (245, 245, 240))
STEEL: Material = ("plain", (170, 178, 186))
BLACK: Material = ("plain", (30, 30, 34))
GLASS: Material = ("plain", (130, 200, 245))
FLAME: Material = ("fabric", (255, 140, 20))
LEAVES: Material = ("fabric", (40, 150, 50))
BOOKS: Material = ("books", (215, 120, 80))
PEGBOARD: Material = ("tiles", (70, 75, 85))
COLOURS: dict[str, Colour] = {
    "red": (215, 35, 35),
    "blue": (35, 75, 220),
    "green": (25, 160, 70),
    "yellow": (245, 215, 30),
    "purple": (140, 50, 190),
    "orange": (250, 130, 20),
}

# In metres: start and end along the wall, back and front from the wall, bottom and top. A material
# of None selects the item's random colour, which instructions mention.
Part = tuple[float, float, float, float, float, float, Material | None]


def _create_table(width: float, depth: float, top: Material | None) -> list[Part]:
    corners = [(x, z) for x in (0.02, width - 0.1) for z in (0.02, depth - 0.1)]
    legs = [(x, x + 0.08, z, z + 0.08, 0, 0.68, DARK_WOOD) for x, z in corners]
    return [(0, width, 0, depth, 0.68, 0.78, top), *legs]


def _create_sofa(width: float) -> list[Part]:
    arms = [(x, x + 0.18, 0.25, 0.85, 0.42, 0.62, None) for x in (0, width - 0.18)]
    return [(0, width, 0, 0.85, 0, 0.42, None), (0, width, 0, 0.25, 0.42, 0.95, None), *arms]


def _make_box(width: float, depth: float, height: float, material: Material | None) -> Part:
    return 0, width, 0, depth, 0, height, material


# Habitat's agent climbs anything lower than 0.2 m, so every part of a footprint is higher.
# fmt: off
FURNITURE: dict[str, list[Part]] = {
    "sofa": _create_sofa(1.9),
    "armchair": _create_sofa(0.9),
    "television": [_make_box(1.3, 0.4, 0.5, WOOD), (0.05, 1.25, 0.15, 0.22, 0.5, 1.3, BLACK)],
    "fireplace": [_make_box(1.3, 0.45, 1.2, ("bricks", (170, 70, 50))),
                  (0.3, 1, 0.45, 0.46, 0, 0.75, BLACK), (0.45, 0.85, 0.46, 0.48, 0, 0.45, FLAME)],
    "dining table": [*_create_table(1.6, 0.9, WOOD), (0.65, 0.95, 0.3, 0.6, 0.78, 0.9, WHITE)],
    "sideboard": [_make_box(1.4, 0.45, 0.9, DARK_WOOD), (0.2, 0.4, 0.1, 0.3, 0.9, 1.25, GLASS)],
    "bed": [_make_box(1.4, 0.1, 1.1, DARK_WOOD), (0, 1.4, 0.1, 0.6, 0, 0.5, WHITE),
            (0.2, 1.2, 0.15, 0.5, 0.5, 0.64, WHITE), (0, 1.4, 0.6, 2, 0, 0.55, None)],
    "wardrobe": [_make_box(1.2, 0.55, 2, WOOD), (0.58, 0.62, 0.55, 0.56, 0.1, 1.9, BLACK)],
    "fridge": [_make_box(0.75, 0.65, 1.85, STEEL), (0, 0.75, 0.65, 0.66, 1.2, 1.25, BLACK),
               (0.08, 0.13, 0.65, 0.68, 0.6, 1.1, BLACK)],
    "stove": [_make_box(0.8, 0.6, 0.88, WHITE), (0, 0.8, 0, 0.6, 0.88, 0.92, BLACK),
              (0.1, 0.7, 0.6, 0.61, 0.25, 0.7, BLACK), (0, 0.8, 0, 0.45, 1.7, 1.95, STEEL)],
    "counter": [_make_box(1.5, 0.6, 0.85, None), (0, 1.5, 0, 0.62, 0.85, 0.92, WHITE),
                (0, 1.5, 0, 0.35, 1.55, 2.1, None)],
    "bathtub": [_make_box(1.6, 0.75, 0.55, WHITE), (0.1, 1.5, 0.1, 0.65, 0.55, 0.56, GLASS),
                (0.77, 0.83, 0, 0.08, 0.55, 0.9, STEEL)],
    "toilet": [_make_box(0.45, 0.22, 0.85, WHITE), (0, 0.45, 0.22, 0.7, 0, 0.42, WHITE),
               (0.1, 0.35, 0.3, 0.6, 0.42, 0.43, GLASS)],
    "sink": [(0.2, 0.5, 0, 0.3, 0, 0.7, WHITE), (0, 0.7, 0, 0.5, 0.7, 0.88, WHITE),
             (0.05, 0.65, 0, 0.03, 1.1, 1.8, GLASS)],
    "desk": [*_create_table(1.4, 0.7, WHITE), (0.4, 1, 0.15, 0.2, 0.78, 1.25, BLACK)],
    "workbench": [*_create_table(1.6, 0.7, STEEL), (0, 1.6, 0, 0.04, 0.78, 1.6, PEGBOARD),
                  (0.2, 0.7, 0.2, 0.45, 0.78, 1, FLAME)],
    "cabinet": [_make_box(0.6, 0.5, 1.35, None), (0.2, 0.4, 0.5, 0.52, 1, 1.06, STEEL),
                (0.2, 0.4, 0.5, 0.52, 0.5, 0.56, STEEL)],
    "bookcase": [_make_box(1.5, 0.35, 2.1, DARK_WOOD), (0.07, 1.43, 0.35, 0.37, 0.1, 2, BOOKS)],
    "piano": [_make_box(1.4, 0.4, 1.25, BLACK), (0, 1.4, 0.4, 0.65, 0.6, 0.72, BLACK),
              (0.05, 1.35, 0.4, 0.63, 0.72, 0.76, WHITE)],
    "washing machine": [_make_box(0.7, 0.62, 0.92, WHITE),
                        (0.13, 0.57, 0.62, 0.64, 0.25, 0.69, BLACK),
                        (0.2, 0.5, 0.64, 0.65, 0.32, 0.62, GLASS)],
    "basket": [_make_box(0.5, 0.5, 0.55, None), (0.06, 0.44, 0.06, 0.44, 0.55, 0.65, WHITE)],
    "treadmill": [_make_box(0.8, 1.5, 0.28, BLACK), (0, 0.08, 0.05, 0.13, 0.28, 1.1, STEEL),
                  (0.72, 0.8, 0.05, 0.13, 0.28, 1.1, STEEL), (0, 0.8, 0, 0.25, 1.1, 1.35, BLACK)],
    "bench": [_make_box(1.3, 0.4, 0.35, STEEL), (0, 1.3, 0, 0.4, 0.35, 0.48, None)],
    "toy box": [_make_box(0.9, 0.55, 0.55, None), (0.1, 0.35, 0.15, 0.4, 0.55, 0.8, FLAME),
                (0.5, 0.75, 0.15, 0.4, 0.55, 0.95, GLASS)],
    "plant": [(0.08, 0.42, 0.08, 0.42, 0, 0.4, WOOD), (0.22, 0.28, 0.22, 0.28, 0.4, 0.7, DARK_WOOD),
              (0, 0.5, 0, 0.5, 0.7, 1.15, LEAVES), (0.1, 0.4, 0.1, 0.4, 1.15, 1.45, LEAVES)],
    "lamp": [_make_box(0.4, 0.4, 0.25, BLACK), (0.17, 0.23, 0.17, 0.23, 0.25, 1.3, BLACK),
             (0, 0.4, 0, 0.4, 1.3, 1.7, None)],
}
# fmt: on


class RoomKind(NamedTuple):
    wall: Material
    floor: Material
    furniture: tuple[str, ...]  # the first is required; the others are added if they fit


# Sorted by decreasing room area.
# fmt: off
ROOM_KINDS = {
    "living room": RoomKind(("plain", (235, 205, 160)), ("planks", (175, 125, 75)),
                            ("sofa", "television", "fireplace", "plant")),
    "bedroom": RoomKind(("stripes", (200, 170, 230)), ("fabric", (150, 135, 170)),
                        ("bed", "wardrobe", "lamp")),
    "dining room": RoomKind(("stripes", (205, 105, 100)), ("planks", (110, 70, 45)),
                            ("dining table", "sideboard", "plant")),
    "kitchen": RoomKind(("tiles", (245, 230, 110)), ("checks", (235, 235, 230)),
                        ("fridge", "stove", "counter")),
    "library": RoomKind(("stripes", (95, 150, 110)), ("fabric", (135, 55, 55)),
                        ("bookcase", "armchair", "lamp")),
    "music room": RoomKind(("stripes", (130, 65, 135)), ("planks", (215, 185, 135)),
                           ("piano", "sofa", "plant")),
    "workshop": RoomKind(("planks", (150, 115, 80)), ("plain", (150, 150, 145)),
                         ("workbench", "cabinet", "basket")),
    "gym": RoomKind(("bricks", (230, 145, 70)), ("tiles", (75, 75, 80)),
                    ("treadmill", "bench", "plant")),
    "playroom": RoomKind(("plain", (250, 170, 205)), ("checks", (150, 215, 120)),
                         ("toy box", "armchair", "lamp")),
    "office": RoomKind(("plain", (115, 140, 205)), ("fabric", (120, 125, 135)),
                       ("desk", "cabinet", "plant")),
    "bathroom": RoomKind(("tiles", (140, 225, 225)), ("tiles", (95, 160, 205)),
                         ("bathtub", "toilet", "sink")),
    "laundry room": RoomKind(("bricks", (215, 215, 215)), ("tiles", (190, 175, 145)),
                             ("washing machine", "basket", "cabinet")),
}
# fmt: on
