"""Find what patchsweep did not write in a folder of its results: packed records, features or an OME-Zarr."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchsweep.formats import files, legend

NOTE = "patchsweep"  # the key under which each output records what it was made from
_RECORDS = re.compile(r"records\.json|(train|test|val)-(images|labels)\.npy")
_ZARR_METADATA = {"zarr.json", ".zgroup", ".zarray", ".zattrs"}
_CHUNK = re.compile(r"(c/)?[0-9]+(/[0-9]+)*")
_OME_KEYS = {"multiscales", "omero", "image-label", "plate", "well", "series", "bioformats2raw.layout", "version"}


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def attributes(node: Path) -> dict[str, Any]:
    """The attributes of a Zarr group or array, with those under "ome" among them."""
    found = _json(node / "zarr.json").get("attributes") or _json(node / ".zattrs")
    return found.pop("ome", {}) | found


def _files_below(folder: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in names if not files.is_litter(name))


def _members(group: Path) -> Iterator[tuple[str, bool]]:
    """The paths that a group's own metadata lists, and whether each is an array."""
    said = attributes(group)
    if isinstance(features := said.get(NOTE), dict):
        arrays = ["features", *["coordinates", "labels", "index"] * bool(features["labels"])]
        scales = range(len(features["scales"]) * features["preprocessed"])
        yield from ((name, True) for name in [*arrays, *(f"preprocessed/{number}" for number in scales)])
    for scales in said.get("multiscales", ()):
        yield from ((level["path"], True) for level in scales["datasets"])
    for listed in (*said.get("plate", {}).get("wells", ()), *said.get("well", {}).get("images", ())):
        yield listed["path"], False
    if "bioformats2raw.layout" in said:
        yield from ((each.name, False) for each in group.iterdir() if legend.KEY in attributes(each))
        yield "OME", False


def _nodes(group: Path) -> dict[Path, bool]:
    """A group and all that it lists, at any depth, with whether each is an array."""
    found = {group: False}
    for name, is_array in _members(group):
        found |= {parent: False for parent in (group / name).parents if parent.is_relative_to(group)}
        found |= {group / name: True} if is_array else _nodes(group / name)
    return found


def _foreign_in_zarr(root: Path) -> Iterator[str]:
    nodes = _nodes(root)
    for node in nodes:
        yield from (f"the attribute {key}" for key in sorted(attributes(node).keys() - {NOTE, legend.KEY, *_OME_KEYS}))
    for name in _files_below(root):
        node = next(parent for parent in (root / name).parents if parent in nodes)
        within = (root / name).relative_to(node).as_posix()
        is_own = (
            within in _ZARR_METADATA or name == "OME/METADATA.ome.xml" or (nodes[node] and _CHUNK.fullmatch(within))
        )
        if not is_own:
            yield (node / within.partition("/")[0]).relative_to(root).as_posix()


def foreign_content(folder: Path) -> str | None:
    """Name one thing in a folder that patchsweep did not write, or return None if it wrote all."""
    names = _files_below(folder)
    try:
        if NOTE in attributes(folder):
            return next(_foreign_in_zarr(folder), None)
    except (LookupError, TypeError, AttributeError, RecursionError):
        return "metadata"
    is_records = _json(folder / "records.json").keys() == {"format_version", "classes", "splits", "run"}
    return next((name for name in names if not (is_records and _RECORDS.fullmatch(name))), None)
