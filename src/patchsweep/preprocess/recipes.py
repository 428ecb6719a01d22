"""Two classic ways to prepare small colour pictures, each of which looks at a whole picture."""

import functools

import numpy as np

from patchsweep.preprocess import COLOURS

_TAPS, _SIGMA, _LEAST_CONTRAST = 7, 1.75, 1e-4
_BITS = 14  # of OpenCV's fixed-point colour weights
_LUMA, _CHROMA = (4899, 9617, 1868), {0: 11682, 2: 9241}  # the weights of R, G and B, and of R - Y and B - Y


def yuv(rgb: np.ndarray) -> np.ndarray:
    """(N, 3, y, x) in float64, on the scale of the values."""
    return (COLOURS["yuv"][1] @ rgb.reshape(len(rgb), 3, -1).astype(float)).reshape(rgb.shape)


@functools.lru_cache(maxsize=4)
def _blur_matrix(size: int) -> np.ndarray:
    distance = abs(np.subtract.outer(np.arange(size), np.arange(size)))
    taps = np.exp(-(np.arange(-(_TAPS // 2), _TAPS // 2 + 1) ** 2) / (2 * _SIGMA**2))
    return np.exp(-(distance**2) / (2 * _SIGMA**2)) * (distance <= _TAPS // 2) / taps.sum()


def _blurred(planes: np.ndarray) -> np.ndarray:
    return _blur_matrix(planes.shape[-2]) @ planes @ _blur_matrix(planes.shape[-1])


def yuv_contrast(rgb: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """float32 YUV from (N, 3, y, x) values in 0..255, with Y contrast-normalised, and U and V standardised.

    With B a zero-padded 7-tap Gaussian blur of sigma 1.75 and c = B(1): v = Y - B(Y) / c and s = sqrt(B(v^2)) / c, and
    Y becomes v / max(s, 1e-4). It runs in float64, since a flat region would blow float32's rounding up to 0.1.
    `mean` and `std` are U's and V's.
    """
    planes, result = yuv(rgb), np.empty(rgb.shape, np.float32)
    cover = _blurred(np.ones(rgb.shape[-2:]))
    detail = planes[:, 0] - _blurred(planes[:, 0]) / cover
    result[:, 0] = detail / np.maximum(np.sqrt(_blurred(detail * detail)) / cover, _LEAST_CONTRAST)
    result[:, 1:] = (planes[:, 1:] - mean[:, None, None]) / std[:, None, None]
    return result


def _equalised(planes: np.ndarray) -> np.ndarray:
    """The darkest value becomes 0 and the brightest 255, in OpenCV's float32 steps. A flat plane stays as it is."""
    bins = planes.reshape(len(planes), -1) + np.arange(0, 256 * len(planes), 256)[:, None]
    counts = np.bincount(bins.ravel(), minlength=256 * len(planes)).reshape(-1, 256)
    above = counts.cumsum(1) - np.take_along_axis(counts, (counts > 0).argmax(1)[:, None], 1)
    scale = np.float32(255) / np.maximum(above[:, -1:], 1).astype(np.float32)
    tables = np.where(above[:, -1:], np.rint(above.clip(0).astype(np.float32) * scale), np.arange(256))
    return tables.astype(np.uint8).take(bins).reshape(planes.shape)


def ycrcb_equalised(rgb: np.ndarray) -> np.ndarray:
    """uint8 YCrCb from (N, 3, y, x) uint8, with each picture's Y histogram equalised. It equals OpenCV's.

    >>> ycrcb_equalised(np.array([[[[90, 255]], [[90, 0]], [[90, 0]]]], np.uint8))[0, :, 0].tolist()
    [[255, 0], [128, 255], [128, 85]]
    """
    planes, half, result = rgb.astype(np.int32), 1 << _BITS - 1, np.empty(rgb.shape, np.uint8)
    luma = (sum(planes[:, channel] * weight for channel, weight in enumerate(_LUMA)) + np.int32(half)) >> _BITS
    for to, (channel, weight) in enumerate(_CHROMA.items(), 1):
        result[:, to] = (((planes[:, channel] - luma) * weight + ((128 << _BITS) + half)) >> _BITS).clip(0, 255)
    result[:, 0] = _equalised(np.asarray(luma))
    return result
