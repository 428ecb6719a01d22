"""Read one file of records: a CIFAR batch, an idx or .npy array, or bare pixels."""

import gzip
import io
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats.files import reading
from patchsweep.formats.records.segments import TYPES, Layout, Segment
from patchsweep.geometry import Shape, per_axis, show_shape

MOST_UNPACKED = 1 << 32  # bytes from an archive or a gzipped file, which can't be mapped
CIFAR_10, CIFAR_100 = (Layout((3, 32, 32), np.dtype(np.uint8), skip=labels) for labels in (1, 2))
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SCANNED_BYTES = 1 << 20


def unpacked(stream: IO[bytes] | gzip.GzipFile, name: object, most: int) -> np.ndarray:
    content = bytearray()
    while part := stream.read(_SCANNED_BYTES):
        content += part
        if len(content) > most:
            raise FileError(f"{name}: unpacks to more than {MOST_UNPACKED:,} bytes; unpack it first")
    return np.frombuffer(content, np.uint8)


@dataclass(frozen=True, eq=False)
class Blob:
    """A file, or a member of the archive at `path`."""

    path: Path
    member: str = ""
    content: np.ndarray | None = None

    def __str__(self) -> str:
        return f"{self.path}: {self.member}" if self.member else str(self.path)

    @property
    def name(self) -> str:
        return Path(self.member or self.path).name.lower()

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.content is None else len(self.content)

    def open(self) -> IO[bytes]:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content.data)

    def head(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def gunzipped(self) -> Self:
        if not self.name.endswith(".gz") or self.head(2) != b"\x1f\x8b":  # browsers unpack a file and keep its name
            return self
        with self.open() as file, gzip.open(file) as stream:
            return type(self)(self.path, self.member, unpacked(stream, self, MOST_UNPACKED))

    def segment(self, layout: Layout, offset: int = 0, count: int | None = None) -> Segment:
        held, remainder = divmod(self.size - offset, layout.pitch)
        if remainder:
            raise FileError(
                f"{self}: is not a whole number of {layout.pitch:,}-byte records:"
                f" {held:,} leave a remainder of {remainder} bytes"
            )
        if count not in (None, held) or not held:
            raise FileError(f"{self}: holds {held:,} records" + (f", but its header says {count:,}" if count else ""))
        return Segment(self.path.absolute() if self.content is None else self.content, offset, held, layout)


def cifar_layout(blob: Blob) -> Layout:
    """By the file's name, or else by its length."""
    fitting = [layout for layout in (CIFAR_10, CIFAR_100) if blob.size % layout.pitch == 0]
    named = CIFAR_100 if blob.name.removesuffix(".gz") in ("train.bin", "test.bin") else CIFAR_10
    return named if "batch" in blob.name or len(fitting) != 1 else fitting[0]


def label_bytes(segment: Segment, column: int) -> np.ndarray:
    step = _SCANNED_BYTES // segment.layout.pitch
    starts = range(0, segment.count, step)
    return np.concatenate([segment.window(at, min(at + step, segment.count))[:, column].copy() for at in starts])


def bare_layout(shape: Any) -> Layout:
    sizes = per_axis("shape", shape, np.size(shape))
    if len(sizes) not in (2, 3) or (len(sizes) == 3 and sizes[0] <= 4 < sizes[2]):
        raise ArgumentError(f"shape={shape!r} must be as stored: (height, width) or (height, width, channels)")
    return Layout((*(sizes[2:] or (1,)), *sizes[:2]), np.dtype(np.uint8), is_interleaved=True)


def _array_header(blob: Blob) -> tuple[Shape, np.dtype, int, bool]:
    """Of an idx or .npy file: the shape, the type, where the values start, and whether they are in Fortran's order."""
    with blob.open() as file:
        start = file.read(4)
        if start == b"\x93NUM":
            file.seek(0)
            is_old = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
            shape, is_fortran, dtype = read(file)
            return shape, dtype, file.tell(), is_fortran
        if start[:2] != b"\0\0" or start[2] not in _IDX_TYPES:
            raise ValueError("if it holds bare pixels, give their shape")
        shape = struct.unpack(f">{start[3]}I", file.read(4 * start[3]))
        return shape, np.dtype(_IDX_TYPES[start[2]]), file.tell(), False


def _read_array(blob: Blob, axes: range, wanted: str) -> tuple[Segment, np.ndarray]:
    """The file's records as they lie, and the array that they make."""
    with reading(blob.path, "an idx or .npy file"):
        shape, dtype, offset, is_fortran = _array_header(blob := blob.gunzipped())
        if len(shape) not in axes or dtype.kind not in "buif" or min(shape) < 1:
            raise FileError(f"{blob}: holds {show_shape(shape)} values of type {dtype}, but {wanted} are needed")
        segment = blob.segment(Layout(shape[1:], dtype), offset, shape[0])
    return segment, segment.rows.reshape(-1).view(dtype).reshape(shape, order="F" if is_fortran else "C")


def channel_first(images: np.ndarray) -> np.ndarray:
    """(N, y, x) is grey. The channels come last if that axis has 1, 3 or 4, and the second is too long for them."""
    if images.ndim == 3:
        return images[:, None]
    return np.moveaxis(images, -1, 1) if images.shape[-1] in (1, 3, 4) and images.shape[1] >= 8 else images


def read_images(blob: Blob, is_channel_first: bool = False) -> Segment:
    segment, stored = _read_array(blob, range(3, 6), "images (N, C, y, x) or (N, y, x)")
    images = stored if is_channel_first else channel_first(stored)
    if stored.dtype not in TYPES or not stored.flags.c_contiguous:
        return Segment.of(images)
    layout = Layout(images.shape[1:], stored.dtype, is_interleaved=not images.flags.c_contiguous)
    return Segment(segment.source, segment.offset, segment.count, layout)


def read_labels(blob: Blob) -> np.ndarray:
    return np.array(_read_array(blob, range(1, 3), "labels (N,)")[1])


def read_names(blob: Blob) -> list[str]:
    with reading(blob.path, "a list of class names in UTF-8"):
        names = [name for line in blob.head(_SCANNED_BYTES).decode("utf-8-sig").splitlines() if (name := line.strip())]
    if any("\0" in name for name in names):
        raise FileError(f"{blob}: is not UTF-8 text")
    return names
