"""Writes a house as a scene for Habitat."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

from adageo_jax.sim.houses.house import House
from adageo_jax.sim.houses.textures import TEXTURE_AXES, create_texture

CUBE = trimesh.creation.box(bounds=[[0, 0, 0], [1, 1, 1]])
# Habitat assumes that a `.glb` without a stage config has z up, like Matterport3D's.
Z_UP = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])


def write_glb(house: House, path: Path) -> None:
    """Writes one mesh per material and face axis, textured as in the built-in renderer."""
    triangles = defaultdict(list)
    for box in house.boxes:
        x0, z0, x1, z1 = box.bounds
        corners = np.where(CUBE.triangles > 0.5, (x1, box.top, z1), (x0, box.bottom, z0))
        triangles[box.material].append(corners)

    face_axis = np.abs(CUBE.face_normals).argmax(axis=1)
    meshes: dict[str, trimesh.Geometry] = {}
    for material, boxes in triangles.items():
        for axis, texture_axes in enumerate(TEXTURE_AXES):
            vertices = np.array(boxes)[:, face_axis == axis].reshape(-1, 3)
            image = Image.fromarray(create_texture(material, axis)[::-1])
            pbr = trimesh.visual.material.PBRMaterial(baseColorTexture=image, metallicFactor=0)
            meshes[f"surface_{len(meshes)}"] = trimesh.Trimesh(
                vertices @ Z_UP,
                np.arange(len(vertices)).reshape(-1, 3),
                visual=trimesh.visual.TextureVisuals(vertices[:, texture_axes], pbr),
                process=False,
            )
    path.write_bytes(trimesh.exchange.gltf.export_glb(trimesh.Scene(meshes)))
