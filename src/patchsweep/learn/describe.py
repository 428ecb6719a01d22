"""Tell what patchsweep sees in a file: an image, labels, a model or features."""

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import companions, files, lazy
from patchsweep.formats.geojson import Annotations
from patchsweep.formats.images import Image
from patchsweep.formats.labels import Labels, show_code
from patchsweep.formats.readers import open_images
from patchsweep.formats.readers.choice import Choice
from patchsweep.geometry import show_shape

_MOST_CLASSES_SHOWN, _MOST_COUNTED = 32, 1 << 31
_DATA_SETS = {"", ".bin", ".gz", ".idx", ".json", ".npy", ".npz", ".t7", ".txt", ".xml", ".yaml", ".yml"}
_DATA_SETS |= {".tar", ".tgz"}


def _as_labels(image: Image, sample: np.ndarray) -> dict[str, Any]:
    """Each value's pixels, if the image could be labels."""
    if image.is_lossy or image.pixels.size > _MOST_COUNTED or len(np.unique(sample[0])) > _MOST_CLASSES_SHOWN:
        return {}
    with contextlib.suppress(FileError):
        if len((labels := Labels.read(image)).counts) <= _MOST_CLASSES_SHOWN:
            return {"label values": {show_code(code, labels.is_colour): n for code, n in labels.counts.items()}}
    return {}


def _image(images: list[Image]) -> dict[str, Any]:
    image, series = images[0], {each.series: each for each in images}
    sample = lazy.sample(image.pixels)
    seen = lazy.sample(image.measurements())
    known = seen[np.isfinite(seen)]
    said = {
        "kind": "image",
        "format": image.format,
        "axes": "C" + "ZYX"[-image.rank :],
        "shape": show_shape(image.shape),
        "type": image.dtype.name
        + (f", {image.bits} bits" if image.bits not in (None, 8 * image.dtype.itemsize) else ""),
        "range" if sample.size == image.pixels.size else "range in a sample": known.size
        and [known.min().item(), known.max().item()],
        "missing": seen.size > known.size and f"{1 - known.size / seen.size:.1%}",
        "nodata": image.nodata is not None and str(image.nodata),
        "channels": [*image.channel_names],
        "palette": image.palette is not None
        and f"{len(image.palette)} colours" + ", for display only" * image.is_palette_a_lut,
        "alpha": image.has_alpha,
        "orientation": image.orientation != 1 and image.orientation,
        "scanned part at": image.canvas and [-start for start in image.canvas.start],
        "anatomical orientation": image.placement.axis_codes,
        "levels": [show_shape(level.shape[1:]) for level in image.pyramid],
        "series": len(series) > 1 and [show_shape(each.shape) for each in series.values()],
        "time points": (times := sum(each.series == image.series for each in images)) > 1 and times,
        "classes": {str(value): name for value, name in image.class_names.items()},
    }
    return said | image.placement.described(image.rank) | _as_labels(image, sample)


def _shapes(path: Path) -> dict[str, Any]:
    found = Annotations.read(path)
    labels = [str(shape.label) if shape.label is not None else "(no class)" for shape in found.shapes]
    return {
        "kind": "GeoJSON labels",
        "coordinates": "pixels" if found.is_qupath else found.crs or "degrees on a map, and otherwise pixels",
        "polygons": sum(shape.is_area for shape in found.shapes),
        "lines and points": sum(not shape.is_area for shape in found.shapes),
        "shapes by class": {label: labels.count(label) for label in sorted({*labels})},
    }


def _model(path: Path) -> dict[str, Any]:
    from patchsweep.learn.model import Model  # which loads PyTorch

    model = Model.load(path)
    classes, score, values = model.classes, model.training.get("score"), model.value_range
    graphs = [*model.graphs, *filter(None, [model.head])]
    sizes = model.training.get("micrometres") or ()
    return {
        "kind": "model",
        "patch": show_shape(model.patch),
        "scales": [*map(show_shape, model.scales)],
        "channels": model.preprocess.colour or len(model.preprocess.mean[0]),
        "channel names": model.training.get("channel_names"),
        "anatomical orientation": model.training.get("axis_codes"),
        "picks the channels": model.training.get("channels"),
        "trained on": values and f"{values.dtype} values up to {values.peak:g}",
        "pixel size": sizes and "x".join(f"{each[1]:.3g}" for each in sizes if each) + " um",
        "weights": sum(math.prod(t.shape) for graph in graphs for node in graph.nodes for t in node.tensors.values()),
        "classes": classes and {classes.show_value(n): name for n, name in enumerate(classes.names)},
        "steps": model.training.get("steps"),
        "held-out mean IoU": score and round(score["mean_iou"], 3),
    }


def _is_model(path: Path) -> bool:
    """A safetensors file starts with a length and a brace, whatever its name."""
    with files.reading(path, "a file"), path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{" or path.suffix == ".safetensors"


def _features(path: Path) -> dict[str, Any] | None:
    import zarr

    from patchsweep.formats.feature_store import read_note

    if not (note := read_note(path)):
        return None
    with files.reporting(path, "features"):
        arrays = {name: show_shape(array.shape) for name, array in sorted(zarr.open_group(path, mode="r").arrays())}
    return {"kind": "features", "arrays": arrays} | note


def describe(path: Path, choice: Choice) -> dict[str, Any]:
    """Facts by name, as JSON, without those that the file lacks. A folder is one volume."""
    if path.is_dir():
        said = (files.is_zarr(path) and _features(path)) or _image(open_images(path, choice))
    elif _is_model(path):
        said = _model(path)
    else:
        said = _shapes(path) if files.is_shapes(path) else _image(open_images(path, choice))
    return {name: value for name, value in said.items() if value}


def _holds_boxes(path: Path) -> bool:
    """A file of COCO's has annotations, and one of GeoJSON's geometries."""
    with files.reading(path, "JSON"):
        return path.suffix.lower() == ".json" and b'"geometry"' not in path.read_bytes()


def files_to_describe(source: Path, stack: bool, is_image: bool) -> list[Path]:
    """Those that a path stands for, unless it is records or boxes."""
    if files.is_folder(source):
        with contextlib.suppress(FileError):
            found = files.list_labels(source, source.parent) if not is_image else files.list_images(source)
            others = {*source.iterdir()} - {*found, *(source / name for name in files.RESULT_FOLDERS)}
            others -= {file for path in found for file in companions.of(path)} | {*source.glob("*.aux.xml")}
            holds_others = any(files.suffix(file) in _DATA_SETS and file.name[0] != "." for file in others)
            if is_image or stack or not (holds_others or files.suffix(found[0]) in (".npy", ".json")):
                if not stack:
                    files.tell_passed_over(source, found)
                return [source] if stack else found
        return []
    if files.suffix(source) == ".npy" and not is_image:
        with contextlib.suppress(FileError):
            return [source] * bool(open_images(source))
        return []
    if files.is_shapes(source):
        return [source] * (not _holds_boxes(source))
    is_data_set = files.suffix(source) in _DATA_SETS or "ubyte" in source.name
    return [source] * (source.is_dir() or _is_model(source) or not is_data_set)
