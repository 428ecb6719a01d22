"""Compute the features of all pixels, block by block, into a Zarr array."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.formats import lazy
from patchsweep.formats.labelled import missing
from patchsweep.formats.lazy import Array
from patchsweep.formats.stage import Stage
from patchsweep.geometry import Region, Shape, plus, times
from patchsweep.learn.feature_picture import SAMPLE_ROWS, FeaturePicture
from patchsweep.sweep.blocks import Advance, Cut, Work
from patchsweep.sweep.sweeper import Sweeper


@dataclass(frozen=True)
class FeatureMap:
    """For a `region` of the thinned output. Its blocks count from that region's corner, and own whole chunks."""

    pixels: Array
    region: Region
    stride: Shape
    array: Any
    cut: Cut
    stage: Stage

    def _placed(self, block: Region) -> Region:
        return Region.of(block.shape, plus(block.start, self.region.start))

    def _sample_file(self, block: Region) -> Path:
        return self.stage.file(block, "sample")

    def _read(self, sweeper: Sweeper, block: Region) -> Array:
        return sweeper.read(self.pixels, self._placed(block))

    def _compute(self, sweeper: Sweeper, block: Region, pixels: Array, advance: Advance) -> np.ndarray:
        values = sweeper.block(pixels, self._placed(block), self.cut, advance)
        if pixels.dtype.kind == "f":
            values[:, missing(lazy.thinned(pixels, self._placed(block), self.stride)[...])] = np.nan
        return values

    def _write(self, block: Region, values: np.ndarray) -> None:
        self.array[block.index] = values
        drawn = np.random.default_rng(0).integers(block.size, size=SAMPLE_ROWS * block.size // self.region.size + 1)
        self._sample_file(block).write_bytes(values.reshape(len(values), -1)[:, drawn].T.tobytes())
        chunks = block.covered_by(self.array.chunks[1:]).tiles((1,) * len(self.stride))
        folder = self.array.store.root / self.array.path
        stored = [folder / self.array.metadata.encode_chunk_key((0, *each.start)) for each in chunks]
        self.stage.finish(block, [self._sample_file(block), *stored])

    def work(self) -> Work:
        return Work(self._read, self._compute, self._write)

    def picture(self) -> FeaturePicture:
        sample = np.concatenate([np.fromfile(self._sample_file(block), np.float32) for block in self.cut])
        picture = FeaturePicture(
            lazy.thinned(self.pixels, self.region, self.stride), sample.reshape(-1, self.array.shape[0])
        )
        step = (picture.step,) * len(self.stride)
        for block in Region.of(self.region.shape).tiles(times(self.array.chunks[1:], step)):
            if picture.shows(places := block.thinned(step)):
                picture.paint(places.index[1:], self.array[(..., *map(slice, block.start, block.stop, step))])
        return picture
