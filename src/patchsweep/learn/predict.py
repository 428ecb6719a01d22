"""Label image files and write the results."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import atomic, files, writers
from patchsweep.formats.guard import Guard
from patchsweep.formats.images import Image, check_room
from patchsweep.formats.lazy import Array, arranged, cropped
from patchsweep.formats.pairs import tell_passed_over
from patchsweep.formats.pieces import Pieces
from patchsweep.formats.readers import fingerprint
from patchsweep.formats.readers.choice import Choice, Reading
from patchsweep.formats.stage import Claim, is_unfinished
from patchsweep.formats.where import is_tissue, mask_of
from patchsweep.geometry import Region, Shape, per_axis
from patchsweep.learn import inputs, previews, small_images
from patchsweep.learn.areas import AreaTable
from patchsweep.learn.inputs import Allowed, Prepared
from patchsweep.learn.labeller import Labelled, Labeller
from patchsweep.learn.model import Model, as_model
from patchsweep.learn.outputs import EXTRAS, Outputs, plan_outputs, table_path
from patchsweep.learn.results import Results, label_image, probability_image, uncertainty_image
from patchsweep.learn.runs import (
    FINISHING_BYTES,
    Outcome,
    Report,
    SomeFailed,
    for_each,
    is_one_volume,
    model_stride,
    share_of,
    spacing_of,
)
from patchsweep.memory import parse_memory
from patchsweep.sweep.arrays import site_for
from patchsweep.sweep.blocks import Progress, Site

_SMALL_BYTES, _TINY_SIDE = 1 << 24, 64


def _masks(images: Path, where: Path | None, sources: list[Path]) -> dict[Path, Path | None]:
    """Each source's mask. With a folder of masks, sources that have none are left out."""
    if where is None or is_tissue(where) or (sources == [images] and files.is_folder(images)):
        return dict.fromkeys(sources, where)
    return {image: mask for image, mask in files.pair(images, where, "image") if mask}


_EXTRA_IMAGES = {"probabilities": probability_image, "uncertainty": uncertainty_image}


@dataclass
class _Opened:
    note: str
    images: list[Image]
    values: list[Prepared]
    results: list[Mapping[str, Array]] = field(default_factory=list)

    @property
    def is_tiny(self) -> bool:
        first, *others = self.images
        return not others and first.rank == 2 and max(first.shape[1:]) <= _TINY_SIDE and not self.values[0].turn


