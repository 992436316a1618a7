"""A small graph and its files, in the formats of RxR's release."""

import gzip
import json
import math

import numpy as np
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from adageo_jax.rxr.graphs import Graph, write_graph

# Two metres apart, with y increasing upwards:   g h i
#                                                d e f
#                                                a b c
NAMES = "abcdefghi"


def create_grid_graph(scan="grid", side=3, spacing=2.0):
    positions = np.array([(x, y, 0) for y in range(side) for x in range(side)]) * spacing
    names = NAMES if side == 3 else [str(node) for node in range(side**2)]
    return Graph(scan, names, positions, np.isclose(cdist(positions, positions), spacing))


def write_graphs(directory):
    write_graph(create_grid_graph(), directory / "graphs", 1.5)
    return directory / "graphs"


def create_guide(instruction_id, path, language="en-US", instruction="Walk on.", **fields):
    return {
        "split": "val_unseen",
        "instruction_id": instruction_id,
        "annotator_id": 0,
        "language": language,
        "path_id": instruction_id,
        "scan": "grid",
        "path": list(path),
        "heading": 0.0,
        "instruction": instruction,
        **fields,
    }


def create_follower(demonstration_id, instruction_id, path):
    ids = {
        "demonstration_id": demonstration_id,
        "instruction_id": instruction_id,
        "annotator_id": 1,
    }
    return ids | {"path": list(path), "metrics": {"ne": 0}}


def write_json_lines(path, values):
    content = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def create_trace_arrays(snapshots, vfov=75):
    """Builds a pose trace from (viewpoint, time, heading, elevation) tuples, in degrees."""
    names, times, headings, elevations = zip(*snapshots, strict=True)
    poses = np.tile(np.eye(4), (len(names), 1, 1))
    angles = np.transpose([np.negative(headings), elevations])
    poses[:, :3, :3] = Rotation.from_euler("YX", angles, degrees=True).as_matrix()
    focal = 1 / math.tan(math.radians(vfov) / 2)
    projection = [[0.75 * focal, 0, 0, 0], [0, focal, 0, 0], [0, 0, -1, -0.2], [0, 0, -1, 0]]
    return {
        "pano": np.array(names),
        "time": np.array(times, float),
        "extrinsic_matrix": poses,
        "intrinsic_matrix": np.tile(projection, (len(names), 1, 1)),
    }


def write_archive(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)
    return path
