"""The Zarr group that holds one image's features: a table for chosen pixels, or a dense map."""

import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from patchsweep.formats import atomic
from patchsweep.formats.ownership import NOTE
from patchsweep.formats.placement import Placement
from patchsweep.formats.writers.zarrs import multiscales
from patchsweep.geometry import Shape

FORMAT_VERSION = 1
_CHUNK_VALUES = 1 << 20


def read_note(path: Path) -> dict[str, Any] | None:
    """What a group of ours records of its making, or None for anything else."""
    try:
        return dict(json.loads((path / "zarr.json").read_bytes())["attributes"][NOTE])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def map_chunk(shape: Shape) -> Shape:
    """For a (channels, *size) array: all the channels of a square of pixels."""
    side = 1 << max(int(np.log2(_CHUNK_VALUES / shape[0]) / (len(shape) - 1)), 2)
    return (shape[0], *(min(side, size) for size in shape[1:]))


class FeatureStore:
    """A group that is being made, perhaps by an earlier run too. Its note is written last."""

    def __init__(self, path: Path) -> None:
        self.path, self._group = path, zarr.open_group(path, mode="a", zarr_format=3)

    def check_room(self, name: str, values: int) -> None:
        """For an array of so many floats, of which an earlier run may have written some."""
        free = shutil.disk_usage(self.path).free + sum(file.stat().st_size for file in (self.path / name).rglob("*"))
        if 4 * values > free:
            raise OSError(f"its {name} need {4 * values / 1e9:,.1f} GB, but the disk has {free / 1e9:,.1f} GB free")

    def _array(self, name: str, axes: Sequence[str], shape: Shape, chunks: Shape, dtype: Any, **options: Any) -> Any:
        chunks = tuple(max(min(side, size), 1) for side, size in zip(chunks, shape, strict=True))
        if np.dtype(dtype).kind == "f":  # these hardly compress, and are not worth a search for empty chunks
            options |= {"compressors": None, "config": {"write_empty_chunks": True}}
            self.check_room(name, math.prod(shape))
        atomic.remove(self.path / name / "zarr.json")  # its chunks stay
        return self._group.create_array(name, shape=shape, chunks=chunks, dtype=dtype, dimension_names=axes, **options)

    def array(self, name: str) -> Any:
        return self._group[name]

    def map(self, name: str, channel_axis: str, shape: Shape) -> Any:
        """A float32 (channels, *size) array."""
        return self._array(name, (channel_axis, *"zyx"[1 - len(shape) :]), shape, map_chunk(shape), np.float32)

    def table(self, rows: int, features: int, size: Shape, label_type: np.dtype) -> tuple[Any, Any, Any, Any]:
        """The arrays of features, coordinates and labels, and the index map."""
        step, rank = _CHUNK_VALUES, len(size)
        side, number_type = round(step ** (1 / rank)), np.int32 if rows < 2**31 else np.int64
        return (
            self._array("features", ("row", "feature"), (rows, features), (step // features, features), np.float32),
            self._array("coordinates", ("row", "axis"), (rows, rank), (step, rank), np.int32),
            self._array("labels", ("row",), (rows,), (step,), label_type),
            self._array("index", "zyx"[-rank:], size, (side,) * rank, number_type, fill_value=-1),
        )

    def finish(self, note: dict[str, Any], placement: Placement, rank: int, is_map: bool) -> None:
        """A map is an OME-Zarr image too."""
        for leftover in self.path.rglob("*.partial"):  # Zarr's own, from a run that was killed
            atomic.remove(leftover)
        if is_map:
            scales = multiscales(("feature", *"zyx"[-rank:]), {"features": placement})
            self._group.attrs["ome"] = {"version": "0.5", "multiscales": [scales]}
        self._group.attrs[NOTE] = note | placement.described(rank)
