"""The viewpoints of a generated house: their navigation graph, and their colour histograms."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import shapely
from jaxtyping import Float, Int
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist

from adageo_jax.rxr import views
from adageo_jax.rxr.graphs import Graph
from adageo_jax.rxr.regions import Region
from adageo_jax.settings import Camera
from adageo_jax.sim.houses.building import CLEARANCE
from adageo_jax.sim.houses.floor import Floor
from adageo_jax.sim.houses.house import Door, House, Landmark, Point2D, Room
from adageo_jax.sim.houses.renderer import Renderer
from adageo_jax.sim.houses.routes import is_beside

CAMERA_HEIGHT = Camera().elevation
DOOR_OFFSET = 0.7  # metres from a door's threshold
MIN_SPACING = 1.5  # metres between viewpoints, except those at doors
MAX_EDGE_LENGTH = 3.5  # metres, unless a longer edge is needed to connect a room
_GRID_SPACING = 0.2  # metres between candidate viewpoints
_LABELS = {  # Matterport3D's region labels
    "living room": "l",
    "bedroom": "b",
    "dining room": "d",
    "kitchen": "k",
    "library": "i",
    "gym": "x",
    "playroom": "r",
    "office": "o",
    "bathroom": "a",
    "laundry room": "j",
}
_DEFAULT_LABEL = "z"

COLOUR_LEVEL_COUNT = 4  # per RGB channel
_VIEW_SAMPLE_HEIGHT = 12  # pixels
# The renderer's camera cannot pitch, so views are sampled from four tall frames per point.
_CAMERA, _FACE_COUNT = Camera(width=24, height=60, hfov=90), 4


class Viewpoints:
    """Creates viewpoints on both sides of each door, beside most furniture, and in open space."""

    def __init__(self, house: House, scan: str) -> None:
        floor = Floor(house.obstacles, CLEARANCE)
        door_points = [_compute_door_points(door) for door in house.doors]
        self.points: list[Point2D] = []
        self.regions: list[Region] = []
        self.landmarks: dict[int, Landmark] = {}  # by node, for nodes beside a landmark
        edges = []
        for room_index, room in enumerate(house.rooms):
            contains = shapely.box(*room.bounds).contains
            points = [p for p in itertools.chain(*door_points) if contains(shapely.Point(p))]
            offset = len(self.points)
            for point, landmark in _select_room_points(house, room, floor, points):
                if landmark:
                    self.landmarks[offset + len(points)] = landmark
                points.append(point)
            edges += (offset + _compute_edges(points, floor)).tolist()
            self.points += points
            region = Region(room_index, _LABELS.get(room.kind, _DEFAULT_LABEL))
            self.regions += [region] * len(points)
        edges += [[self.points.index(point) for point in pair] for pair in door_points]

        adjacency = np.zeros((len(self.points),) * 2, bool)
        adjacency[*np.transpose(edges)] = True
        # Habitat has y up, and the graph has z up.
        positions = np.array([(x, -z, CAMERA_HEIGHT) for x, z in self.points])
        names = [f"{node:03}" for node in range(len(positions))]
        self.graph = Graph(scan, names, positions, adjacency | adjacency.T)


def _compute_door_points(door: Door) -> list[Point2D]:
    centre, offset = np.mean(door, axis=0), DOOR_OFFSET * np.equal(*door)
    return [tuple(point.round(2).tolist()) for point in (centre - offset, centre + offset)]


def _select_room_points(
    house: House, room: Room, floor: Floor, selected: list[Point2D]
) -> Iterator[tuple[Point2D, Landmark | None]]:
    """Yields (point, adjacent landmark or None). The caller appends each point to `selected`."""
    x0, z0, x1, z1 = room.bounds
    grid = np.mgrid[x0:x1:_GRID_SPACING, z0:z1:_GRID_SPACING].reshape(2, -1).T.round(2)
    is_interior = (np.abs(grid[:, None] - [(x0, z0), (x1, z1)]) > 0.5).all((1, 2))
    grid = grid[floor.is_free(grid) & is_interior]

    def find_candidates() -> np.ndarray:
        return grid[cdist(grid, selected).min(axis=1) >= MIN_SPACING]

    for landmark in (item for item in house.landmarks if item.room == room.kind):
        if len(candidates := find_candidates()):
            distances = shapely.distance(shapely.box(*landmark.bounds), shapely.points(candidates))
            point = tuple(candidates[distances.argmin()].tolist())
            if is_beside(point, landmark, house):
                yield point, landmark
    centre = (x0 + x1) / 2, (z0 + z1) / 2
    while len(candidates := find_candidates()):
        yield tuple(min(candidates.tolist(), key=lambda point: math.dist(point, centre))), None


def _compute_edges(points: list[Point2D], floor: Floor) -> np.ndarray:
    """Returns index pairs of `points` with a line of sight, given `floor`'s clearance."""
    is_visible = np.array([floor.is_visible(point, np.array(points)) for point in points])
    lengths = np.where(is_visible & is_visible.T, cdist(points, points), 0)
    spanning_tree = csgraph.minimum_spanning_tree(lengths).toarray() > 0
    return np.argwhere(spanning_tree | ((lengths > 0) & (lengths <= MAX_EDGE_LENGTH)))


def compute_view_features(
    house: House, points: Sequence[Point2D]
) -> Float[np.ndarray, "points 36 colours"]:
    """Returns the square root of each colour's frequency, which emphasizes small regions."""
    renderer = Renderer(house, _CAMERA)
    yaws = -math.tau * np.arange(_FACE_COUNT) / _FACE_COUNT
    faces = np.array([[renderer.render(point, yaw) for yaw in yaws] for point in points])
    levels = faces.reshape(len(points), -1, 3) // (256 // COLOUR_LEVEL_COUNT)
    colours = levels @ COLOUR_LEVEL_COUNT ** np.arange(3)
    view_colours = colours[:, _compute_pixel_indices()].reshape(len(points) * views.VIEW_COUNT, -1)
    counts = np.array([np.bincount(view, minlength=COLOUR_LEVEL_COUNT**3) for view in view_colours])
    return np.sqrt(counts / view_colours.shape[1]).reshape(len(points), views.VIEW_COUNT, -1)


@functools.cache
def _compute_pixel_indices() -> Int[np.ndarray, "36 pixels"]:
    """Returns the flat index into the faces of each ray of each view."""
    heading, elevation = views.compute_angles(views.compute_view_rays(_VIEW_SAMPLE_HEIGHT))
    face = np.rint(heading * _FACE_COUNT / math.tau)
    face_heading, focal_length = heading - face * math.tau / _FACE_COUNT, _CAMERA.width / 2
    column = _CAMERA.width / 2 + focal_length * np.tan(face_heading)
    row = _CAMERA.height / 2 - focal_length * np.tan(elevation) / np.cos(face_heading)
    indices = [index.astype(int) for index in (face % _FACE_COUNT, row, column)]
    return np.ravel_multi_index(indices, (_FACE_COUNT, _CAMERA.height, _CAMERA.width), mode="clip")
