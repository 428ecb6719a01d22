"""The Zarr group that holds one image's features: a table for chosen pixels, or a dense map."""

import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import zarr

from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.geometry import Region, Shape

FORMAT_VERSION = 1
_KEY = "patchsweep"
_CHUNK_VALUES = 1 << 20


def read_note(path: Path) -> dict[str, Any] | None:
    """What a group of ours records of its making, or None for anything else."""
    try:
        return dict(json.loads((path / "zarr.json").read_bytes())["attributes"][_KEY])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def refuse_to_replace(path: Path, overwrite: bool) -> None:
    """Of all folders, only a group of features is ever deleted."""
    if not path.is_dir():
        return files.refuse_to_replace(path, overwrite)
    if read_note(path) is None:
        raise FileError(f"{path}: is a folder that holds something other than features; choose another place")
    if not overwrite:
        raise FileError(f"{path}: different features are already there; replace them with --overwrite")


class RowFile:
    """Takes rows of float32 in any order and gives them back in order, without holding them in memory."""

    def __init__(self, file: IO[bytes], columns: int) -> None:
        self._file, self._columns = file, columns

    def __setitem__(self, numbers: np.ndarray, rows: np.ndarray) -> None:
        firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1).tolist()
        for first, stop, number in zip(firsts, [*firsts[1:], len(rows)], numbers[firsts].tolist(), strict=True):
            self._file.seek(4 * self._columns * number)
            self._file.write(rows[first:stop].data)

    def read(self, first: int, count: int) -> np.ndarray:
        """Fewer rows at the end."""
        self._file.seek(4 * self._columns * first)
        return np.frombuffer(self._file.read(4 * self._columns * count), np.float32).reshape(-1, self._columns)


class FeatureStore:
    """A new group. Its note is written last."""

    def __init__(self, path: Path) -> None:
        self._path, self._group = path, zarr.create_group(path, zarr_format=3)

    def _array(self, name: str, axes: Sequence[str], shape: Shape, chunks: Shape, dtype: Any, **options: Any) -> Any:
        needed, free = math.prod(shape) * np.dtype(dtype).itemsize, shutil.disk_usage(self._path).free
        if needed > free:
            raise OSError(f"its {name} need {needed / 1e9:,.1f} GB, but the disk has {free / 1e9:,.1f} GB free")
        chunks = tuple(max(min(side, size), 1) for side, size in zip(chunks, shape, strict=True))
        if np.dtype(dtype).kind == "f":  # these hardly compress, and are not worth a search for empty chunks
            options |= {"compressors": None, "config": {"write_empty_chunks": True}}
        return self._group.create_array(name, shape=shape, chunks=chunks, dtype=dtype, dimension_names=axes, **options)

    def map(self, name: str, channel_axis: str, shape: Shape) -> Any:
        """An empty float32 (channels, *size) array. A chunk has all the channels of a square of pixels."""
        rank = len(shape) - 1
        side = 1 << max(int(np.log2(_CHUNK_VALUES / shape[0]) / rank), 2)
        return self._array(name, (channel_axis, *"zyx"[-rank:]), shape, (shape[0], *[side] * rank), np.float32)

    def table(self, rows: int, features: int) -> Any:
        return self._array(
            "features", ("row", "feature"), (rows, features), (_CHUNK_VALUES // features, features), np.float32
        )

    @contextlib.contextmanager
    def row_files(self, count: int, columns: int) -> Iterator[list[RowFile]]:
        with contextlib.ExitStack() as stack:
            yield [RowFile(stack.enter_context(tempfile.TemporaryFile(dir=self._path)), columns) for _ in range(count)]

    def describe_rows(self, places: np.ndarray, labels: np.ndarray) -> None:
        """The coordinates, labels and index map of a table whose rows are these flat positions in `labels`."""
        size, count, step = labels.shape, len(places), _CHUNK_VALUES
        coordinates = self._array("coordinates", ("row", "axis"), (count, len(size)), (step, len(size)), np.int32)
        values = self._array("labels", ("row",), (count,), (step,), labels.dtype)
        for first in range(0, count, step):
            coordinates[first : first + step] = np.column_stack(np.unravel_index(places[first : first + step], size))
            values[first : first + step] = labels.flat[places[first : first + step]]
        side, dtype = round(step ** (1 / len(size))), np.int32 if count < 2**31 else np.int64
        index = self._array("index", "zyx"[-len(size) :], size, (side,) * len(size), dtype, fill_value=-1)
        for band in Region.of(size).tiles((side, *size[1:])):
            offset = band.start[0] * labels[0].size
            first, stop = places.searchsorted([offset, offset + band.size])
            if stop > first:
                numbers = np.full(band.size, -1, dtype)
                numbers[places[first:stop] - offset] = np.arange(first, stop)
                index[band.index] = numbers.reshape(band.shape)

    def finish(self, note: dict[str, Any]) -> None:
        self._group.attrs[_KEY] = note
