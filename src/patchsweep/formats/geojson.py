"""Read GeoJSON annotations, as QuPath and QGIS export them, into label images that are drawn region by region."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from patchsweep.errors import FileError, extra, notify
from patchsweep.formats import files, orientation
from patchsweep.formats.images import Image
from patchsweep.formats.lazy import Lazy
from patchsweep.formats.names import is_name, plain
from patchsweep.formats.raster import Drawing, Figure
from patchsweep.formats.turns import Turn
from patchsweep.geometry import Region

FORMAT = "GeoJSON"
MOST_BYTES, _FARTHEST = 1 << 30, 1e12
_CLASS_FIELDS = ("classification", "class", "class_name", "classname", "label", "category", "class_id", "value", "name")
_ROW_FIELDS = ("fid", "id", "objectid")
_KINDS = ("Point", "MultiPoint", "LineString", "MultiLineString", "Polygon", "MultiPolygon")
_LONGITUDE_LATITUDE = 4326
_COMPUTED = re.compile(r"(path)?(detection|cell|tile|tma_?core|root)(object)?", re.IGNORECASE)  # QuPath's other objects


@dataclass(frozen=True)
class Shape:
    paths: list[np.ndarray]  # (N, 2), as x and y
    is_area: bool
    label: str | int | None
    colour: int | None
    z: int
    time: int
    is_annotation: bool  # and not a cell, tile or other detection that QuPath computed


def _path(points: Any) -> np.ndarray:
    path = np.array([point[:2] for point in points], float).reshape(len(points), 2)
    if not (abs(path) < _FARTHEST).all():
        raise ValueError("a coordinate is not a finite number")
    return path


def _parts(geometry: Any) -> Iterator[tuple[list[np.ndarray], bool]]:
    """The paths of each polygon, line or point, and whether they enclose an area."""
    if (kind := geometry["type"]) == "GeometryCollection":
        for member in geometry["geometries"]:
            yield from _parts(member)
        return
    if kind not in _KINDS:
        raise ValueError(f"{kind!r} is not a kind of geometry")
    for member in geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]:
        paths = member if "Polygon" in kind else [member] if "Line" in kind else [[member]] * bool(member)
        if own := [_path(points) for points in paths if len(points)]:
            yield own, "Polygon" in kind


def _label(value: Any) -> tuple[str | int | None, int | None]:
    """A class, and the colour that QuPath gives it."""
    if isinstance(value, dict):
        name, packed = value.get("name") or ": ".join(value.get("names", ())), value.get("colorRGB")
        colour = (
            int.from_bytes(bytes(map(int, value["color"][:3])))
            if "color" in value
            else packed and int(packed) & 0xFFFFFF
        )
        return _label(name)[0], colour
    text = "" if value is None else str(value).strip()
    if isinstance(value, list) or (text and not is_name(text)):
        raise ValueError(f"the class {text[:40]!r} is not a name or a number")
    is_number = re.fullmatch(r"-?[0-9]{1,9}(\.0*)?", text)
    return int(float(text)) if is_number else None if text in ("", "Region*") else text, None


def _object_type(feature: dict[str, Any], row: dict[str, Any]) -> str:
    """QuPath's kind of object, which versions before 0.3 gave as the id."""
    old = str(feature.get("id", ""))
    return str(row.get("objecttype") or row.get("object_type") or (old if re.fullmatch(r"Path\w+Object", old) else ""))


def _class_field(rows: list[dict[str, Any]], is_qupath: bool) -> str | None:
    used = {name for row in rows for name, value in row.items() if value is not None}
    if is_qupath:
        return "classification"
    lone = (min(names) for names in (used - {*_ROW_FIELDS}, used - {"fid"}) if len(names) == 1)
    return next((name for name in _CLASS_FIELDS if name in used), None) or next(lone, None)


