"""What each dialect of TIFF says of an image's size in the world and of its channels."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from defusedxml import ElementTree

from patchsweep.formats import legend
from patchsweep.formats.geo import Geo
from patchsweep.formats.placement import UNITS, Placement, in_seconds, length_unit

_PAPER_UNITS = {2: "inch", 3: "cm"}
_FINEST_PRINT = 2.5  # micrometres, or 10,000 dots an inch; anything finer came through a microscope
_SLICE_TITLE = re.compile(r"[czt]:\d+/\d+.*|.*\.(tiff?|png|jpe?g|czi|nd2|lif|lsm)\b.*", re.IGNORECASE | re.DOTALL)


def _ome(tiff: Any, number: int) -> tuple[Placement, list[str]]:
    root = ElementTree.fromstring(tiff.ome_metadata.encode())
    pixels = [each for each in root.iterfind("{*}Image/{*}Pixels") if each.find("{*}TiffData") is not None]
    listed = pixels or root.findall("{*}Image/{*}Pixels")
    own = listed[min(number, len(listed) - 1)]
    sizes, units = (
        [own.get(f"PhysicalSize{a}{part}", default) for a in "ZYX"] for part, default in (("", None), ("Unit", "um"))
    )
    seconds = in_seconds(own.get("TimeIncrement"), own.get("TimeIncrementUnit", "s"))
    return Placement.of(sizes, units, seconds=seconds), [each.get("Name", "") for each in own.iterfind("{*}Channel")]


def _plain(tiff: Any, series: Any) -> Placement:
    """From the resolution tags, whose unit ImageJ and tifffile give in the description."""
    page = series.keyframe
    if found := re.search(r"\|\s*MPP\s*=\s*([0-9.]+)", page.description):
        return Placement.of([None, found[1], found[1]], ["um"] * 3)
    said = tiff.imagej_metadata or (tiff.shaped_metadata or [{}])[0]
    sizes = [1 / per_unit if per_unit else 0 for per_unit in page.resolution[::-1]]
    units = [length_unit(said.get(f"{axis}unit", said.get("unit"))) for axis in "zyx"]
    paper, depth = _PAPER_UNITS.get(page.resolutionunit), said.get("spacing")
    if paper == "cm" and units[-1] == "um":  # as Micro-Manager writes it, and ImageJ reads it
        sizes = [size * UNITS["cm"][0] for size in sizes] if sizes != [1, 1] else [0, 0]
    elif paper and sizes != [1, 1] and not said.get("unit") and depth is None:
        is_fine = 0 < sizes[-1] * UNITS[paper][0] < _FINEST_PRINT * (8 if paper == "cm" else 1)
        sizes = [size * (UNITS[paper][0] if is_fine else 1) for size in sizes]
        units = ["um" if is_fine else paper] * 3
    if sizes == [1, 1] and not units[-1] and depth is None:
        sizes = [0, 0]
    if depth is None and tiff.is_imagej and said.get("unit") and units[-1] and "Z" in series.axes:
        depth = 1  # which ImageJ leaves out
    origin = [-said.get(f"{axis}origin", 0) * (size or 1) for axis, size in zip("zyx", [depth, *sizes], strict=True)]
    return Placement.of(
        [depth, *sizes], units, origin, seconds=in_seconds(said.get("finterval"), said.get("tunit", "s"))
    )


def _micromanager(tiff: Any, series: Any, position: int) -> tuple[Placement, list[str]]:
    """Its OME-XML is written last, and only if the acquisition ends in order. A size of 0 is one that was never set."""
    summary, placements, names = tiff.micromanager_metadata["Summary"], [], list[str]()
    with contextlib.suppress(AttributeError, IndexError, ElementTree.ParseError):
        placement, names = _ome(tiff, position)
        placements.append(placement)
    sizes = [summary.get("z-step_um"), *[summary.get("PixelSize_um")] * 2]
    placements.append(Placement.of(sizes, ["um"] * 3, seconds=in_seconds(summary.get("Interval_ms"), "ms")))
    placement = next((each for each in placements if each.sizes(2)), None) or _plain(tiff, series)
    return placement, [*map(str, summary.get("ChNames") or names)]


def gdal_items(page: Any) -> list[Any]:
    """GDAL's metadata holds names and statistics, so the pixels don't depend on whether it can be read."""
    with contextlib.suppress(ElementTree.ParseError, AttributeError):
        return [*ElementTree.fromstring(page.tags.valueof("GDAL_METADATA").encode())]
    return []


def _channel_names(tiff: Any, series: Any) -> list[str]:
    """ImageJ's labels name the channels, unless they are the titles that it gave its slices by itself."""
    if bands := [item.text or "" for item in gdal_items(series.keyframe) if item.get("role") == "description"]:
        return bands
    labels = (tiff.imagej_metadata or {}).get("Labels", [])
    if not series.axes.endswith("CYX") or not isinstance(labels, list):
        return []
    own = labels[: series.shape[-3]]
    return [] if any(map(_SLICE_TITLE.fullmatch, own)) else [label.partition("\n")[0] for label in own]


def legend_of(tiff: Any, page: Any) -> dict[str, Any]:
    return json.loads(page.tags.valueof(legend.TIFF_TAG) or tiff.pages[0].tags.valueof(legend.TIFF_TAG, "{}"))


def described(path: Path, tiff: Any, series: Any, number: int) -> dict[str, Any]:
    """Fields of the images of a file's series with this number."""
    is_ome = series.kind in ("ome", "mmstack")
    if is_ome:
        placement, names = _ome(tiff, number) if series.kind == "ome" else _micromanager(tiff, series, number)
    else:
        placement, names = _plain(tiff, series), _channel_names(tiff, series)
    geo = Geo.of_file(path, series.keyframe)
    kind = (
        "OME-TIFF" if is_ome else "GeoTIFF" if geo else "slide" if series.kind in ("svs", "qpi", "philips") else "TIFF"
    )
    return {"placement": placement.on_map(geo), "channel_names": tuple(names) if any(names) else (), "format": kind}
