"""Label image files and write the results."""

import csv
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import files, writers
from patchsweep.formats.classes import Classes
from patchsweep.formats.labels import Labels
from patchsweep.formats.readers import open_image
from patchsweep.formats.tiffs import checked_axes
from patchsweep.learn.model import Model, as_model
from patchsweep.learn.previews import overlay
from patchsweep.learn.runs import Report, for_each, is_one_volume, spacing_of
from patchsweep.sweep.sweeper import Progress


@dataclass(frozen=True)
class _Outputs:
    """One image's. A folder of slices may have a label file for each."""

    labels: dict[Path, Path]  # by the source that each covers
    preview: Path
    probabilities: Path

    def paths(self, with_probabilities: bool = True) -> list[Path]:
        return [*self.labels.values(), self.preview, *[self.probabilities] * with_probabilities]


def _plan_outputs(model: Model, images: Path, out: Path, is_volume: bool) -> dict[Path, _Outputs]:
    sources, dtype = files.list_images(images), np.dtype(model.known_classes().dtype)
    is_one_file = not out.is_dir() and (out.suffix.lower() in files.IMAGE_SUFFIXES if is_volume else images.is_file())
    named = {source: out / (files.stem(source) + writers.output_suffix(source, dtype)) for source in sources}
    if is_volume and not is_one_file:
        groups = {images: (named, out, images.resolve().name)}
    else:
        targets = {images: out} if is_one_file else named
        groups = {source: ({source: path}, path.parent, path.stem) for source, path in targets.items()}
    planned, inputs = {}, {*map(Path.resolve, sources)}
    for source, (labels, folder, name) in groups.items():
        planned[source] = _Outputs(
            labels, folder / "previews" / f"{name}.png", folder / "probabilities" / f"{name}.tif"
        )
        for covered, path in labels.items():
            writers.check_format(path, dtype, covered.is_dir())
        joins_the_slices = images.is_dir() and folder.resolve() == images.resolve()
        if joins_the_slices or not inputs.isdisjoint(map(Path.resolve, planned[source].paths())):
            raise FileError(f"{out}: the outputs would replace or mix with the images; choose another place")
    return planned


def _label_one(
    model: Model, source: Path, outputs: _Outputs, probabilities: bool, axes: str | None, overwrite: bool,
    progress: Progress,
) -> int | None:  # fmt: skip
    """Write those of an image's outputs that are not there yet, and return how many pixels that took."""
    note = f"model {model.checksum} image {files.digest(source)}" + (f" axes {axes.upper()}" if axes else "")
    paths = [path for path in outputs.paths(probabilities) if overwrite or writers.read_note(path) != note]
    if not paths:
        return None
    image, classes = model.image_of(source, axes), model.known_classes()
    pixels, slices = model.pixels_of(image), {outputs.labels.get(file): z for z, file in enumerate(image.slice_files)}
    if source in outputs.labels:
        writers.check_format(outputs.labels[source], np.dtype(classes.dtype), image.rank == 3)
    for path in paths:
        is_orphan = path == outputs.preview and writers.read_note(path) is not None  # of labels that are gone
        files.refuse_to_replace(path, overwrite or is_orphan)
    indices, scores = model.classify(pixels, outputs.probabilities in paths, progress)
    with files.writing(*paths) as partials:
        for path, partial in zip(paths, partials, strict=True):
            if path == outputs.preview:
                picture = overlay(pixels, indices, classes, spacing=spacing_of(image, model))
                writers.write_picture(partial, picture, note, fast=True)
            elif path == outputs.probabilities and scores is not None:
                writers.write_picture(partial, scores, note, fast=True, like=image)
            else:
                own, like = (indices[slices[path]], None) if path in slices else (indices, image)
                writers.write_picture(partial, classes.encode(own), note, classes.palette_colours(), like=like)
    return indices.size


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _write_areas(path: Path, labelled: dict[Path, Path], classes: Classes, overwrite: bool) -> None:
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(["image", "class", "value", "pixels", "fraction"])
    for source, labels in labelled.items():
        counts = Labels.read(open_image(labels)).counts
        areas = [counts.get(value, 0) for value in classes.values]
        for index, area in enumerate(areas):
            names = map(_as_text, (source.name, classes.names[index]))
            table.writerow([*names, classes.show_value(index), area, f"{area / max(sum(areas), 1):.6f}"])
    content = text.getvalue().encode(errors="replace")
    if not path.is_file() or path.read_bytes() != content:
        files.refuse_to_replace(path, overwrite)
        with files.writing(path) as (partial,):
            partial.write_bytes(content)


def predict(
    model: Model | files.PathLike,
    images: files.PathLike,
    out: files.PathLike,
    *,
    stack: bool = False,
    axes: str | None = None,
    probabilities: bool = False,
    areas: bool = False,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Report:
    """Label a file into the file `out`, or a folder into `out/<stem>.<ext>`, with overlays in `previews/` beside them.

    `probabilities` adds float32 TIFFs in `probabilities/`. `areas` adds a table of each class's pixels: `areas.csv`,
    or `<stem>.areas.csv` for one file. Outputs of the same model and image are kept, and other files are replaced only
    with `overwrite`. If an image fails, the others are finished before the error is raised. `progress` gets 0 to 1.

    With `stack`, or with a model for volumes, a folder of 2D files is one volume. It goes into one TIFF if `out` names
    one, and otherwise slice by slice. `axes` is as in `open_image`.
    """
    if not isinstance(images, str | os.PathLike):
        raise ArgumentError("images must be a path; use Model.predict for arrays")
    model, images, out = as_model(model), Path(images), Path(out)
    planned = _plan_outputs(model, images, out, is_one_volume(model, images, stack, checked_axes(axes)))
    targets = {source: outputs.paths()[0] for source, outputs in planned.items()}
    files.refuse_to_replace(next(iter(targets.values())), overwrite=True)

    def label(source: Path, _: Path, advance: Progress) -> int | None:
        return _label_one(model, source, planned[source], probabilities, axes, overwrite, advance)

    report = for_each(targets, label, progress)
    if areas:
        labelled = {source: path for outputs in planned.values() for source, path in outputs.labels.items()}
        table = labelled[images].with_suffix(".areas.csv") if images in labelled else out / "areas.csv"
        _write_areas(table, labelled, model.known_classes(), overwrite)
    return report