@dataclass(frozen=True)
class Annotations:
    path: Path
    shapes: list[Shape]
    fields: list[str]
    is_qupath: bool  # and so in pixels, whatever the image
    crs: str | None

    @classmethod
    def read(cls, path: Path) -> Self:
        with files.reading(path, "GeoJSON"):
            if path.stat().st_size > MOST_BYTES:
                raise FileError(f"{path}: is past the limit of {MOST_BYTES:,} bytes of GeoJSON")
            content = json.loads(path.read_bytes())
            listed = content if isinstance(content, list) else content.get("features", [content])
            features = [each if each["type"] == "Feature" else {"geometry": each} for each in listed]
            rows = [{k.lower(): v for k, v in (each.get("properties") or {}).items()} for each in features]
            kinds = [_object_type(feature, row) for feature, row in zip(features, rows, strict=True)]
            is_qupath = any(kinds) or any(isinstance(row.get("classification"), dict) for row in rows)
            field, shapes = _class_field(rows, is_qupath), []
            for row, kind, geometry in zip(rows, kinds, (each.get("geometry") for each in features), strict=True):
                label, plane = _label(row.get(field or "")), (geometry or {}).get("plane", {})
                place = int(plane.get("z", 0)), int(plane.get("t", 0))
                is_annotation = not _COMPUTED.fullmatch(kind)
                shapes += [
                    Shape(*part, *label, *place, is_annotation) for part in (_parts(geometry) if geometry else ())
                ]
            crs = isinstance(content, dict) and (content.get("crs") or {}).get("properties", {}).get("name")
            return cls(
                path, shapes, sorted({name for row in rows for name in row}), is_qupath, str(crs) if crs else None
            )

    def annotated(self) -> Self:
        """Only the annotations, which is what QuPath's own classifiers train on."""
        if computed := sum(not shape.is_annotation for shape in self.shapes):
            notify(f"{self.path}: left out {computed:,} detection(s), cell(s) or tile(s); only annotations are labels")
        return replace(self, shapes=[shape for shape in self.shapes if shape.is_annotation])

    def check_times(self, images: Sequence[Image]) -> None:
        if strays := {shape.time for shape in self.shapes} - {image.time for image in images}:
            name = images[0].name.partition(", ")[0]
            raise FileError(f"{self.path}: has a shape at time t={min(strays)}, which {name} lacks")

    def labels(self) -> set[str | int]:
        found = {shape.label for shape in self.shapes if shape.label is not None}
        if self.shapes and not found:
            hint = "set a class on them" if self.is_qupath else "call the field that holds it class"
            raise FileError(f"{self.path}: none of its shapes has a class (fields: {', '.join(self.fields)}); {hint}")
        return found

    def _epsg(self, points: np.ndarray, own: int | None) -> int | None:
        """GeoJSON that names no system is in degrees, unless its numbers can't be."""
        if self.crs is None:
            return _LONGITUDE_LATITUDE if (abs(points) <= (180, 90)).all() else own
        if found := re.fullmatch(r".*(?:CRS84|EPSG\W[0-9.]*?\W*([0-9]{4,6}))", self.crs, re.IGNORECASE):
            return int(found[1] or _LONGITUDE_LATITUDE)
        raise FileError(f"{self.path}: is in {self.crs}, but an EPSG code is needed; export it in EPSG:4326")

    def _at_full_resolution(self, points: np.ndarray, image: Image, lies: str | None) -> np.ndarray:
        """Pixel coordinates as y and x on the upright image, and from the corner of a slide's scanned part."""
        points = points[:, ::-1] + (image.canvas.start if image.canvas and not self.is_qupath else 0)
        if image.orientation == 1 or lies == "upright":
            return points
        if not lies and not self.is_qupath:
            raise orientation.unclear(self.path, image)
        turn = Turn.upright(image.orientation, 2)
        return turn.points(points, turn.back.sizes(image.grid.size[-2:]))

    def _in_pixels(self, points: np.ndarray, image: Image, lies: str | None) -> np.ndarray:
        """As y and x."""
        geo, grid = image.placement.geo, image.grid
        if self.is_qupath or (not geo and self.crs is None):
            return (self._at_full_resolution(points, image, lies) - 0.5 - grid.first[-2:]) / grid.step[-2:] + 0.5
        if not geo or geo.transform is None:
            raise FileError(f"{self.path}: is in map coordinates, but {image.name} has no transform to a map")
        if (epsg := self._epsg(points, geo.epsg)) != geo.epsg and (crs := geo.crs(self.path)):
            with files.reporting(self.path, "in a known reference system"):
                points = np.transpose(extra("rasterio.warp", self.path).transform(f"EPSG:{epsg}", crs, *points.T))
        with np.errstate(invalid="ignore"):
            pixels = np.linalg.solve(geo.transform[:2, :2], (points - geo.transform[:2, 2]).T).T[:, ::-1]
        return np.nan_to_num(pixels, nan=-_FARTHEST).clip(-_FARTHEST, _FARTHEST)

    def drawn_on(self, image: Image, values: Mapping[str | int, int] | None, lies: str | None = None) -> Image:
        """Each class in its value, and elsewhere 0, or nodata if 0 is a class. Without `values`, every shape is 1.

        `lies` is the option `orientation`.
        """
        shapes = [each for each in self.shapes if (values is None or each.label in values)]
        if len(shapes) < len(self.shapes):
            notify(f"{self.path}: left out {len(self.shapes) - len(shapes):,} shape(s) with no class")
        paths, size = [path for shape in shapes for path in shape.paths], image.shape[1:]
        points = self._in_pixels(np.vstack(paths), image, lies) if paths else np.empty((0, 2))
        if paths and not ((points.max(0) >= 0) & (points.min(0) < size[-2:])).all():
            hint = "are they in another system?"
            if image.canvas:
                top, left = (-start for start in image.canvas.start)
                hint = f"QuPath's count from the slide's bounds at x={left}, y={top}, and others from its canvas"
            raise FileError(f"{self.path}: its shapes all lie outside {image.name}; {hint}")
        placed, planes = iter(np.split(points, np.cumsum([*map(len, paths)]))), dict[int, list[Figure]]()
        for shape in shapes:
            figure = Figure([next(placed) for _ in shape.paths], shape.is_area, values[shape.label] if values else 1)  # type: ignore[index]
            if not 0 <= shape.z < (image.grid.size[0] if image.rank == 3 else 1):
                raise FileError(f"{self.path}: has a shape on slice z={shape.z}, which {image.name} lacks")
            z = round((shape.z - image.grid.first[0]) / image.grid.step[0]) if image.rank == 3 else 0
            planes.setdefault(z, []).extend([figure] * (shape.time == image.time))
        drawings, own = {z: Drawing(figures) for z, figures in planes.items()}, [*(values or {}).values()]
        if outside := sum(len(own) - len(drawings[z].touching(Region.of(size[-2:]))) for z, own in planes.items()):
            notify(f"{self.path}: left out {outside:,} shape(s) that lie outside {image.name}")
        ground = max(255, max(own) + 1) if 0 in own else 0
        dtype = np.result_type(*map(np.min_scalar_type, (ground, *own)))

        def read(region: Region) -> np.ndarray:
            out, plane = np.full(region.shape, ground, dtype), Region(region.start[-2:], region.stop[-2:])
            for z, to in enumerate(out.reshape(-1, *plane.shape), region.start[1] if image.rank == 3 else 0):
                if z in drawings:
                    drawings[z].draw(plane, to)
            return out

        names = {value: label for label, value in (values or {}).items() if isinstance(label, str)}
        colours = {values[s.label]: s.colour for s in shapes if values and s.colour is not None}  # type: ignore[index]
        pixels = Lazy((1, *size), dtype, read, (1, *[1] * (image.rank - 2), 1024, 1024))
        zero: dict[str, Any] = {"has_class_zero": True, "nodata": ground} if ground else {}
        return Image(pixels, str(self.path), class_names=names, class_colours=colours, format=FORMAT, **zero)


def for_training(found: Sequence[Annotations]) -> list[Annotations]:
    """The files without their detections, unless there is nothing else."""
    has_annotations = any(shape.is_annotation for each in found for shape in each.shapes)
    return [each.annotated() if has_annotations else each for each in found]


def class_values(annotations: Sequence[Annotations], given: Mapping[str, int], adds: bool) -> dict[str | int, int]:
    """Classes that are all numbers keep them. Names have the `given` values, or count on in alphabetical order."""
    holders = {label: each.path for each in annotations for label in each.labels()}
    if all(isinstance(label, int) for label in holders):
        return {label: int(label) for label in holders}
    known = {plain(name): value for name, value in given.items()}
    for label in sorted(holders, key=lambda label: (str(label).casefold(), str(label))):
        if plain(str(label)) not in known and not adds:
            raise FileError(f"{holders[label]}: the class {label} is not among --classes")
        known.setdefault(plain(str(label)), max([0, *known.values()]) + 1)
    return {label: known[plain(str(label))] for label in sorted(holders, key=str, reverse=True)}
