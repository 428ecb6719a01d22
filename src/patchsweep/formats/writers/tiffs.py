"""Write TIFF in the dialect that suits the result: plain, ImageJ's, GeoTIFF, or tiled OME-TIFF with a pyramid."""

import itertools
import json
import math
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape, quoteattr

import imagecodecs
import numpy as np
import tifffile

from patchsweep.formats import lazy, legend
from patchsweep.formats.images import Image
from patchsweep.formats.placement import UNITS
from patchsweep.formats.writers import display
from patchsweep.formats.writers.series import Series
from patchsweep.geometry import Region, Shape, round_up

_NOTE_TAG = 65000  # a private tag, which leaves the description to the axes
_GDAL_METADATA, _GDAL_NODATA = 42112, 42113
_ORIENTATION = 274
_TILE, _STRIP_BYTES = 512, 1 << 18
_MOST_IN_STRIPS, _WIDEST_STRIP, _MOST_CLASSIC_BYTES = 1 << 28, 1 << 15, 3 * 10**9
_OME_UNITS = {"um": "\u00b5m", "inch": "in", "": "pixel"}


def _dialect(path: Path, found: list[Series]) -> str:
    """Fiji reads ImageJ's unaided, but that has no tiles and only some types."""
    series, image = found[0], found[0].image
    if found[1:] or path.stem.lower().endswith(".ome"):
        return "ome"
    if image.placement.geo and not {*"TZ"} & {*series.axes}:
        return "geo"
    height, width = series.shape("YX")
    if height * width > _MOST_IN_STRIPS or width > _WIDEST_STRIP or series.pixels.nbytes > _MOST_CLASSIC_BYTES:
        return "ome"
    suits = image.dtype == np.uint8 or (image.palette is None and image.dtype in (np.uint16, np.float32))
    needs_range = suits and image.dtype != np.uint8 and display.value_range(image)
    if not {*"TZ"} & {*series.axes} and (not image.spacing or image.unit in ("inch", "cm")) and not needs_range:
        return "plain"
    return "imagej" if suits else "ome"


def _ome(image: Image, note: str) -> dict[str, Any]:
    placement, said = image.placement, dict[str, Any](UUID=str(uuid.uuid5(uuid.NAMESPACE_URL, note)))
    for axis, size in placement.known_sizes(image.rank).items():
        said |= {
            f"PhysicalSize{axis}": size,
            f"PhysicalSize{axis}Unit": _OME_UNITS.get(image.unit, image.unit if image.unit in UNITS else "pixel"),
        }
    said |= {"TimeIncrement": placement.seconds} if placement.seconds else {}
    said |= {"Channel": {"Name": [*image.channel_names]}} if image.channel_names else {}
    names = {str(value): name for value, name in image.class_names.items()}
    return said | ({"MapAnnotation": {"Namespace": "classes"} | names} if names else {})


def _imagej(series: Series) -> dict[str, Any]:
    image, placement = series.image, series.image.placement
    sizes, said = placement.known_sizes(image.rank), dict[str, Any]()
    if sizes:
        said["unit"] = (
            "".join(c if c.isascii() and c.isprintable() else f"\\u{ord(c):04X}" for c in image.unit) or "pixel"
        )
    said |= {"spacing": sizes["Z"]} if "Z" in sizes else {}
    corners = zip("ZYX", placement.origin, strict=True)
    said |= {f"{axis.lower()}origin": -corner / sizes[axis] for axis, corner in corners if corner and axis in sizes}
    said |= {"finterval": placement.seconds} if placement.seconds else {}
    if ends := display.value_range(image):
        said |= {"min": float(ends[0]), "max": float(ends[1])}
        said |= {"Ranges": tuple(map(float, ends)) * image.shape[0]} if image.shape[0] > 1 else {}
    said |= {"Labels": [*image.channel_names] * math.prod(series.shape("TZ"))} if image.channel_names else {}
    return said | ({"Info": "\n".join(f"{v} = {n}" for v, n in image.class_names.items())} if image.class_names else {})


def _gdal_tags(image: Image) -> dict[int, str]:
    rows = [(f"CLASS_{value}", name, "") for value, name in image.class_names.items()]
    rows += [("DESCRIPTION", name, f' sample="{n}" role="description"') for n, name in enumerate(image.channel_names)]
    if image.class_names and image.shape[0] == 1 and display.colour_table(image) is None:
        stated = zip(("MINIMUM", "MAXIMUM"), (min(image.class_names), max(image.class_names)), strict=True)
        rows += [(f"STATISTICS_{name}", str(value), ' sample="0"') for name, value in stated]
    # GDAL unescapes an item's text twice.
    items = "".join(f"<Item name={quoteattr(key)}{more}>{escape(escape(text))}</Item>" for key, text, more in rows)
    return {_GDAL_METADATA: f"<GDALMetadata>{items}</GDALMetadata>"} | (
        {} if image.nodata is None else {_GDAL_NODATA: f"{image.nodata:.17g}"}
    )