@dataclass(frozen=True)
class _Job:
    model: Model
    planned: Mapping[Path, Outputs]
    masks: Mapping[Path, Path | None]
    labeller_for: Callable[[Shape], Labeller]  # for a stride along each of an image's axes
    site: Site
    choice: Choice
    stride: Shape
    memory: int | None
    extras: tuple[str, ...]
    allowed: Allowed
    guard: Guard
    foreseen: dict[Path, _Opened | None] = field(default_factory=dict)

    def _note(self, source: Path, where: Path | None) -> str:
        """Everything that the outputs depend on."""
        said = {"model": self.model.identity, "image": fingerprint(source), **self.choice.given()}
        said |= {"trained on": self.model.training["channels"]} if "channels" in self.model.training else {}
        said |= inputs.reading_rules(self.model)
        said |= {"stride": self.stride} if max(self.stride) > 1 else {}
        said |= {"where": where if is_tissue(where) else fingerprint(where)} if where else {}
        return " ".join(f"{name} {value}" for name, value in said.items()).encode("ascii", "backslashreplace").decode()

    def _missing(self, outputs: Outputs, note: str) -> list[Path]:
        paths = [path for path in outputs.paths(self.extras) if self.guard.overwrite or writers.read_note(path) != note]
        pictures = outputs.previews(self.extras).values()
        for path in reversed(paths):
            is_orphan = path in pictures and writers.read_note(path) is not None  # its labels are gone
            self.guard.check(path, is_by_product=is_orphan)
        return paths

    def _label(
        self, image: Image, own: Prepared, where: Path | None, claim: Claim, is_alone: bool, outcome: Outcome,
        progress: Progress,
    ) -> Mapping[str, Array]:  # fmt: skip
        """Class indices and the extras: in memory if they are one block, and otherwise on disk."""
        labeller, pixels = self.labeller_for(model_stride(self.stride, own.turn)), own.pixels
        cut, kept = labeller.cut(pixels, self.extras, FINISHING_BYTES), Labelled()
        mask = None if where is None else own.turn.of(mask_of(where, image, self.choice))
        mask = None if mask is None else cropped(mask, Region.of(mask.shape), labeller.stride)
        if is_alone and len(cut) == 1 and not self.site.workers:
            work = labeller.work(pixels, mask, cut, self.extras, lambda _, result: kept.update(result))
            outcome.run(self.site, work, labeller, cut, None, progress)
            return kept or labeller.blank(cut.size, self.extras)
        stage, arrays = claim.stage(image.tag, cut.block, self.extras), labeller.arrays(cut.size, self.extras).items()
        pieces = {
            name: Pieces(stage.folder / name, shape, dtype, cut.block, fill) for name, (shape, dtype, fill) in arrays
        }

        def write(block: Region, result: Labelled) -> None:
            stage.finish(block, [each.put(block, result.get(name)) for name, each in pieces.items()])

        outcome.run(self.site, labeller.work(pixels, mask, cut, self.extras, write), labeller, cut, stage, progress)
        return {name: each.array() for name, each in pieces.items()}

    def _open(self, source: Path) -> _Opened | None:
        """None if its outputs are there."""
        note, classes, outputs = (
            self._note(source, self.masks[source]),
            self.model.known_classes(),
            self.planned[source],
        )
        if not self._missing(outputs, note) and not is_unfinished(outputs.main):
            return None
        images = self.model.images_of(source, self.choice)
        small_images.leave_to_parent_if_large(images)
        if source in outputs.labels:
            writers.check_format(outputs.main, np.dtype(classes.dtype), images=images)
        elif self.stride[0] > 1 and len(self.stride) == 3:
            raise FileError(f"{source}: a stride along z leaves slices out, so name one file for the output")
        for image in images:
            check_room(image, self.memory)
        if (
            len(images) == 1
            and images[0].pixels.nbytes <= _SMALL_BYTES * (1 if self.memory else 4)
            and not self.site.workers
        ):
            images = [images[0].loaded()]  # and so decoded only once
        return _Opened(note, images, [inputs.prepared(self.model, image, **self.allowed) for image in images])

    def foresee(self, sources: Sequence[Path]) -> None:
        """Label tiny images as the slices of one stack, since a trunk's weights take longer to read than to use."""
        if not self.model.graphs[0].unit:
            return
        for source in sources:
            with contextlib.suppress(FileError, OSError, small_images.TooLarge):  # they come up again at its turn
                self.foreseen[source] = self._open(source)
        tiny = [each for path, each in self.foreseen.items() if each and each.is_tiny and not self.masks[path]]
        if len({(each.values[0].pixels.dtype, each.values[0].pixels.shape) for each in tiny}) != 1:
            return
        # Always as many, so that an image's values do not depend on how many others are left to do.
        stack = np.stack([tiny[n % len(tiny)].values[0].pixels for n in range(small_images.AT_A_TIME)], 1)
        results = self.labeller_for((1, *self.stride)).whole(stack, self.extras, None)
        for z, opened in enumerate(tiny):
            opened.results.append({name: values[..., z, :, :] for name, values in results.items()})

    def run(self, source: Path, progress: Progress) -> Outcome | None:
        if not (opened := self.foreseen.pop(source) if source in self.foreseen else self._open(source)):
            return None
        outputs, where, note, images = self.planned[source], self.masks[source], opened.note, opened.images
        outcome = Outcome(sum(each["labels"].size for each in opened.results))
        with Claim.on(outputs.main, note) as claim:
            if claim.follows_a_kill:
                atomic.remove_partials(outputs.paths(EXTRAS), outputs.main)
            if not (paths := self._missing(outputs, note)):
                return None
            labelled = opened.results or [
                self._label(image, own, where, claim, len(images) == 1, outcome, share_of(progress, n, len(images)))
                for n, (image, own) in enumerate(zip(images, opened.values, strict=True))
            ]
            results = [*map(self._turned_back, opened.values, labelled)]
            with atomic.writing(*paths, owner=outputs.main) as partials:
                for path, partial in zip(paths, partials, strict=True):
                    writers.write_images(partial, self._images(path, outputs, images, results), note, claim.scratch())
            outcome.restarted = claim.found_other
        return outcome

    def _turned_back(self, own: Prepared, arrays: Mapping[str, Array]) -> Results:
        turn, stride = own.turn, model_stride(self.stride, own.turn)
        first = turn.first_back(own.pixels.shape[1:], [0] * len(stride), stride, arrays["labels"].shape)
        return Results({name: turn.back.of(values) for name, values in arrays.items()}, turn.back.sizes(stride), first)

    def _preview(self, what: str, image: Image, results: Results) -> Image:
        classes, pixels = self.model.known_classes(), image.overview(previews.LONGEST_SIDE).measurements()
        spacing = np.multiply(spacing_of(image, self.model) or 1, results.stride).tolist() if image.rank == 3 else None
        if what == "labels":
            picture = previews.overlay(pixels, results.arrays[what], classes, spacing=spacing)
            return Image(previews.with_class_legend(picture, classes), what)
        picture = previews.doubts(pixels, arranged(results.arrays[what], range(1, image.ndim)), spacing)
        return Image(previews.with_doubt_legend(picture), what)

    def _images(self, path: Path, outputs: Outputs, images: list[Image], results: list[Results]) -> list[Image]:
        """What goes into one of the outputs."""
        images = [*map(self.choice.for_results, images)]
        first, classes = images[0], self.model.known_classes()
        for what, own in outputs.previews(self.extras).items():
            if path == own:
                return [self._preview(what, first, results[0])]
        makers = {outputs.extra(what): _EXTRA_IMAGES[what] for what in self.extras}
        if path not in makers and first.slice_files and first.slice_files[0] in outputs.labels:
            z, whole = [*outputs.labels.values()].index(path), results[0]
            plane = Results({"labels": arranged(whole.arrays["labels"], (1, 2), {0: z})}, whole.stride[1:], (0, 0))
            return [label_image(first.slice(z), plane, classes)]
        return [makers.get(path, label_image)(image, own, classes) for image, own in zip(images, results, strict=True)]


