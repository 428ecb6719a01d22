"""Many small images of one shape, each with a label: in files that are mapped where they can be, or in arrays."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from patchsweep import forks
from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import files
from patchsweep.formats.records import finding, parsers, prepared
from patchsweep.formats.records.segments import Layout, Segment
from patchsweep.geometry import Shape, show_shape
from patchsweep.preprocess import Preprocess, type_peak

MOST_CLASSES = 1 << 20
_CHUNK_BYTES, _WINDOW_BYTES = 1 << 18, 1 << 24


def _checked_labels(labels: Any, names: Sequence[str] | None, count: int, name: str) -> tuple[np.ndarray, Any]:
    """The labels in their narrowest type, and the classes' names."""
    if labels is None:
        return np.broadcast_to(np.int8(-1), count), ()
    values = np.asarray(labels)
    if values.shape not in ((count,), (count, 1)):
        raise FileError(f"{name}: has {count:,} images, but labels of shape {show_shape(values.shape) or '()'}")
    most = len(names) if names else MOST_CLASSES
    if values.dtype.kind not in "buif" or not ((values >= 0) & (values < most) & (values % 1 == 0)).all():
        raise FileError(f"{name}: its labels must be whole numbers from 0 to {most - 1:,}")
    largest = int(values.max())
    return values.reshape(count).astype(np.min_scalar_type(largest)), tuple(names or map(str, range(largest + 1)))


