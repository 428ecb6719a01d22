"""Compute one image's features into a store: at its labelled pixels, or at all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats.feature_store import FeatureStore
from patchsweep.formats.labelled import missing
from patchsweep.geometry import Region, Shape, every, times
from patchsweep.learn.feature_picture import SAMPLE_ROWS, FeaturePicture
from patchsweep.learn.model import Model
from patchsweep.preprocess import type_peak
from patchsweep.sweep.reader import Reader
from patchsweep.sweep.sparse import Chosen
from patchsweep.sweep.sweeper import Progress, Sweeper


@dataclass(frozen=True)
class FeatureWriter:
    """The model, its sweeper and the stride have the rank of the images."""

    model: Model
    sweeper: Sweeper
    stride: Shape
    inside: bool

    def wanted(self, size: Shape, source: Path) -> Region:
        """The part of the thinned output to compute."""
        region, margins = Region.of(size), Region.of((0,) * len(size)).under_patches(self.model.patch)
        for scale in self.model.scales if self.inside else ():
            small = Region.of(size).thinned(scale).grow(margins.start, [-after for after in margins.stop])
            region = region.intersect(small.scaled(scale))
        if not region.thinned(self.stride).size:
            raise FileError(f"{source}: is too small to have a pixel whose patches lie inside it")
        return region.thinned(self.stride)

    def write_table(
        self,
        store: FeatureStore,
        pixels: np.ndarray,
        codes: np.ndarray,
        unlabelled: Sequence[int],
        region: Region,
        progress: Progress,
    ) -> tuple[int, FeaturePicture]:
        size, features = pixels.shape[1:], self.sweeper.output_shape(pixels.shape)[0]
        where = np.zeros(size, bool)
        where[every(self.stride)][region.index] = True
        for code in unlabelled:
            where &= codes != code
        chosen = Chosen(np.flatnonzero(where), size)
        table = store.table(len(chosen), features)
        store.describe_rows(chosen.places, codes)
        # Boxes finish in any order, and scale after scale. A file for each scale puts their rows in order.
        with store.row_files(len(self.model.scales), features // len(self.model.scales)) as scales:
            self.sweeper.fill_rows(
                pixels, chosen, lambda columns: scales[columns.start * len(scales) // features], progress
            )

            def read(first: int, count: int) -> np.ndarray:
                return np.hstack([scale.read(first, count) for scale in scales])

            sample = [read(row, 1) for row in range(0, len(chosen), len(chosen) // SAMPLE_ROWS + 1)]
            through = np.unravel_index(chosen.places[len(chosen) // 2], size) if len(chosen) else None
            picture = FeaturePicture(pixels, np.vstack([*sample, read(0, 0)]), through)
            for first in range(0, len(chosen), table.chunks[0]):
                values = read(first, table.chunks[0])
                places = chosen.places[first : first + len(values)]
                values[missing(pixels.reshape(len(pixels), -1)[:, places])] = np.nan
                table[first : first + len(values), :] = values
                picture.paint(tuple(axis // picture.step for axis in np.unravel_index(places, size)), values.T)
        return len(chosen), picture

    def write_map(self, store: FeatureStore, pixels: np.ndarray, region: Region, progress: Progress) -> FeaturePicture:
        features, thinned = self.sweeper.output_shape(pixels.shape)[0], pixels[every(self.stride)]
        dense = store.map("features", "feature", (features, *region.shape))
        rng, done, sample = np.random.default_rng(0), 0, []
        for tile, values in self.sweeper.tiles(pixels, [region]):
            values[:, missing(thinned[tile.index])] = np.nan
            dense[tile.relative_to(region.start).index] = values
            drawn = rng.integers(tile.size, size=SAMPLE_ROWS * tile.size // region.size + 1)
            sample.append(values.reshape(features, -1)[:, drawn].T)
            progress(done := done + tile.size, region.size)
        picture = FeaturePicture(thinned[region.index], np.vstack(sample))
        step = (picture.step,) * len(region.shape)
        for block in Region.of(region.shape).tiles(times(dense.chunks[1:], step)):
            if picture.shows(places := block.thinned(step)):
                picture.paint(places.index[1:], dense[(..., *map(slice, block.start, block.stop, step))])
        return picture

    def write_preprocessed(self, store: FeatureStore, pixels: np.ndarray) -> None:
        """The channels come before the recipe repeats them."""
        plain = replace(self.model.preprocess, recipe=None).with_peak(type_peak(pixels.dtype))
        for number, scale in enumerate(self.model.scales):
            reader = Reader(pixels, scale, "reflect", plain.for_scale(number))
            small = Region.of(pixels.shape[1:]).thinned(scale)
            array = store.map(f"preprocessed/{number}", "channel", (plain.channels_from(len(pixels)), *small.shape))
            for band in small.tiles((array.chunks[1], *small.shape[1:])):
                array[band.index] = reader.region(band)