def predict(
    model: Model | files.PathLike,
    images: files.PathLike,
    out: files.PathLike,
    *,
    stack: bool = False,
    where: files.PathLike | None = None,
    stride: Any = 1,
    probabilities: bool = False,
    uncertainty: bool = False,
    areas: bool = False,
    any_pixel_size: bool = False,
    any_values: bool = False,
    memory: int | str | None = None,
    device: Any = None,
    precision: str | None = None,
    client: Any = None,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
    **reading: Unpack[Reading],
) -> Report:
    """Label a file into the file `out`, or a folder into `out/<stem>.<ext>`, with overlays in `previews/` beside them.

    Outputs of the same model, image and options are kept, an unfinished one goes on from its finished blocks, and
    other files are replaced only with `overwrite`. If an image fails, the others are finished before the error is
    raised. `progress` gets 0 to 1.

    Args:
        stack: a folder of 2D files is one volume, as it always is for a model of volumes. It goes into one file if
            `out` names one, and otherwise slice by slice.
        where: "tissue", or masks or GeoJSON paired by stem. Pixels outside get the unlabelled value, at no cost.
        stride: keeps the pixels 0, stride, 2 * stride and so on. A 2D model keeps every slice of a stack.
        probabilities: adds them as float32, in `probabilities/`.
        uncertainty: adds `Model.uncertainty` in 8 bits, in `uncertainty/`, and a preview that shows it in red.
        areas: adds a table of each class's pixels: `areas.csv`, or `<stem>.areas.csv` for one file.
        any_pixel_size, any_values: go on even if the pixel size, or the scale of values, is not that of training.
        memory: as in `Sweeper`, but it counts reading and writing too. On a cluster it is for each worker.
        device, precision: as in `Sweeper`.
        client: a Dask client or a scheduler's address. The workers must see the images and `out` at the same paths.
        reading: `axes`, `channels`, `level`, `series`, `time` and `nodata`, as in `open_image`. `orientation` is
            "stored" or "upright": the pixels that masks and results follow, in an image with an EXIF orientation.
    """
    if not isinstance(images, str | os.PathLike):
        raise ArgumentError("images must be a path; use Model.predict for arrays")
    model, images, out, choice = as_model(model).to(device, precision), Path(images), Path(out), Choice(**reading)
    stride, memory = per_axis("stride", stride, len(model.patch)), parse_memory(memory)
    extras, dtype = ("probabilities",) * probabilities + ("uncertainty",) * uncertainty, model.known_classes().dtype
    guard = Guard(overwrite, images, where, model.path)
    planned = plan_outputs(images, out, np.dtype(dtype), is_one_volume(model, images, stack, choice), guard)
    masks = _masks(images, None if where is None else Path(where), [*planned])
    tell_passed_over(images, where, [(source, masks.get(source)) for source in planned], out)
    table = AreaTable(table_path(images, out, planned), model.known_classes())
    has_own_table = table.is_own(source for each in planned.values() for source in each.labels)
    if areas:
        guard.check(table.path, is_by_product=has_own_table)

    @functools.cache
    def labeller_for(steps: Shape) -> Labeller:
        return Labeller(model.for_rank(len(steps)), steps, memory)

    def update_table(report: Report) -> None:
        done = {*report.written, *report.already_there}
        labelled = {s: path for each in masks if planned[each].main in done for s, path in planned[each].labels.items()}
        if labelled and (areas or (has_own_table and report.written)):
            table.write(labelled, guard, has_own_table)

    allowed = Allowed(any_pixel_size=any_pixel_size, any_values=any_values)
    processes = functools.partial(small_images.processes_for, labeller_for(stride).sweeper, memory)
    with site_for(client) as site:
        job = _Job(model, planned, masks, labeller_for, site, choice, stride, memory, extras, allowed, guard)
        try:
            targets = {source: planned[source].main for source in masks}
            report = for_each(targets, job.run, progress, site, processes, job.foresee)
        except SomeFailed as failure:
            update_table(failure.report)
            raise
    report.unlabelled = [source for source in planned if source not in masks]
    update_table(report)
    return report
