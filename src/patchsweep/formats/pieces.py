"""A temporary array on disk: a file for each block, in small pieces, so that it reads back quickly in any order."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

from patchsweep.formats import atomic
from patchsweep.formats.lazy import Lazy
from patchsweep.geometry import Region, Shape, shrunk

_WIDEST, _PIECE_VALUES = 2048, 1 << 16


@dataclass(frozen=True)
class Pieces:
    """A file starts with its pieces' offsets. An empty one stands for a block that is all `fill`."""

    stem: Path
    shape: Shape
    dtype: Any
    block: Shape  # along the last axes; the others are whole
    fill: float = 0

    @property
    def _piece(self) -> Shape:
        width = min(self.block[-1], self.shape[-1], _WIDEST)
        return (*[1] * (len(self.shape) - 2), _PIECE_VALUES // width, width)

    @property
    def _is_packed(self) -> bool:
        return np.dtype(self.dtype).kind != "f"  # floats hardly shrink

    def _file(self, block: Region) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{'-'.join(map(str, block.start[-len(self.block) :]))}")

    def put(self, block: Region, values: np.ndarray | None) -> Path:
        partial = atomic.partial_of(self._file(block))  # on a cluster, two workers may be given the same block
        with partial.open("wb") as file:
            if values is not None:
                offsets = [file.seek(8 * (math.prod(shrunk(values.shape, self._piece)) + 1))]
                for piece in Region.of(values.shape).tiles(self._piece):
                    content = np.ascontiguousarray(values[piece.index], self.dtype).tobytes()
                    offsets.append(
                        offsets[-1] + file.write(imagecodecs.zstd_encode(content, 1) if self._is_packed else content)
                    )
                file.seek(0)
                file.write(np.array(offsets, "<u8").data)
        return partial.replace(self._file(block))

    def _read_block(self, block: Region, wanted: Region, out: np.ndarray) -> None:
        """`wanted` is relative to the block."""
        side, whole = self._piece, Region.of(block.shape)
        with self._file(block).open("rb") as file:
            offsets = np.frombuffer(file.read(8 * (math.prod(grid := shrunk(block.shape, side)) + 1)), "<u8").tolist()
            if not offsets:
                return out.fill(self.fill)
            for place in np.ndindex((places := wanted.covered_by(side)).shape):
                index = Region.of([1] * len(side), np.add(place, places.start).tolist())
                piece, number = index.scaled(side).intersect(whole), np.ravel_multi_index(index.start, grid)
                file.seek(offsets[number])
                content, part = file.read(offsets[number + 1] - offsets[number]), piece.intersect(wanted)
                values = np.frombuffer(imagecodecs.zstd_decode(content) if self._is_packed else content, self.dtype)
                out[part.relative_to(wanted.start).index] = values.reshape(piece.shape)[
                    part.relative_to(piece.start).index
                ]

    def array(self) -> Lazy:
        side, whole = self.shape[: -len(self.block)] + self.block, Region.of(self.shape)

        def read(region: Region) -> np.ndarray:
            out = np.empty(region.shape, self.dtype)
            for part in region.tiles(side, aligned=True):
                block = part.covered_by(side).scaled(side).intersect(whole)
                self._read_block(block, part.relative_to(block.start), out[part.relative_to(region.start).index])
            return out

        return Lazy(self.shape, self.dtype, read, self._piece)
