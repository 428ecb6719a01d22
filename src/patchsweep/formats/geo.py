"""A raster's place on the earth, held as its GeoTIFF tags, so that any reference system passes through unchanged."""

import importlib.util
import io
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import tifffile

from patchsweep import forks
from patchsweep.errors import extra
from patchsweep.formats import companions

_SCALE, _TIEPOINTS, _MATRIX, _KEYS, _DOUBLES, _TEXT, _RPC = 33550, 33922, 34264, 34735, 34736, 34737, 50844
_TYPES = {_KEYS: "H", _TEXT: "s"}  # the others are doubles
_MODEL_TYPE, _RASTER_TYPE, _GEOGRAPHIC, _PROJECTED, _LINEAR_UNIT = 1024, 1025, 2048, 3072, 3076
_USER_DEFINED = 32767
_METRES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # by EPSG's code: the metre, the foot and the US survey foot
_UTM_ZONES = {*range(32601, 32661), *range(32701, 32761)}  # the commonest systems, which need no look-up


@dataclass(frozen=True)
class Geo:
    tags: dict[int, Any]

    @classmethod
    def of(cls, page: Any) -> Self | None:
        found = {code: page.tags.valueof(code) for code in (_SCALE, _TIEPOINTS, _MATRIX, _KEYS, _DOUBLES, _TEXT, _RPC)}
        tags = {c: v if c == _TEXT else tuple(np.ravel(v).tolist()) for c, v in found.items() if v is not None}
        return cls(tags) if tags.keys() & {_TIEPOINTS, _MATRIX, _RPC} else None

    @classmethod
    def of_file(cls, path: Path, page: Any = None) -> Self | None:
        """In GDAL's order: an .aux.xml, then a TIFF page's own tags, then a world file."""
        own = None if page is None else cls.of(page)
        if not companions.placing_aux_xml(path) and (own or not companions.world_file(path)):
            return own
        rasterio = extra("rasterio", path)  # which turns the sidecar into tags
        with (
            warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
            rasterio.open(path) as source,
            rasterio.MemoryFile() as copy,
        ):
            points, crs = source.gcps
            if source.transform.is_identity and not points:
                return own
            place = {"crs": crs, "gcps": points} if points else {"crs": source.crs, "transform": source.transform}
            copy.open("GTiff", 1, 1, 1, dtype="uint8", rpcs=source.rpcs, **place).close()
            with tifffile.TiffFile(io.BytesIO(copy.read())) as tiff:
                return cls.of(tiff.pages[0])

    def extratags(self) -> list[tuple[Any, ...]]:
        """As tifffile writes them."""
        texts = {code: value.encode() if code == _TEXT else value for code, value in self.tags.items()}
        return [(code, _TYPES.get(code, "d"), len(value), value, True) for code, value in texts.items()]

    def _key(self, key: int) -> int | None:
        rows = np.reshape(self.tags.get(_KEYS, ()), (-1, 4))[1:].tolist()
        return next((value for name, place, _, value in rows if name == key and not place), None)

    @property
    def epsg(self) -> int | None:
        code = self._key(_GEOGRAPHIC if self._key(_MODEL_TYPE) == 2 else _PROJECTED)
        return None if code == _USER_DEFINED else code

    @forks.cached_property
    def metres(self) -> float | None:
        """The length of the map's unit, unless that is an angle. GeoTIFF 1.1 leaves it to the EPSG code."""
        if self._key(_MODEL_TYPE) == 2 or _KEYS not in self.tags:
            return None
        if (unit := self._key(_LINEAR_UNIT)) in _METRES:
            return _METRES[unit]
        if unit is None and self.epsg in _UTM_ZONES:
            return 1.0
        crs = importlib.util.find_spec("rasterio") and self.crs("")
        return crs.linear_units_factor[1] if crs and crs.is_projected else None

    @property
    def _centre(self) -> float:
        """Of the first pixel, in the tags' own raster coordinates."""
        return 0.0 if self._key(_RASTER_TYPE) == 2 else 0.5

    def _matrix(self) -> np.ndarray | None:
        if _MATRIX in self.tags:
            return np.reshape(self.tags[_MATRIX], (4, 4))[np.ix_([0, 1, 3], [0, 1, 3])]
        if _SCALE not in self.tags or _TIEPOINTS not in self.tags:
            return None
        (across, down), (column, row, _, x, y) = self.tags[_SCALE][:2], self.tags[_TIEPOINTS][:5]
        return np.array([[across, 0, x - column * across], [0, -down, y + row * down], [0, 0, 1]])

    @property
    def transform(self) -> np.ndarray | None:
        """3x3, from (column, row, 1) with 0 at the image's corner, as GDAL gives it. Control points give none."""
        matrix, shift = self._matrix(), self._centre - 0.5
        return None if matrix is None else matrix @ [[1, 0, shift], [0, 1, shift], [0, 0, 1]]

    def crs(self, path: object) -> Any:
        """As rasterio's."""
        tifffile.imwrite(content := io.BytesIO(), np.zeros((1, 1), np.uint8), extratags=self.extratags())
        with extra("rasterio", path).MemoryFile(content.getvalue()) as file, file.open() as raster:
            return raster.crs

    def describe_crs(self) -> str | None:
        """Its EPSG code, or else its WKT if rasterio is there to give that."""
        if self.epsg:
            return f"EPSG:{self.epsg}"
        return crs.to_wkt() if importlib.util.find_spec("rasterio") and (crs := self.crs("")) else None

    def resampled(self, step: np.ndarray, first: np.ndarray) -> Self:
        """As `Placement.resampled`, along y and x."""
        tags, matrix = dict(self.tags), self._matrix()
        (down, across), (top, left) = step, first + self._centre * (1 - step)
        if matrix is not None:
            (a, b, x), (c, d, y), _ = (matrix @ [[across, 0, left], [0, down, top], [0, 0, 1]]).tolist()
            tags = {code: value for code, value in tags.items() if code not in (_SCALE, _TIEPOINTS, _MATRIX)}
            if b or c or a <= 0 or d >= 0:
                tags[_MATRIX] = (a, b, 0, x, c, d, 0, y, 0, 0, 0, 0, 0, 0, 0, 1)
            else:
                tags |= {_SCALE: (a, -d, 0), _TIEPOINTS: (0, 0, 0, x, y, 0)}
        elif _TIEPOINTS in tags:
            points = np.reshape(tags[_TIEPOINTS], (-1, 6))
            points[:, :2] = (points[:, :2] - (left, top)) / (across, down)
            tags[_TIEPOINTS] = tuple(points.ravel().tolist())
        if _RPC in tags:  # its lines and samples count from the first pixel's centre
            numbers = np.array(tags[_RPC])
            numbers[2:4], numbers[7:9] = (numbers[2:4] - first) / step, numbers[7:9] / step
            tags[_RPC] = tuple(numbers.tolist())
        return replace(self, tags=tags)
