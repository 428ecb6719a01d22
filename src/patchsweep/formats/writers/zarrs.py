"""Write OME-Zarr with a pyramid: 0.5 for a source of that version, and otherwise 0.4, which more viewers read."""

import copy
import functools
import math
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import zarr

from patchsweep.formats import lazy, legend
from patchsweep.formats.images import Image, OmeLayout
from patchsweep.formats.ownership import NOTE
from patchsweep.formats.placement import UNITS, Placement, length_unit
from patchsweep.formats.writers.series import Series
from patchsweep.geometry import Region

_CHUNKS = {2: (1, 1, 1, 1024, 1024), 3: (1, 1, 32, 256, 256)}
_LONGEST = {2: 512, 3: 256}  # of the coarsest level's sides
_RGB = {"red": 0xFF0000, "green": 0x00FF00, "blue": 0x0000FF}


def multiscales(axes: Sequence[str], levels: dict[str, Placement]) -> dict[str, Any]:
    """The metadata for arrays with these placements. An axis that is not t, z, y or x holds channels."""
    first = next(iter(levels.values()))

    def axis(name: str) -> dict[str, str]:
        if name == "t":
            return {"name": name, "type": "time"} | ({"unit": "second"} if first.seconds else {})
        if name not in ("z", "y", "x"):
            return {"name": name, "type": "channel"}
        has_unit = first.unit in UNITS and name.upper() in first.known_sizes(3)
        return {"name": name, "type": "space"} | ({"unit": UNITS[first.unit][1]} if has_unit else {})

    def transforms(placement: Placement) -> list[dict[str, Any]]:
        sizes = {name.lower(): size for name, size in placement.known_sizes(3).items()} | {"t": first.seconds or 1.0}
        origin = dict(zip("zyx", placement.origin, strict=True))
        return [
            {"type": "scale", "scale": [sizes.get(name, 1.0) for name in axes]},
            {"type": "translation", "translation": [origin.get(name, 0.0) for name in axes]},
        ]

    datasets = [{"path": path, "coordinateTransformations": transforms(each)} for path, each in levels.items()]
    return {"axes": [*map(axis, axes)], "datasets": datasets}


def _as_in_source(scales: dict[str, Any], image: Image, layout: OmeLayout) -> dict[str, Any]:
    """`multiscales` with the source's own names, units and clock, since napari converts none of them."""
    factors, time = [], None
    for number, axis in enumerate(scales["axes"]):
        own = layout.axes.get(axis["name"].upper(), axis)
        units = image.unit, length_unit(own.get("unit"))
        factors.append(UNITS[units[0]][0] / UNITS[units[1]][0] if {*units} <= {*UNITS} else 1)
        scales["axes"][number], time = {"type": axis["type"]} | dict(own), number if axis["name"] == "t" else time
    for level in scales["datasets"]:
        for each, of_time in zip(level["coordinateTransformations"], (0, 1), strict=True):
            each[each["type"]] = values = np.multiply(each[each["type"]], factors).tolist()
            if time is not None:
                values[time] = layout.time_origin + image.time * layout.time_scale if of_time else layout.time_scale
    return scales


def _channel(name: str, colour: int, end: float) -> dict[str, Any]:
    window = {"min": 0, "max": end, "start": 0, "end": end}
    return {"label": name, "color": f"{colour:06X}", "active": True, "window": window}


def _classes(series: Series, is_alone: bool) -> dict[str, Any]:
    image = series.image
    if series.is_rgb or not image.class_names:
        names = [*_RGB] if series.is_rgb else image.channel_names
        colours, end = (
            [*_RGB.values()] if series.is_rgb else [*image.class_colours.values()],
            255 if series.is_rgb else 1,
        )
        rows = [_channel(name, colour, end) for name, colour in zip(names, colours, strict=False)]
        return {"omero": {"channels": rows}} if rows else {}
    if not is_alone:  # napari shows a plate or a collection as images, and takes no range for one marked as labels
        return {"omero": {"channels": [_channel("classes", 0xFFFFFF, max(image.class_names))]}}
    colors = [
        {"label-value": value, "rgba": [*colour.to_bytes(3), 255]} for value, colour in image.class_colours.items()
    ]
    properties = [{"label-value": value, "name": name} for value, name in image.class_names.items()]
    return {"image-label": {"colors": colors, "properties": properties}}


