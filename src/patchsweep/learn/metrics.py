"""Score predicted labels against known ones."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from patchsweep.formats import lazy
from patchsweep.formats.classes import Classes, Names
from patchsweep.formats.images import check_room
from patchsweep.formats.label_checks import check_palettes
from patchsweep.formats.labels import Labels, in_one_coding
from patchsweep.formats.pairs import open_pairs, pick_labels
from patchsweep.formats.readers.choice import Choice, Reading
from patchsweep.memory import DEFAULT_MEMORY, parse_memory


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """(classes, classes + 1) counts from class indices. Truth of -1 is left out; the last column predicts -1."""
    known = truth >= 0
    cells = truth[known].astype(np.int32) * (classes + 1) + predicted[known].astype(np.int32) % (classes + 1)
    return np.bincount(cells, minlength=classes * (classes + 1)).reshape(classes, -1)


@dataclass(frozen=True)
class Score:
    """`counts[i, j]` pixels of class `i` were predicted as class `j`. The last column is for any other value."""

    classes: Classes
    counts: np.ndarray

    @property
    def confusion(self) -> np.ndarray:
        return self.counts[:, :-1]

    @property
    def pixels(self) -> int:
        return int(self.counts.sum())

    @property
    def iou(self) -> dict[str, float]:
        """Intersection over union, for each class that the truth holds."""
        right, true, predicted = self.counts.diagonal(), self.counts.sum(1), self.confusion.sum(0)
        return {self.classes.names[i]: float(right[i] / (true[i] + predicted[i] - right[i])) for i in true.nonzero()[0]}

    @property
    def mean_iou(self) -> float:
        return float(np.mean(list(self.iou.values())))

    @property
    def pixel_error(self) -> float:
        return 1 - int(self.counts.trace()) / self.pixels

    def as_dict(self) -> dict[str, Any]:
        classes = self.classes
        return {
            "mean_iou": self.mean_iou,
            "pixel_error": self.pixel_error,
            "pixels": self.pixels,
            "classes": list(classes.names),
            "values": [*map(classes.show_value, range(len(classes)))] if classes.is_colour else list(classes.values),
            "iou": self.iou,
            "confusion": self.confusion.tolist(),
            "predicted_other": self.counts[:, -1].tolist(),
        }


def evaluate(
    predictions: Any,
    scribbles: Any = None,
    *,
    masks: Any = None,
    ignore: Any = None,
    classes: Names = None,
    levels: int | None = None,
    stack: bool = False,
    memory: int | str | None = None,
    **reading: Unpack[Reading],
) -> Score:
    """Score predictions on the labelled pixels, all images pooled. Both are files, folders, arrays or lists.

    With `levels`, both are read as grey levels. `stack`, `memory` and `reading` are as in `train`.

    >>> evaluate(np.array([[1, 1, 2, 2]]), scribbles=np.array([[1, 2, 2, 0]])).iou
    {'1': 0.5, '2': 0.5}
    """
    matched = open_pairs(
        predictions, pick_labels(scribbles, masks), "prediction", stack, Choice(**reading), classes, True
    )
    opened = [image for pair in matched for both in zip(pair.parts(), pair.labels, strict=True) for image in both]
    memory = parse_memory(memory)
    for image in opened:
        check_room(image, memory)
    if (
        sum(image.pixels.nbytes + 4 * image.pixels.size // len(image.pixels) for image in opened)
        < (memory or DEFAULT_MEMORY) // 4
    ):
        opened = [image.loaded() for image in opened]  # and so decoded only once
    coded = in_one_coding([Labels.read(each, levels) for each in opened])
    check_palettes(coded)
    found = Classes.find(coded[1::2], masks is None, ignore, classes)
    counts = np.zeros((len(found), len(found) + 1), np.int64)
    for truth, guess in zip(coded[1::2], coded[::2], strict=True):
        for block in lazy.blocks(truth.codes, truth.image.rank):
            if (known := found.indices(truth.codes[block.index])).max() >= 0:
                counts += confusion(known, found.indices(guess.codes[block.index]), len(found))
    return Score(found, counts)
