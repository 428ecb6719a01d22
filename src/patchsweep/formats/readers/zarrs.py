"""Read OME-Zarr 0.4 and 0.5, with their plates and collections, and plain Zarr arrays."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from patchsweep.errors import FileError
from patchsweep.formats import lazy, legend
from patchsweep.formats.chunks import chunked
from patchsweep.formats.images import OmeLayout, check_size
from patchsweep.formats.lazy import Lazy
from patchsweep.formats.placement import Placement, in_seconds
from patchsweep.formats.readers.stored import Stored, unnamed_axes
from patchsweep.geometry import Region, Shape, times

_LETTERS = {"time": "T", "channel": "C", "band": "C", "t": "T", "c": "C", "z": "Z", "y": "Y", "x": "X"}
_DECODED_AT_ONCE, _LARGE_CHUNK = 20, 1 << 22  # Zarr works on ten chunks at a time, each packed and unpacked


def _pixels(path: Path, array: Any) -> Lazy:
    check_size(path, array.shape)
    check_size(path, tuple(array.chunks), at_once=True)
    size = math.prod(array.chunks) * array.dtype.itemsize

    def decode(index: Shape) -> np.ndarray:
        return array[Region.of(array.chunks, times(index, array.chunks)).index]

    if size > _LARGE_CHUNK:
        return chunked(array.shape, array.dtype, array.chunks, decode, copies=3)
    native, read = array.dtype.newbyteorder("="), lazy.as_lazy(array).read
    return Lazy(
        array.shape, native, lambda box: read(box).astype(native, copy=False), array.chunks, _DECODED_AT_ONCE * size
    )


def _ome(node: Any) -> dict[str, Any]:
    return dict(node.attrs.get("ome", node.attrs))


def _image_groups(group: Any, above: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each image, with the metadata of the plate and the well that it lies in, by their paths."""
    said = _ome(group)
    if "multiscales" in said:
        yield group, above
        return
    listed = said.get("plate", {}).get("wells") or said.get("well", {}).get("images") or []
    names = [each["path"] for each in listed] or said.get("labels", [])
    if not names and "bioformats2raw.layout" in said:
        names = sorted(filter(str.isdigit, group.group_keys()), key=int)
    own = {kind: said[kind] for kind in ("plate", "well") if kind in said}
    for name in filter(None, names):
        yield from _image_groups(group[name], above | ({group.path: own} if own else {}))


def _along_axes(letters: str, axes: list[dict[str, Any]], transforms: list[dict[str, Any]]) -> dict[str, Any]:
    """Each axis's scale, unit and origin, by its letter."""
    scale, shift = np.ones(len(letters)), np.zeros(len(letters))
    for each in transforms:
        factor = np.array(each.get("scale", 1.0), float)
        scale, shift = scale * factor, shift * factor + each.get("translation", 0.0)
    return {letter: (float(scale[n]), axes[n].get("unit", ""), float(shift[n])) for n, letter in enumerate(letters)}


def _placement(along: dict[str, Any]) -> Placement:
    sizes, units, origin = zip(*(along.get(letter, (None, "", 0)) for letter in "ZYX"), strict=True)
    is_plain = not any(units) and set(sizes) <= {None, 1}  # the specification asks for a scale even where none is known
    return Placement.of(
        [None] * 3 if is_plain else sizes, units, origin, seconds=in_seconds(*along.get("T", (0, ""))[:2])
    )


def _classes(labels: dict[str, Any]) -> dict[str, Any]:
    names = {row["label-value"]: row.get("name", row.get("class")) for row in labels.get("properties") or ()}
    colours = {row["label-value"]: row["rgba"] for row in labels.get("colors") or () if row.get("rgba")}
    found = {
        "class_names": {int(value): str(name) for value, name in names.items() if name},
        "class_colours": {int(value): int.from_bytes(bytes(map(int, rgba[:3]))) for value, rgba in colours.items()},
    }
    return found if labels else {}


def _levels(path: Path, group: Any, above: dict[str, Any], images: int) -> list[Stored]:
    said = _ome(group)
    scales = said["multiscales"][0]
    axes = [each if isinstance(each, dict) else {"name": each} for each in scales.get("axes", "tczyx")]
    letters = "".join(_LETTERS.get(each.get("type", ""), _LETTERS.get(each["name"].lower(), "?")) for each in axes)
    names = tuple(str(each.get("label", "")) for each in said.get("omero", {}).get("channels", ()))
    version = "0.5" if group.metadata.zarr_format == 3 else "0.4"
    facts = {"channel_names": names if any(names) else (), "format": f"OME-Zarr {version}"}
    facts |= legend.facts(group.attrs.get(legend.KEY, {})) | _classes(said.get("image-label", {}))
    levels = []
    for level in scales["datasets"]:
        if (array := group[level["path"]]).ndim != len(axes):
            raise ValueError(f"it names {len(axes)} axes for an array that has {array.ndim}")
        transforms = [*level.get("coordinateTransformations", ()), *(scales.get("coordinateTransformations") or ())]
        along = _along_axes(letters, axes, transforms)
        interval, _, start = along.get("T", (1.0, "", 0.0))
        layout = OmeLayout(dict(zip(letters, axes, strict=True)), interval, start, group.path, above, images)
        levels.append(Stored(_pixels(path, array), letters, facts | {"placement": _placement(along), "ome": layout}))
    return levels


def read(path: Path) -> list[list[Stored]]:
    node: Any = zarr.open(zarr.storage.LocalStore(path.absolute(), read_only=True), mode="r")
    if isinstance(node, zarr.Group):
        if found := [*_image_groups(node, {})]:
            return [_levels(path, *each, len(found)) for each in found]
        arrays = ", ".join(sorted(node.array_keys())[:8]) or "none"
        raise FileError(f"{path}: is a Zarr group with no OME image; give the path of one of its arrays ({arrays})")
    names = getattr(node.metadata, "dimension_names", None) or node.attrs.get("_ARRAY_DIMENSIONS") or ()
    letters = "".join(_LETTERS.get(str(name).lower(), "?") for name in names)
    is_named = {*"YX"} <= {*letters}
    axes = letters if is_named else unnamed_axes(node.shape)
    return [[Stored(_pixels(path, node), axes, {"format": "Zarr"}, is_named=is_named)]]
