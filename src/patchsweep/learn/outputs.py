"""Where the results of `predict` go."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchsweep.formats import files, writers
from patchsweep.formats.guard import Guard

EXTRAS = ("probabilities", "uncertainty")


@dataclass(frozen=True)
class Outputs:
    """The results of one file, or of a folder of slices, which may have a label file for each."""

    labels: dict[Path, Path]  # by the source that each covers
    folder: Path
    name: str

    @property
    def main(self) -> Path:
        return next(iter(self.labels.values()))

    def previews(self, extras: Sequence[str]) -> dict[str, Path]:
        """Of the labels, and of the uncertainty."""
        endings = {"labels": ".png"} | ({"uncertainty": ".uncertainty.png"} if "uncertainty" in extras else {})
        return {what: self.folder / "previews" / (self.name + ending) for what, ending in endings.items()}

    def extra(self, what: str) -> Path:
        is_one_file = len(self.labels) == 1 and files.stem(self.main) == self.name
        ending = writers.ending(self.main) if is_one_file else ".tif"
        ending = ".tif" if what == "probabilities" and ending in (".png", ".tiff") else ending
        return self.folder / what / (self.name + ending)

    def paths(self, extras: Sequence[str]) -> list[Path]:
        """The labels come last, so that they are there only if the rest is."""
        return [*self.previews(extras).values(), *map(self.extra, extras), *self.labels.values()]


def plan_outputs(images: Path, out: Path, dtype: np.dtype, is_volume: bool, guard: Guard) -> dict[Path, Outputs]:
    """Each source's outputs. It raises for what would stop them all."""
    sources = files.list_images(images) if is_volume else files.list_files(images)
    is_named = files.suffix(out) in files.IMAGE_SUFFIXES if is_volume else not files.is_folder(images)
    if is_named and (not out.is_dir() or files.suffix(out) == ".zarr"):
        writers.check_format(out, dtype, is_volume)
        guard.check_place(out)
        return {images: Outputs({images: out}, out.parent, files.stem(out))}
    guard.check_folder(out, sources)
    named = {source: out / (files.stem(source) + writers.output_ending(source, dtype)) for source in sources}
    if is_volume:
        return {images: Outputs(named, out, images.resolve().name)}
    return {source: Outputs({source: path}, out, files.stem(path)) for source, path in named.items()}


def table_path(images: Path, out: Path, planned: dict[Path, Outputs]) -> Path:
    """Where the areas go: beside one file's labels under their name, or else into the folder."""
    if images not in planned or not (one := planned[images].labels.get(images)):
        return out / "areas.csv"
    return one.with_name(f"{one.name.removesuffix('.gz').rpartition('.')[0]}.areas.csv")