def _segments(series: Series, segment: Shape, is_tiled: bool) -> Iterator[bytes]:
    """Each strip or tile in the file's order, encoded. Floats hardly shrink, so they stay bare."""
    pixels = lazy.arranged(series.pixels, (0, 2, None, 3, 4, 1) if series.is_rgb else (0, 2, 1, 3, 4, None))
    side = (1, 1, 1, *segment, pixels.shape[-1])

    def encoded(values: np.ndarray) -> Any:
        if is_tiled and values.shape != side:
            values = np.pad(values, [(0, full - size) for full, size in zip(side, values.shape, strict=True)])
        return values.tobytes() if values.dtype.kind == "f" else imagecodecs.deflate_encode(values.tobytes(), 1)

    def encoded_band(band: Region) -> list[bytes]:
        values = pixels[band.index]
        return [encoded(values[part.index]) for part in Region.of(band.shape).tiles(side)]

    bands = Region.of(pixels.shape).tiles(lazy.reading_block(pixels.shape, side, side))
    return itertools.chain.from_iterable(lazy.ahead(encoded_band, bands))


def _layout(series: Series, dialect: str) -> dict[str, Any]:
    """tifffile's keywords for one level."""
    image, (height, width) = series.image, series.shape("YX")
    axes = "".join(axis for axis in "TZCYX" if axis in series.axes)
    axes = axes.replace("C", "") + "S" if series.is_rgb else axes
    options: dict[str, Any] = {"shape": series.shape(axes), "dtype": image.dtype, "metadata": {"axes": axes}}
    options["compression"] = None if image.dtype.kind == "f" else "zlib"
    # ImageJ takes no palette past 8 bits, but a LUT for values that stay grey.
    is_lut = dialect == "imagej" and image.dtype != np.uint8
    table = display.imagej_lut(image) if is_lut else display.colour_table(image)
    options["photometric"] = "rgb" if series.is_rgb else "minisblack" if table is None or is_lut else "palette"
    if table is not None:
        options["colormap"] = table.astype(np.uint16) * 257
    if dialect == "geo" and "C" in axes:
        options["planarconfig"] = "separate"
    if dialect in ("ome", "geo"):
        options["tile"] = tuple(min(round_up(size, 16), _TILE) for size in (height, width))
        return options | {"data": _segments(series, options["tile"], True)}
    rows = min(max(_STRIP_BYTES // (width * image.dtype.itemsize), 1), height)
    return options | {"rowsperstrip": rows, "data": _segments(series, (rows, width), False)}


def _resolution(image: Image, dialect: str, step: Shape) -> dict[str, Any]:
    """ImageJ's is in its own unit, and other readers' in inches or centimetres."""
    sizes = image.placement.sizes(2)
    if not sizes or dialect == "geo" or (dialect != "imagej" and image.unit not in UNITS):
        return {}
    unit = None if dialect == "imagej" else "inch" if image.unit == "inch" else "cm"
    per_unit = (UNITS[unit][0] / UNITS[image.unit][0] if unit else 1) / np.multiply(sizes, step[1:])[::-1]
    names = {None: "NONE", "inch": "INCH", "cm": "CENTIMETER"}
    return {"resolution": per_unit.tolist(), "resolutionunit": names[unit]} if (per_unit < 2**32 - 1).all() else {}


def write(path: Path, found: list[Series], note: str) -> None:
    dialect, is_big = _dialect(path, found), sum(series.pixels.nbytes for series in found) > _MOST_CLASSIC_BYTES
    is_ome = dialect == "ome" and (found[0].image.dtype.itemsize <= 4)
    with tifffile.TiffWriter(path, bigtiff=is_big, imagej=dialect == "imagej", ome=is_ome) as tiff:
        for series in found:
            image, geo = series.image, series.image.placement.geo
            halvings = series.halvings(_TILE) if dialect in ("ome", "geo") else []
            has_legend = image.class_names or image.finer or image.orientation != 1
            texts = {_NOTE_TAG: note} | (_gdal_tags(image) if geo else {})
            texts |= {legend.TIFF_TAG: json.dumps(legend.of(image))} if has_legend else {}
            for level, step in series.levels(halvings):
                options = _layout(level, dialect) | _resolution(image, dialect, step)
                if level is not series:
                    tiff.write(**options | {"metadata": None, "subfiletype": 1})
                    continue
                options["metadata"] |= _ome(image, note) if is_ome else _imagej(series) if dialect == "imagej" else {}
                options |= {"metadata": None} if dialect == "geo" else {"subifds": len(halvings) or None}
                tags: list[tuple[Any, ...]] = [(code, "s", 0, text.encode(), True) for code, text in texts.items()]
                tags += [(_ORIENTATION, "H", 1, image.orientation, False)] * (image.orientation != 1)
                tiff.write(**options, extratags=tags + (geo.extratags() if geo else []))


def read_note(path: Path) -> str | None:
    with tifffile.TiffFile(path) as tiff:
        last = tiff.pages[-1]
        is_whole = last.dataoffsets[-1] + last.databytecounts[-1] <= tiff.filehandle.size
        return tiff.pages[0].tags.valueof(_NOTE_TAG) if is_whole else None
