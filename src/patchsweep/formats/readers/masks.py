"""Find the pixels that GDAL calls missing: by a mask, by nodata values, or by transparency."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from defusedxml import ElementTree

from patchsweep.formats import companions, files, lazy
from patchsweep.formats.lazy import Lazy
from patchsweep.formats.placement import Grid
from patchsweep.formats.readers.choice import exact_nodata
from patchsweep.formats.readers.stored import Stored

_OPAQUE_SHARE = 1 / 3  # of the pixels that are not clear; a real band is seldom saturated so widely
_TEXTURED_SHARE = 0.25  # of the same pixels; opacity fades smoothly


def nodata_number(text: object) -> float | None:
    """GDAL keeps nodata as free text. A word for NaN or infinity gives None, since those are missing anyway."""
    with contextlib.suppress(ValueError):
        return float(str(text).strip("\0 ").replace(",", "."))
    return None


def _bands(stored: Stored) -> Lazy:
    """(bands, y, x), of the first plane on any other axis."""
    band = next((n for n in stored.long_axes() if stored.axes[n] not in "YX"), None)
    band = stored.axes.index("S") if "S" in stored.letters else band
    return lazy.arranged(stored.pixels, [band, *map(stored.axes.index, "YX")])


def is_opacity(stored: Stored) -> bool:
    """Writers mark any fourth band as alpha, near infrared too. Opacity is all or nothing, mostly full, or smooth."""
    bands = _bands(stored)
    values = lazy.sample(lazy.picked(bands, {0: range(len(bands) - 1, len(bands))}))[0]
    shown, top = values[values != 0].astype(float), float(values.max())
    if (shown == top).all():
        return True
    if top not in (1, 255, 65535):
        return False
    is_textured = abs(np.diff(shown, 2)) > top / 100
    return bool((shown == top).mean() >= _OPAQUE_SHARE or is_textured.mean() < _TEXTURED_SHARE)


def _declared(path: Path, colour: str) -> list[float | None]:
    """Each band's nodata value, from an .aux.xml or else from the `colour` that the file itself gives."""
    for sidecar in companions.masking_aux_xml(path):
        with files.reporting(sidecar, "GDAL's XML"):
            root = ElementTree.parse(sidecar).getroot()
            colour = root.findtext("Metadata/MDI[@key='NODATA_VALUES']") or colour
            bands = sorted(root.iterfind("PAMRasterBand"), key=lambda band: int(band.get("band")))
        if not colour:
            return [nodata_number(band.findtext("NoDataValue")) for band in bands]
    return [*map(nodata_number, colour.split())]


def _where_set(bands: Lazy, unset: Any) -> Lazy:
    return lazy.mapped(lambda part: (part != unset).any(0), 2, bands)


def with_missing_pixels(
    path: Path, levels: list[Stored], read_tiff: Callable[[Path], list[list[Stored]]], colour: str = ""
) -> list[Stored]:  # fmt: skip
    """Give each level the mask and nodata value of the file's sidecars, or the mask of its transparency.

    `colour` is the file's own list of a nodata value for each band, as in GDAL's NODATA_VALUES.
    """
    first = levels[0]
    valid, nodata, declared = first.valid, first.facts.get("nodata"), _declared(path, colour)
    for sidecar in companions.mask_file(path) if valid is None else ():
        with files.reporting(sidecar, "a mask"):
            valid = _where_set(_bands(read_tiff(sidecar)[0][0]), 0)
            if valid.shape != _bands(first).shape[1:]:
                raise ValueError(f"it has another size than {path.name}")
    if len({*declared}) == 1 and declared[0] is not None:
        nodata = declared[0]
    elif valid is None and declared and None not in declared and len(declared) == len(_bands(first)):
        valid = _where_set(_bands(first), np.array(declared).reshape(-1, 1, 1).astype(first.pixels.dtype))
    facts = {} if nodata is None else {"nodata": exact_nodata(nodata, first.pixels.dtype)}

    def mask_of(level: Stored) -> Lazy | None:
        if level.valid is not None:
            return level.valid
        if valid is not None:
            size = _bands(level).shape[1:]
            return valid if size == valid.shape else Grid.covering(valid.shape, size).sampled(valid, size)
        is_on_a_map = level.facts.get("has_alpha") and level.facts["placement"].geo
        return lazy.arranged(_bands(level), (1, 2), {0: len(_bands(level)) - 1}) if is_on_a_map else None

    return [replace(level, facts=level.facts | facts, valid=mask_of(level)) for level in levels]