def _describe(group: Any, said: dict[str, Any]) -> None:
    if group.metadata.zarr_format == 3:
        group.attrs["ome"] = {"version": "0.5"} | said
        return
    for part in (*said.get("multiscales", ()), *filter(None, map(said.get, ("image-label", "plate", "well")))):
        part["version"] = "0.4"
    group.attrs.update(said)


def _put(array: Any, block: Region, values: np.ndarray) -> None:
    array[block.index] = values


def _write_series(group: Any, series: Series) -> None:
    image, placements, is_new = series.image, {}, group.metadata.zarr_format == 3
    layout = image.ome
    letters = [axis for axis in "TCZYX" if axis in series.axes or (layout and axis in layout.axes)]
    kept, axes = [*map("TCZYX".index, letters)], [axis.lower() for axis in letters]
    names = [layout.axes[axis]["name"] if layout and axis in layout.axes else axis.lower() for axis in letters]
    options = {"dimension_names": names} if is_new else {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
    codec = (
        {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
        if is_new
        else {"id": "blosc", "cname": "zstd", "clevel": 1}
    )
    unitless = np.where(np.isnan(image.placement.spacing), 1, image.placement.spacing)  # a level must differ in scale
    sized = Placement(
        tuple(unitless.tolist()),
        image.unit * bool(image.placement.known_sizes(3)),
        image.placement.origin,
        image.placement.seconds,
    )
    for number, (level, step) in enumerate(series.levels(series.halvings(_LONGEST[image.rank], image.rank == 3))):
        pixels = lazy.arranged(level.pixels, kept)
        chunks = tuple(min(_CHUNKS[image.rank][axis], size) for axis, size in zip(kept, pixels.shape, strict=True))
        array = group.create_array(
            str(number),
            shape=pixels.shape,
            dtype=pixels.dtype,
            chunks=chunks,
            compressors=codec,
            fill_value=0,
            **options,
        )
        lazy.copy(pixels, lazy.blocks(pixels, pixels.ndim, chunks), functools.partial(_put, array))
        placements[str(number)] = sized.shrunk(step)
    scales = multiscales(axes, placements) | {"name": "labels" if image.class_names else "image", "type": "nearest"}
    scales = _as_in_source(scales, image, layout) if layout else scales
    _describe(group, {"multiscales": [scales]} | _classes(series, is_alone=not group.path))
    group.attrs[legend.KEY] = legend.of(image)


def _describe_collection(root: Any, path: Path, found: list[Series]) -> None:
    """bioformats2raw's layout, whose readers find the images through its OME-XML."""
    xml = tifffile.OmeXml(UUID=str(uuid.UUID(int=0)), Creator="patchsweep")
    for series in found:
        shape = series.shape("TCZYX")
        dtype = series.pixels.dtype if series.pixels.dtype.itemsize < 8 else np.dtype(np.float64)
        xml.addimage(dtype, shape, (math.prod(shape[:3]), 1, 1, *shape[3:], 1), axes="TCZYX")
    _describe(root, {"bioformats2raw.layout": 3})
    _describe(root.create_group("OME"), {"series": [*map(str, range(len(found)))]})
    text = re.sub("<TiffData[^>]*/>", "<MetadataOnly/>", xml.tostring(declaration=True))
    (path / "OME" / "METADATA.ome.xml").write_text(text, "utf-8")


def write(path: Path, found: list[Series], note: str) -> None:
    root = zarr.create_group(path, zarr_format=3 if found[0].image.format == "OME-Zarr 0.5" else 2)
    layouts = [layout for series in found if (layout := series.image.ome) and layout.groups]
    if layouts and len(layouts) == layouts[0].images:  # the whole plate or well
        for series, layout in zip(found, layouts, strict=True):
            _write_series(root.require_group(layout.path), series)
        for name, said in {name: said for layout in layouts for name, said in layout.groups.items()}.items():
            _describe(root[name] if name else root, copy.deepcopy(dict(said)))
    elif found[1:]:
        for number, series in enumerate(found):
            _write_series(root.create_group(str(number)), series)
        _describe_collection(root, path, found)
    else:
        _write_series(root, found[0])
    root.attrs[NOTE] = note


def read_note(path: Path) -> str | None:
    note = zarr.open_group(path, mode="r").attrs.get(NOTE)
    return note if isinstance(note, str) else None
