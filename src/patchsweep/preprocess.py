"""Normalisation of pixel values, shared by training, sweeping and the feeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from patchsweep.errors import ArgumentError

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Normalise:
    """(value - mean) / std for each channel. With `fill`, NaN and infinities become the mean.

    >>> Normalise([10], [2])(np.array([[8, 14]])).tolist()
    [[-1.0, 2.0]]
    """

    mean: Sequence[float]
    std: Sequence[float]
    fill: bool = False

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.std) or not np.isfinite([self.mean, self.std]).all() or min(self.std) <= 0:
            raise ArgumentError(f"mean={self.mean} and std={self.std} need one finite value a channel, and std > 0")

    @classmethod
    def fit(cls, images: Iterable[np.ndarray], fill: bool = False) -> Self:
        """Measure the finite values of (C, *S) images. A constant channel gets std 1."""
        rows = []
        for image in images:
            pixels = image.reshape(len(image), -1)
            for part in np.array_split(pixels, 1 + pixels.size // _CHUNK, axis=1):
                chunk = part.astype(np.float64)
                finite = np.isfinite(chunk)
                count = finite.sum(1)
                mean = chunk.sum(1, where=finite) / np.maximum(count, 1)
                rows.append((count, mean, np.square(chunk - mean[:, None]).sum(1, where=finite)))
        counts, means, squares = np.array(rows).swapaxes(0, 1)
        total = np.maximum(counts.sum(0), 1)
        mean = (counts * means).sum(0) / total
        std = np.sqrt((squares + counts * (means - mean) ** 2).sum(0) / total)
        return cls(mean.tolist(), np.where(std > 1e-7 * abs(mean), std, 1).tolist(), fill)

    def __call__(self, pixels: np.ndarray, axis: int = 0) -> np.ndarray:
        """A new float32 array. The channels lie along `axis`."""
        if pixels.shape[axis] != len(self.mean):
            raise ArgumentError(f"preprocess is for {len(self.mean)} channels, but the image has {pixels.shape[axis]}")
        shape = (-1,) + (1,) * (pixels.ndim - axis - 1)
        result = (pixels - np.array(self.mean, np.float32).reshape(shape)).astype(np.float32, copy=False)
        result /= np.array(self.std, np.float32).reshape(shape)
        if self.fill and pixels.dtype.kind == "f":
            result[~np.isfinite(result)] = 0
        return result
