"""Copy features that were computed on a turned volume into its file's own order of voxels."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.formats import lazy
from patchsweep.formats.feature_store import FeatureStore
from patchsweep.formats.lazy import Array
from patchsweep.formats.turns import Turn
from patchsweep.geometry import Region


def _copy(values: Array, array: Any) -> None:
    def put(block: Region, part: np.ndarray) -> None:
        array[block.index] = part

    lazy.copy(values, lazy.blocks(values, values.ndim, array.chunks), put)


def map_turned_back(features: Any, turn: Turn, store: FeatureStore) -> Any:
    values = turn.back.of(lazy.as_lazy(features))
    _copy(values, array := store.map("features", "feature", values.shape))
    return array


def table_turned_back(source: FeatureStore, turn: Turn, store: FeatureStore, scratch: Path) -> None:
    """The rows pass through a plain file in `scratch`, since their new order would read each chunk many times."""
    features, coordinates, labels, index = map(source.array, ("features", "coordinates", "labels", "index"))
    points = turn.back.points(coordinates[...], [side - 1 for side in index.shape])
    order, size = np.lexsort(points.T[::-1]), turn.back.sizes(index.shape)
    new_features, new_coordinates, new_labels, new_index = store.table(
        len(order), features.shape[1], size, labels.dtype
    )
    if not len(order):
        return
    new_coordinates[...], new_labels[...] = points[order], labels[...][order]
    renumbered = functools.partial(np.take, np.append(order.argsort(), -1).astype(new_index.dtype))
    _copy(lazy.mapped(renumbered, len(size), turn.back.of(lazy.as_lazy(index))), new_index)
    starts, step = range(0, len(order), features.chunks[0]), features.chunks[0]
    with (scratch / "rows").open("wb") as file:
        file.writelines(features[start : start + step].data for start in starts)
    for start in starts:
        rows = np.memmap(scratch / "rows", np.float32, "r", shape=features.shape)  # anew, since mapped pages count
        new_features[start : start + step] = rows[order[start : start + step]]
