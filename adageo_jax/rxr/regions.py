"""The region of each viewpoint, from Matterport3D's files or from a table of all scans."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import read_json
from adageo_jax.data.episodes import ExternalSchema
from adageo_jax.rxr.files import format_name_preview, open_text, write_text
from adageo_jax.rxr.graphs import Graph

_LIST_SUFFIX = ".panorama_to_region.txt"
_PATH_TEMPLATES = (  # the first two match the layout of Matterport3D's download
    "{0}/house_segmentations/{0}.house",
    "{0}/house_segmentations/panorama_to_region.txt",
    "{0}.house",
    "{0}.house.gz",
    "{0}" + _LIST_SUFFIX,
)


class Region(NamedTuple):
    region_id: int  # -1 for a viewpoint outside every region
    label: str  # Matterport3D's region code, such as "k" for a kitchen
    level: int | None = None  # the floor index, which only .house files specify


class _TableEntry(ExternalSchema):
    region_index: int
    label: str


class _Table(ExternalSchema):
    pano_info: dict[str, dict[str, _TableEntry]]


class Regions:
    """Reads regions from `path`: a directory of per-scan files, or `vp2room_label.json`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, graph: Graph) -> list[Region]:
        regions = self._read_scan(graph.scan)
        if missing_names := [name for name in graph.names if name not in regions]:
            preview = format_name_preview(missing_names)
            raise InputError(f"{self._path} has no region for {preview} of {graph.scan}")
        return [regions[name] for name in graph.names]

    @cached_property
    def _table(self) -> _Table:
        return _Table.parse(read_json(self._path), self._path)

    def _read_scan(self, scan: str) -> Mapping[str, Region]:
        if not self._path.is_dir():
            entries = self._table.pano_info.get(scan, {}).items()
            return {name: Region(entry.region_index, entry.label) for name, entry in entries}
        paths = (self._path / template.format(scan) for template in _PATH_TEMPLATES)
        for path in filter(Path.is_file, paths):
            try:
                return _read_list(path) if path.suffix == ".txt" else _read_house(path)
            except InputError:
                raise
            except (ValueError, IndexError) as error:
                raise InputError(f"{path} is not in Matterport3D's format: {error}") from None
        raise InputError(f"{self._path} has neither {scan}.house nor {scan}{_LIST_SUFFIX}")


def write_regions(graph: Graph, regions: list[Region], directory: Path) -> None:
    lines = (
        f"{node} {graph.names[node]} {region.region_id} {region.label}\n"
        for node, region in enumerate(regions)
    )
    write_text(directory / f"{graph.scan}{_LIST_SUFFIX}", lines)


def _read_list(path: Path) -> dict[str, Region]:
    return {name: Region(int(index), label) for _, name, index, label in _iterate_rows(path)}


def _read_house(path: Path) -> dict[str, Region]:
    regions, panoramas = {}, {}
    for kind, *fields in _iterate_rows(path):
        if kind == "R":
            regions[int(fields[0])] = Region(int(fields[0]), fields[4], int(fields[1]))
        elif kind == "P":
            panoramas[fields[0]] = int(fields[2])
    return {name: regions.get(region_id, Region(-1, "-")) for name, region_id in panoramas.items()}


def _iterate_rows(path: Path) -> Iterator[list[str]]:
    with open_text(path) as file:
        yield from filter(None, map(str.split, file))
