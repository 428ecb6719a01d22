"""Label image files and write the results."""

import csv
import io
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import files, writers
from patchsweep.formats.classes import Classes
from patchsweep.formats.images import open_image
from patchsweep.formats.labels import Labels
from patchsweep.learn.model import Model, as_model
from patchsweep.learn.previews import overlay
from patchsweep.learn.runs import Report, for_each
from patchsweep.sweep.sweeper import Progress


def _outputs(labels: Path, probabilities: bool) -> dict[str, Path]:
    paths = {"labels": labels, "preview": labels.parent / "previews" / f"{labels.stem}.png"}
    return paths | ({"probabilities": labels.parent / "probabilities" / f"{labels.stem}.tif"} if probabilities else {})


def _label_paths(model: Model, images: Path, out: Path) -> dict[Path, Path]:
    sources, dtype = files.list_images(images), np.dtype(model.known_classes().dtype)
    targets = [out]
    if images.is_dir() or out.is_dir():
        targets = [out / (files.stem(source) + writers.output_suffix(source, dtype)) for source in sources]
    for source, target in zip(sources, targets, strict=True):
        writers.check_format(target, dtype)
        if source.resolve() in map(Path.resolve, _outputs(target, True).values()) or out.resolve() == images.resolve():
            raise FileError(f"{out}: the outputs would replace or mix with the images; choose another place")
    return dict(zip(sources, targets, strict=True))


def _label_one(model: Model, source: Path, paths: dict[str, Path], overwrite: bool, progress: Progress) -> int | None:
    """Write those of an image's outputs that are not there yet, and return how many pixels that took."""
    note = f"model {model.checksum} image {files.digest(source)}"
    paths = {kind: path for kind, path in paths.items() if overwrite or writers.read_note(path) != note}
    if not paths:
        return None
    pixels, classes = model.pixels_of(source), model.known_classes()
    for kind, path in paths.items():
        is_orphan = kind == "preview" and writers.read_note(path) is not None  # of labels that are gone
        files.refuse_to_replace(path, overwrite or is_orphan)
    indices, probabilities = model.classify(pixels, "probabilities" in paths, progress)
    with files.writing(*paths.values()) as partials:
        for kind, partial in zip(paths, partials, strict=True):
            if kind == "labels":
                writers.write_picture(partial, classes.encode(indices), note, classes.palette_colours())
            elif kind == "preview":
                writers.write_picture(partial, overlay(pixels, indices, classes), note, fast=True)
            elif probabilities is not None:
                writers.write_picture(partial, probabilities, note, fast=True)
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
    probabilities: bool = False,
    areas: bool = False,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Report:
    """Label a file into the file `out`, or a folder into `out/<stem>.<ext>`, with overlays in `previews/` beside them.

    `probabilities` adds float32 TIFFs in `probabilities/`. `areas` adds a table of each class's pixels: `areas.csv`,
    or `<stem>.areas.csv` for one file. Outputs of the same model and image are kept, and other files are replaced only
    with `overwrite`. If an image fails, the others are finished before the error is raised. `progress` gets 0 to 1.
    """
    if not isinstance(images, str | os.PathLike):
        raise ArgumentError("images must be a path; use Model.predict for arrays")
    model, images, out = as_model(model), Path(images), Path(out)
    targets = _label_paths(model, images, out)
    files.refuse_to_replace(next(iter(targets.values())), overwrite=True)

    def label(source: Path, target: Path, advance: Progress) -> int | None:
        return _label_one(model, source, _outputs(target, probabilities), overwrite, advance)

    report = for_each(targets, label, progress)
    if areas:
        table = out / "areas.csv" if images.is_dir() else targets[images].with_suffix(".areas.csv")
        _write_areas(table, targets, model.known_classes(), overwrite)
    return report
