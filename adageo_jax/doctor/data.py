"""Checks a data directory's splits and their scenes."""

from collections.abc import Iterator
from pathlib import Path

from adageo_jax.core.errors import InputError
from adageo_jax.data.episodes import Episode, list_splits, read_episodes, read_ground_truth
from adageo_jax.doctor.check_result import CheckResult, create_check_result
from adageo_jax.eval.protocols import detect_benchmark, is_r2r_v1_3
from adageo_jax.sim.scenes import find_missing_files

_DATA_REMEDY = (
    "--data is the directory that holds SPLIT/SPLIT.json.gz or SPLIT/SPLIT_*.json.gz, such as "
    "R2R_VLNCE_v1-3 or RxR_VLNCE_v0"
)
_SCENES_REMEDY = (
    "--scenes is the directory that holds mp3d/SCAN/SCAN.glb and SCAN.navmesh, which come with "
    "Matterport3D's download for Habitat"
)


def check_data(data: Path, split: str | None, scenes: Path) -> Iterator[CheckResult]:
    splits = list_splits(data) if data.is_dir() else []
    if not splits or split not in (None, *splits):
        contents = f"the splits {', '.join(splits)}, and no {split}" if splits else "no splits"
        yield CheckResult("data", "failed", f"{data} has {contents}", _DATA_REMEDY)
        return
    for name in [split] if split else splits:
        try:
            episodes = read_episodes(data, name)
            has_ground_truth = read_ground_truth(data, name, episodes) is not None
        except InputError as error:
            yield CheckResult(name, "failed", str(error), "download the file again, or repair it")
            continue
        yield from _check_split(name, episodes, has_ground_truth, scenes)


def _check_split(
    name: str, episodes: list[Episode], has_ground_truth: bool, scenes: Path
) -> Iterator[CheckResult]:
    paths = {episode.get_scene_path(scenes) for episode in episodes}
    yield CheckResult(name, "ok", f"{len(episodes):,} episodes in {len(paths)} scenes")
    if episodes[0].goals and not has_ground_truth:
        remedy = f"put {name}_gt.json.gz beside the episodes; R2R-CE's is in its _preprocessed zip"
        yield CheckResult(name, "note", "no ground truth, so nDTW will not be measured", remedy)
    if detect_benchmark(episodes) == "r2r" and not is_r2r_v1_3(episodes):
        detail = "the start rotations are not R2R-CE v1-3's, so this is probably v1-2"
        yield CheckResult(name, "note", detail, "use R2R_VLNCE_v1-3 to compare with the paper")
    absent_paths = find_missing_files(paths)
    names = ", ".join(path.name for path in absent_paths[:12]) + ", ..." * (len(absent_paths) > 12)
    detail = f"{len(absent_paths)} files are missing from {scenes}: {names}"
    detail = detail if absent_paths else f"all in {scenes}"
    yield create_check_result(f"{name} scenes", not absent_paths, detail, _SCENES_REMEDY)