@dataclass(frozen=True, eq=False, repr=False)
class Records:
    """`records[i]` is a (C, *S) array of the stored values with its label, which is -1 if there are none.

    A slice or an array of numbers gives (N, C, *S) with int64 labels. `classes` has each label's name.

    >>> records = Records.from_arrays(np.arange(12, dtype=np.uint8).reshape(3, 1, 2, 2), [1, 0, 1])
    >>> records[2][0].tolist(), records.subset([1, 2]).labels.tolist(), records.classes
    ([[[8, 9], [10, 11]]], [0, 1], ('0', '1'))
    """

    segments: tuple[Segment, ...]
    stored_labels: np.ndarray
    classes: tuple[str, ...]
    split: str
    name: str
    open_split: Callable[[str], "Records"] | None = None  # of the same data
    chosen: np.ndarray | None = None  # the stored numbers of a subset

    @classmethod
    def open(
        cls,
        path: files.PathLike,
        split: str | None = None,
        *,
        shape: Any = None,
        labels: Any = None,
        coarse: bool = False,
    ) -> Self:
        """Open CIFAR batches, MNIST files, packed records or a .npy file: a folder, an archive or one file.

        Args:
            split: "train", "test" or "val". By default "train", or what the name of a single file says.
            shape: (height, width, channels) of a file of bare, interleaved uint8 images.
            labels: an array, or an idx or .npy file. By default those of the file named as the images', if any.
            coarse: take CIFAR-100's 20 coarse classes.
        """
        if split not in (None, *finding.SPLITS):
            raise ArgumentError(f"split={split!r} must be one of {', '.join(finding.SPLITS)}")
        found, path = finding.find(Path(path), split, shape, coarse), Path(path)
        if isinstance(labels, str | os.PathLike):
            if finding.split_of(Path(labels).name) not in (None, found.split):
                raise FileError(f"{labels}: holds another split's labels by its name, but {path} is {found.split}")
            labels = parsers.read_labels(parsers.Blob(Path(labels)))
        labels, names = (found.labels, found.names) if labels is None else (labels, None)
        values, classes = _checked_labels(labels, names, sum(segment.count for segment in found.segments), str(path))
        others = None if finding.is_one_file(path) else functools.partial(cls.open, path.absolute(), coarse=coarse)
        return cls(tuple(found.segments), values, classes, found.split, str(path), others)

    @classmethod
    def from_arrays(
        cls, images: Any, labels: Any = None, *, classes: Sequence[str] | None = None, split: str = "train"
    ) -> Self:
        """From (N, C, y, x), (N, C, z, y, x) or grey (N, y, x) values. A dense array is used in place."""
        pixels = np.asarray(images)
        if not 3 <= pixels.ndim <= 5 or pixels.dtype.kind not in "buif" or not pixels.size:
            raise ArgumentError(
                f"images are {pixels.dtype} of shape {pixels.shape}, but numbers (N, C, y, x) are needed"
            )
        values, names = _checked_labels(labels, classes, len(pixels), "the records")
        return cls((Segment.of(parsers.channel_first(pixels)),), values, names, split, "the records")

    @classmethod
    def cifar10(cls, split: str = "train", *, cache: files.PathLike | None = None, url: str | None = None) -> Self:
        """Download CIFAR-10 once into `cache`, from its home or from a mirror at `url`, and open it."""
        from patchsweep.formats.records.cache import downloaded

        return cls.open(downloaded("cifar-10-binary", cache, url), split)

    @classmethod
    def cifar100(
        cls, split: str = "train", *, coarse: bool = False, cache: files.PathLike | None = None, url: str | None = None
    ) -> Self:
        """As `cifar10`."""
        from patchsweep.formats.records.cache import downloaded

        return cls.open(downloaded("cifar-100-binary", cache, url), split, coarse=coarse)

    @property
    def paths(self) -> list[Path]:
        """The files that its pixels and labels lie in."""
        sources = {segment.source for segment in self.segments if isinstance(segment.source, Path)}
        return [file for source in sources for file in finding.record_files(source)]

    @property
    def layout(self) -> Layout:
        return self.segments[0].layout

    @property
    def shape(self) -> Shape:
        """Of one record: (C, *S)."""
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self.layout.dtype

    @property
    def labels(self) -> np.ndarray:
        return self.stored_labels[slice(None) if self.chosen is None else self.chosen].astype(np.int64)

    def __len__(self) -> int:
        return len(self.stored_labels if self.chosen is None else self.chosen)

    def __repr__(self) -> str:
        labels = f"in {len(self.classes)} classes" if self.classes else "without labels"
        return f"{len(self):,} {self.split} records of {show_shape(self.shape)} {self.dtype}, {labels}"

    def stored_numbers(self, numbers: np.ndarray) -> np.ndarray:
        return numbers if self.chosen is None else self.chosen[numbers]

    def _numbers(self, index: Any) -> np.ndarray:
        if isinstance(index, slice) or np.ndim(index) == 0:
            return self.stored_numbers(np.asarray(range(len(self))[index], np.int64))
        return self.stored_numbers(np.arange(len(self))[np.asarray(index)])

    def __getitem__(self, index: Any) -> tuple[np.ndarray, Any]:
        numbers = self._numbers(index)
        rising, places = np.unique(numbers, return_inverse=True)
        labels = self.stored_labels[numbers].astype(np.int64)
        return self.layout.pixels(self.read(rising))[places], labels if numbers.ndim else int(labels)

    def subset(self, index: Any) -> Self:
        """The records that a slice, a mask or an array of numbers picks. Nothing is copied."""
        try:
            chosen = self._numbers(index)
        except (IndexError, TypeError) as error:
            raise ArgumentError(f"the subset does not suit {len(self):,} records: {error}") from None
        if chosen.ndim != 1 or not len(chosen):
            raise ArgumentError("a subset needs a slice, a mask or a list of numbers, with at least one record")
        return replace(self, chosen=chosen)

    @forks.cached_property
    def starts(self) -> np.ndarray:
        """Each segment's first stored number, and then the total."""
        return np.cumsum([0, *(segment.count for segment in self.segments)])

    def read(
        self, numbers: np.ndarray, window_bytes: int = _WINDOW_BYTES, into: np.ndarray | None = None
    ) -> np.ndarray:
        """The bytes of the records with these rising stored numbers, in one pass through the files."""
        size, cuts = len(numbers) * self.layout.pitch, numbers.searchsorted(self.starts)
        rows = (np.empty(size, np.uint8) if into is None else into[:size]).reshape(-1, self.layout.pitch)
        for segment, start, first, stop in zip(self.segments, self.starts, cuts, cuts[1:], strict=False):
            segment.read(numbers[first:stop] - start, rows[first:stop], window_bytes)
        return rows

    def chunks(self) -> Iterator[np.ndarray]:
        """All the pixels in order, a few records at a time."""
        step = _CHUNK_BYTES // self.layout.pitch + 1
        return (self[start : start + step][0] for start in range(0, len(self), step))

    def training_split(self, given: "Records | None" = None) -> "Records":
        """The records that statistics may come from."""
        training = given or (self if self.split == "train" else self.open_split and self.open_split("train"))
        if not isinstance(training, Records) or training.split != "train":
            raise ArgumentError(f"statistics come from training records alone, and none go with {self.name}; give some")
        return training

    def statistics(self, colour: str | None = None) -> Preprocess:
        """The mean and deviation of each channel over the training split, on values in 0..1."""
        return prepared.measure(self.training_split().chunks(), colour, type_peak(self.dtype))

    def preprocessed(self, recipe: str, *, train: "Records | None" = None, cache: files.PathLike | None = None) -> Self:
        """The records after a recipe: "yuv-contrast" gives float32, and "ycrcb-equalised" uint8.

        Statistics come from `train`, by default the training split of the same files. The result is kept in `cache`.
        """
        from patchsweep.formats.records.cache import cache_folder

        prepared.check_recipe(recipe, self.shape, self.dtype, self.name)
        segment = prepared.prepared(
            recipe, self.chunks, lambda: self.training_split(train).chunks(), cache_folder(cache)
        )
        others = (
            functools.partial(_preprocessed_split, self, recipe, train, cache) if self.open_split or train else None
        )
        return replace(self, segments=(segment,), stored_labels=self.labels, chosen=None, open_split=others)


def _preprocessed_split(records: Records, recipe: str, train: Records | None, cache: Any, split: str) -> Records:
    if split != "train" and not records.open_split:
        raise finding.NoSuchSplit(f"{records.name}: has no {split} records")
    training = records.training_split(train) if split == "train" or records.split == "train" else train
    other = training if split == "train" else records.open_split(split)  # type: ignore[misc]
    return other.preprocessed(recipe, train=training, cache=cache)  # type: ignore[union-attr]
