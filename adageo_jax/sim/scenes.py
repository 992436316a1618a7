"""Selects the simulator, and validates and hashes scene files before a run."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from adageo_jax.core.errors import InputError
from adageo_jax.core.fingerprint import hash_files, hash_json
from adageo_jax.data.episodes import Episode
from adageo_jax.settings import Camera, Motion
from adageo_jax.sim.habitat_simulator import DEFAULT_TIMEOUT_SECONDS, HabitatSimulator
from adageo_jax.sim.houses.config import SCENES_DIRECTORY
from adageo_jax.sim.houses.house import get_house_path
from adageo_jax.sim.simulator import DEFAULT_BODY, Body, Simulator


def open_simulator(
    scenes: Path,
    camera: Camera,
    motion: Motion,
    habitat_python: str | None = None,
    body: Body = DEFAULT_BODY,
    gpu: int = 0,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> Simulator:
    """Opens Habitat if `habitat_python` is set, and otherwise the built-in simulator."""
    if habitat_python is None:
        from adageo_jax.sim.houses.simulator import HouseSimulator  # imports SciPy

        return HouseSimulator(scenes, camera, motion, body)
    return HabitatSimulator(scenes, camera, motion, body, habitat_python, gpu, timeout)


def find_scene_directory(data: Path) -> Path:
    """Returns `data/scenes` for a generated dataset, or else a nearby `scene_datasets`."""
    candidates = [directory / "scene_datasets" for directory in data.absolute().parents[:2]]
    default_directory = data / SCENES_DIRECTORY
    return next(filter(Path.is_dir, [default_directory, *candidates]), default_directory)


def check_scenes(scenes: Path, episodes: Sequence[Episode], habitat_python: str | None) -> None:
    """Raises if `open_simulator` would lack a file that one of the episodes needs."""
    if habitat_python is not None and not shutil.which(habitat_python):
        raise InputError(f"the Habitat interpreter {habitat_python!r} is not an executable file")
    paths = sorted({episode.get_scene_path(scenes) for episode in episodes})
    missing_paths = find_missing_files(paths)
    if missing_scenes := [path for path in missing_paths if path in paths]:
        raise InputError(
            f"missing scene {missing_scenes[0]} ({len(missing_scenes)} of {len(paths)} scenes are "
            "missing); --scenes is the directory that the episodes' scene ids are relative to"
        )
    for path in paths:
        if habitat_python is None and not get_house_path(path).is_file():
            raise InputError(
                f"{path} is not a generated house ({get_house_path(path).name} is not beside it), "
                "so it needs Habitat: pass --habitat-python"
            )
    if missing_paths:
        raise InputError(f"missing navigation mesh {missing_paths[0]}")


def hash_scene(path: Path) -> str:
    """Hashes the scene file `path` and the sidecar files that either simulator reads."""
    sidecar_paths = {
        "house": get_house_path(path),
        "navmesh": path.with_suffix(".navmesh"),
        "stage_config": path.with_suffix(".stage_config.json"),  # Habitat's orientation and scale
    }
    paths = {"mesh": path} | {kind: file for kind, file in sidecar_paths.items() if file.is_file()}
    return hash_json([list(paths), hash_files(list(paths.values()))])


def hash_scenes(scenes: Path, episodes: Iterable[Episode]) -> dict[str, str]:
    """Returns a hash per scene id. `scenes` is the directory that the ids are relative to."""
    paths = {episode.scene_id: episode.get_scene_path(scenes) for episode in episodes}
    return {scene_id: hash_scene(path) for scene_id, path in paths.items()}


def find_missing_files(paths: Iterable[Path]) -> list[Path]:
    """Returns the missing scene files, and the missing navigation meshes of existing scans.

    Habitat would silently build another mesh, and scores would not match the benchmark's.
    """
    required_paths = []
    for path in sorted(paths):
        is_scan = path.is_file() and not get_house_path(path).is_file()
        required_paths.append(path.with_suffix(".navmesh") if is_scan else path)
    return [path for path in required_paths if not path.is_file()]
