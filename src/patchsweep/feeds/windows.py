"""Windows of labelled images around chosen pixels, in any of their flips and transpositions."""

import itertools
from collections.abc import Sequence

import numpy as np

from patchsweep.errors import ArgumentError
from patchsweep.formats.labelled import LabelledImages
from patchsweep.geometry import Shape
from patchsweep.kernels.patches import cut_windows
from patchsweep.preprocess import Convert, Preprocess, box_average
from patchsweep.sweep import per_pixel

AUGMENTATIONS = ("all", "mirror", "none")


def augmentation(augment: str | bool) -> str:
    name = {True: "all", False: "none"}[augment] if isinstance(augment, bool) else augment
    if name not in AUGMENTATIONS:
        raise ArgumentError(f"augment={augment!r} must be one of {', '.join(AUGMENTATIONS)}")
    return name


def symmetries(augment: str | bool, rank: int, transposes: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """(axes, signs), a row for each way to lay a window on an image. Only y and x trade places: z is often coarser."""
    name, straight = augmentation(augment), tuple(range(rank))
    orders = (
        [straight, (*straight[:-2], *straight[:-3:-1])] if name == "all" and rank > 1 and transposes else [straight]
    )
    flipped = {"all": rank, "mirror": 1, "none": 0}[name]
    flips = itertools.product(*[(1,)] * (rank - flipped), *[(1, -1)] * flipped)
    axes, signs = zip(*itertools.product(orders, flips), strict=True)
    return np.array(axes), np.array(signs)


class Windows:
    """Cuts windows out of (C, *S) arrays that have the same channels."""

    def __init__(self, arrays: Sequence[np.ndarray], out_dtype: type, reflect: bool) -> None:
        dtype = np.result_type(*(array.dtype for array in arrays)).newbyteorder("=")
        self._like = np.empty(0, np.float32 if dtype == np.float16 else dtype)
        self._arrays = [np.ascontiguousarray(array, self._like.dtype) for array in arrays]
        self._out_dtype, self._reflect = out_dtype, reflect
        self._table = np.array([(a.ctypes.data, *(1,) * (4 - a.ndim), *a.shape[1:]) for a in self._arrays])

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Windows, (self._arrays, self._out_dtype, self._reflect)  # a copy's arrays have other addresses

    def cut(self, pixels: np.ndarray, axes: np.ndarray, signs: np.ndarray, size: Shape, at: np.ndarray) -> np.ndarray:
        """(B, C, *size). Each row of `pixels` is (image, *position), and that pixel lands at `at` in its window."""
        count, lifted = len(pixels), 3 - len(size)
        corners = np.zeros((count, 3), np.int64)
        corners[:, lifted:] = pixels[:, 1:]
        corners[np.arange(count)[:, None], axes + lifted] -= signs * at
        all_axes, all_signs = np.tile(np.arange(3), (count, 1)), np.ones((count, 3), np.int64)
        all_axes[:, lifted:], all_signs[:, lifted:] = axes + lifted, signs
        out: np.ndarray = np.empty((count, len(self._arrays[0]), *(1,) * lifted, *size), self._out_dtype)
        chosen = np.ascontiguousarray(pixels[:, 0])
        cut_windows(self._table, self._like, chosen, corners, all_axes, all_signs, self._reflect, out)
        return out.reshape(count, -1, *size)


class Pyramid:
    """Cuts preprocessed windows out of each box-averaged scale of some images."""

    def __init__(self, data: LabelledImages, scales: Sequence[Shape], preprocess: Convert | None) -> None:
        self.scales = scales
        self._levels = [
            Windows([box_average(image, scale) for image in data.images], np.float32, reflect=True) for scale in scales
        ]
        self._converts = [per_pixel.checked(preprocess)] * len(scales)
        if isinstance(preprocess, Preprocess):
            preprocess.check_scales(len(scales))
            self._converts = [preprocess.with_peak(data.peak).for_scale(number) for number in range(len(scales))]

    def cut(
        self, level: int, pixels: np.ndarray, axes: np.ndarray, signs: np.ndarray, size: Shape, at: np.ndarray
    ) -> np.ndarray:
        """As `Windows.cut`, around the pixels of this scale that hold the given ones."""
        windows = self._levels[level].cut(pixels // (1, *self.scales[level]), axes, signs, size, at)
        convert = self._converts[level]
        return np.asarray(convert(windows.swapaxes(0, 1)), np.float32).swapaxes(0, 1) if convert else windows


class LabelledPixels:
    """Every labelled pixel of some class maps, numbered class by class."""

    def __init__(self, targets: Sequence[np.ndarray], classes: int) -> None:
        self._shapes = np.array([target.shape for target in targets])
        self._image_starts = np.cumsum([0, *(target.size for target in targets)])
        narrow = np.min_scalar_type(self._image_starts[-1])
        parts: list[list[np.ndarray]] = [[] for _ in range(classes)]
        for target, start in zip(targets, self._image_starts, strict=False):
            places = np.flatnonzero(target >= 0)
            found = target.reshape(-1)[places]
            ordered = (places[found.argsort(kind="stable")] + start).astype(narrow)
            for part, own in zip(
                parts, np.split(ordered, np.bincount(found, minlength=classes).cumsum()), strict=False
            ):
                part.append(own)
        self.counts = np.array([sum(map(len, part)) for part in parts])
        self.starts = self.counts.cumsum() - self.counts
        self._places = np.concatenate([own for part in parts for own in part])

    def locate(self, numbers: np.ndarray) -> np.ndarray:
        """A row of (image, *position) for each pixel number."""
        places = self._places[numbers].astype(np.int64)
        images = np.searchsorted(self._image_starts, places, "right") - 1
        places -= self._image_starts[images]
        columns: list[np.ndarray] = []
        for sizes in self._shapes[images].T[::-1]:
            places, column = np.divmod(places, sizes)
            columns.insert(0, column)
        return np.column_stack([images, *columns])
