"""What a result's file says of it as JSON: its classes, and how it lies on its source."""

from dataclasses import asdict
from typing import Any

from patchsweep.formats.images import Image
from patchsweep.formats.placement import Grid
from patchsweep.geometry import Region

KEY, TIFF_TAG = "patchsweep legend", 65001


def of(image: Image) -> dict[str, Any]:
    colours = image.class_colours
    rows = [{"value": v, "name": name, "colour": f"#{colours[v]:06x}"} for v, name in image.class_names.items()]
    said: dict[str, Any] = {"classes": rows, "grid": image.finer and asdict(image.finer)}
    said |= {"orientation": image.orientation} if image.orientation != 1 else {}
    said |= {"canvas": asdict(image.canvas)} if image.canvas else {}
    return said | ({"has_palette": False} if image.class_names and image.palette is None else {})


def facts(legend: dict[str, Any]) -> dict[str, Any]:
    """The fields of an image with this legend. A colour table that was added only for viewers is left out."""
    if not legend:
        return {}
    rows, grid, canvas = legend.get("classes", ()), legend.get("grid"), legend.get("canvas")
    return {
        "class_names": {int(row["value"]): str(row["name"]) for row in rows},
        "class_colours": {int(row["value"]): int(row["colour"][1:], 16) for row in rows},
        "finer": grid and Grid(tuple(map(int, grid["size"])), *(tuple(map(float, grid[k])) for k in ("step", "first"))),
        "canvas": canvas and Region(*(tuple(map(int, canvas[end])) for end in ("start", "stop"))),
        "orientation": int(legend.get("orientation", 1)),
        "drawn_on": "upright",
    } | ({} if legend.get("has_palette", True) else {"palette": None})
