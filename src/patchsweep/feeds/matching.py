"""Choose and label regions among candidate boxes. Boxes are rows of x1, y1, x2, y2."""

from dataclasses import dataclass

import numpy as np

from patchsweep.errors import ArgumentError

_JITTER, _SMALLEST_SHARE = 0.2, 0.04  # of a true box's size, and of the image's for a random box


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def overlaps(regions: np.ndarray, boxes: np.ndarray, are_crowds: bool = False) -> np.ndarray:
    """(regions, boxes) of intersection over union or, for crowds, over the region's own area."""
    width, height = (
        (np.minimum.outer(regions[:, at + 2], boxes[:, at + 2]) - np.maximum.outer(regions[:, at], boxes[:, at])).clip(
            0
        )
        for at in (0, 1)
    )
    common, own = width * height, _areas(regions)[:, None]
    return common / (own if are_crowds else own + _areas(boxes) - common)


def regression_targets(regions: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """dx, dy, dw, dh: the middle's shift over the region's size, and the logarithm of the sizes' ratio."""
    size, wanted = (each[:, 2:] - each[:, :2] for each in (regions, boxes))
    return np.hstack([(boxes[:, :2] + wanted / 2 - regions[:, :2] - size / 2) / size, np.log(wanted / size)])


def made_up_boxes(boxes: np.ndarray, size: tuple[int, int], count: int, rng: np.random.Generator) -> np.ndarray:
    """So many jittered true boxes, and as many at random places: half with a true box's size, and half with any."""
    whole = np.array(size[::-1], float)
    sizes = whole * _SMALLEST_SHARE ** (rng.random((count, 1)) + rng.normal(0, 0.1, (count, 2))).clip(0, 1)
    picked = boxes[rng.integers(len(boxes), size=count)] if len(boxes) else boxes
    own = picked[:, 2:] - picked[:, :2]
    sizes[: len(own) // 2] = own[: len(own) // 2]
    corners = rng.random((count, 2)) * (whole - sizes)
    jittered = picked + rng.normal(0, _JITTER, picked.shape) * np.tile(own, 2)
    return np.vstack([jittered, np.hstack([corners, corners + sizes])])


@dataclass(frozen=True)
class Sampler:
    foreground: float  # the largest share
    foreground_iou: float
    background_iou: tuple[float, float]

    def __post_init__(self) -> None:
        if not 0 <= self.foreground <= 1:
            raise ArgumentError(f"foreground={self.foreground!r} must be from 0 to 1")
        bounds = self.background_iou
        if np.shape(bounds) != (2,) or not 0 <= bounds[0] < bounds[1] <= self.foreground_iou <= 1:
            raise ArgumentError(
                f"background_iou={bounds!r} must be a range from 0 to at most foreground_iou={self.foreground_iou!r}"
            )

    def sample(
        self, candidates: np.ndarray, boxes: np.ndarray, difficult: np.ndarray, crowds: np.ndarray, count: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
        """The numbers of the chosen candidates, and each one's box, or -1 for the background.

        Background fills a shortfall of foreground. If it is short too, there are fewer than `count`.
        """
        table = overlaps(candidates, boxes)
        best, matches = table.max(1, initial=0), table.argmax(1) if len(boxes) else np.zeros(len(table), int)
        doubt = overlaps(candidates, np.vstack([difficult, crowds])).max(1, initial=0)
        in_a_crowd = overlaps(candidates, crowds, are_crowds=True).max(1, initial=0) >= self.background_iou[1]
        is_background = (best >= self.background_iou[0]) & (np.maximum(best, doubt) < self.background_iou[1])
        front = rng.permutation(np.flatnonzero((best >= self.foreground_iou) & (best >= doubt)))
        front = front[: round(count * self.foreground)]
        back = rng.permutation(np.flatnonzero(is_background & ~in_a_crowd))[: count - len(front)]
        return np.concatenate([front, back]), np.concatenate([matches[front], np.full(len(back), -1)])
