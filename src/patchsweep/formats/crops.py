"""Cut images that don't fit in memory down to the surroundings of their labels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from patchsweep.errors import ArgumentError
from patchsweep.formats import lazy
from patchsweep.formats.images import Image
from patchsweep.formats.intensities import check_fill
from patchsweep.formats.labelled import LabelledImages, count_classes, training_bytes
from patchsweep.geometry import Region, Shape, show_shape, times

_CELL_SIDES = {2: 256, 3: 64}


@dataclass(frozen=True, slots=True)
class _Cell:
    image: int
    core: Region  # holds its labels
    classes: tuple[int, ...]
    labels: int


def _cells(data: LabelledImages, side: Shape) -> Iterator[_Cell]:
    for number, target in enumerate(data.targets):
        for block in lazy.blocks(target, data.rank, side):
            values = target[block.index]
            for cell in block.tiles(side) if values.max() >= 0 else ():
                own = values[cell.relative_to(block.start).index]
                if core := Region.holding(own >= 0, cell.start):
                    counts = count_classes(own, len(data.classes))
                    yield _Cell(number, core, tuple(np.flatnonzero(counts).tolist()), int(counts.sum()))


def _in_turns(cells: Sequence[_Cell], classes: int, seed: int) -> Iterator[int]:
    """A random order in which each class gets a cell in turn, so that the rare ones keep all of theirs."""
    holders: list[list[int]] = [[] for _ in range(classes)]
    for number in np.random.default_rng(seed).permutation(len(cells)).tolist():
        for each in cells[number].classes:
            holders[each].append(number)
    turns = itertools.chain.from_iterable(itertools.zip_longest(*sorted(holders, key=len)))
    return (number for number in dict.fromkeys(turns) if number is not None)


def in_memory(
    data: LabelledImages, patch: Shape, scales: Sequence[Shape], memory: float = math.inf, seed: int = 0
) -> tuple[LabelledImages, float]:  # fmt: skip
    """The data as NumPy arrays, and the share of its labels that those hold: all, unless their crops exceed `memory`.

    A label's patch in a crop is its patch in the image, at every scale.
    """
    if all(isinstance(each, np.ndarray) for each in (*data.images, *data.targets)) or len(patch) > data.rank:
        return data, 1.0
    lifted = (1,) * (data.rank - len(patch))
    unit = lifted + tuple(math.lcm(*sizes) for sizes in zip(*scales, strict=True))
    margin = times([size // 2 for size in lifted + patch], lifted + tuple(map(max, zip(*scales, strict=True))))
    cells = [*_cells(data, tuple(max(_CELL_SIDES[data.rank], 2 * each) for each in margin))]

    def crop_of(cell: _Cell) -> Region:
        wanted = cell.core.grow(margin, margin).covered_by(unit).scaled(unit)
        return wanted.intersect(Region.of(data.targets[cell.image].shape))

    kept, used = [], 0
    for number in _in_turns(cells, len(data.classes), seed):
        cell = cells[number]
        if (used := used + training_bytes(data.images[cell.image], crop_of(cell).size, cell.labels)) > memory:
            break
        kept.append(number)
    if {each for number in kept for each in cells[number].classes} != {each for cell in cells for each in cell.classes}:
        raise ArgumentError(f"memory is too little for a crop of {show_shape(crop_of(cell).shape)} for each class")
    images, targets = [], []
    for cell in (cells[number] for number in sorted(kept)):
        crop, source = crop_of(cell), data.sources[cell.image]
        images.append(np.array(data.images[cell.image][crop.index], order="C"))
        check_fill(Image(images[-1], source.name, is_all_data=source.is_all_data))
        targets.append(np.full(crop.shape, -1, np.int16))
        targets[-1][cell.core.relative_to(crop.start).index] = data.targets[cell.image][cell.core.index]
    share = sum(cells[number].labels for number in kept) / sum(cell.labels for cell in cells)
    return replace(data, images=images, targets=targets, are_whole=False), share
