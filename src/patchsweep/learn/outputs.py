"""Where the results of `predict` go."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import files, writers


@dataclass(frozen=True)
class Outputs:
    """One file's. A folder of slices may have a label file for each."""

    labels: dict[Path, Path]  # by the source that each covers
    previews: dict[str, Path]  # of the labels, and of the uncertainty
    extras: dict[str, Path]

    @property
    def main(self) -> Path:
        return next(iter(self.labels.values()))

    def paths(self) -> list[Path]:
        """The labels come last, so that they are there only if the rest is."""
        return [*self.previews.values(), *self.extras.values(), *self.labels.values()]


def plan_outputs(
    images: Path, out: Path, dtype: np.dtype, is_volume: bool, extras: Sequence[str]
) -> dict[Path, Outputs]:
    sources = files.list_images(images)
    is_named = files.suffix(out) in files.IMAGE_SUFFIXES if is_volume else not files.is_folder(images)
    named = {source: out / (files.stem(source) + writers.output_ending(source, dtype)) for source in sources}
    if is_named and (not out.is_dir() or files.suffix(out) == ".zarr"):
        groups = {images: ({images: out}, out.parent, files.stem(out))}
    elif is_volume:
        groups = {images: (named, out, images.resolve().name)}
    else:
        groups = {source: ({source: path}, out, files.stem(path)) for source, path in named.items()}
    whole, around = functools.cache(Path.resolve), {images.resolve(), *images.resolve().parents}

    def resolved(path: Path) -> Path:
        return path.resolve() if path.name in ("", "..") or path.is_symlink() else whole(path.parent) / path.name

    planned, inputs = {}, {*map(resolved, sources)}
    for source, (labels, folder, name) in groups.items():
        ending = writers.ending(labels[source]) if source in labels else ".tif"
        endings = {"probabilities": ".tif" if ending in (".png", ".tiff") else ending, "uncertainty": ending}
        previews = {"labels": f"{name}.png"} | (
            {"uncertainty": f"{name}.uncertainty.png"} if "uncertainty" in extras else {}
        )
        planned[source] = Outputs(
            labels,
            {what: folder / "previews" / file for what, file in previews.items()},
            {extra: folder / extra / (name + endings[extra]) for extra in extras},
        )
        for covered, path in labels.items():
            writers.check_format(path, dtype, files.is_folder(covered))
        paths = [*map(resolved, planned[source].paths())]
        joins_the_input = whole(folder) == whole(images) or not inputs.isdisjoint(paths[0].parents)
        if joins_the_input or not inputs.isdisjoint(paths) or any(path in around for path in paths):
            raise FileError(f"{out}: the outputs would replace or mix with the images; choose another place")
    return planned
