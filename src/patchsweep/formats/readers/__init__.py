"""Open files, folders of slices and arrays as lazy, channel-first images."""

import importlib
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import companions, files, lazy
from patchsweep.formats.images import FileAxes, Image
from patchsweep.formats.lazy import Lazy
from patchsweep.formats.placement import Grid
from patchsweep.formats.readers import arrays, foreign, pictures, slices, slides, tiffs
from patchsweep.formats.readers.choice import Choice
from patchsweep.formats.readers.stored import DEPTHS, Stored
from patchsweep.formats.turns import TRANSPOSING
from patchsweep.geometry import Region, show_shape

MOST_IMAGES = 100_000  # in one file
_KIND = "an image"
_BY_CONTENT = {b"\x89P": pictures.read_png, b"\xff\xd8": pictures.read_jpeg, b"\x93N": arrays.read_npy}
_TIFF_STARTS = (b"II", b"MM")
_BY_NAME = {".tga": pictures.read_tga, ".nii": arrays.read_nifti, ".nii.gz": arrays.read_nifti}
_BY_NAME |= dict.fromkeys(files.OPENSLIDE_SUFFIXES, slides.read)
EVERYTHING = Choice()


def open_image(
    path: Any,
    axes: str | None = None,
    *,
    channels: str | int | Sequence[int | str] | None = None,
    level: int = 0,
    series: int | None = None,
    time: int | None = None,
    nodata: float | str | None = None,
) -> Image:
    """Open an image file, or a folder of slices as one volume. Indexing the result reads just that region.

    `image[...]` is a (C, y, x) or (C, z, y, x) NumPy array of the stored values, at their own bit depth.

    Args:
        axes: such as "ZYX" or "TCYX": the stored axes, where the file's own names are missing or wrong.
        channels: those to read, by number from 0 or by name.
        level: of a pyramid, where 0 is the finest.
        series, time: which image to read, from 0, of a file that holds several.
        nodata: the value of missing pixels, in place of the file's own. "none" says that every value is data.
    """
    return as_image(path, "the image", choice=Choice(axes, channels, level, series, time, nodata))


def _reader(path: Path) -> Callable[[Path], list[list[Stored]]]:
    if path.is_dir():
        return importlib.import_module(f"{__name__}.zarrs").read  # Zarr takes long to import
    with path.open("rb") as file:
        start = file.read(2)
    if reader := _BY_CONTENT.get(start) or _BY_NAME.get(files.suffix(path)):
        return reader
    if start not in _TIFF_STARTS:
        raise foreign.refusal(path)
    return tiffs.read


def _stored(path: Path) -> list[list[Stored]]:
    with files.reading(path, _KIND, may_be_zarr=True):
        found = _reader(path)(path)
    for pixels in (level.pixels for levels in found for level in levels):
        if pixels.dtype.kind not in "buif" or not pixels.size or pixels.ndim < 2:
            raise FileError(f"{path}: holds {show_shape(pixels.shape)} values of type {pixels.dtype}, not an image")
    return found


def _state(path: Path) -> tuple[int, int] | None:
    return None if stat.S_ISDIR((status := path.stat()).st_mode) else (status.st_size, status.st_mtime_ns)


def _reopened(path: Path, choice: Choice, which: dict[str, Any], part: str, state: Any) -> Lazy:
    if path.exists() and _state(path) != state:
        raise FileError(f"{path}: has changed since it was opened")
    return getattr(open_images(path, replace(choice, **which))[0], part)


def _guarded(image: Image, path: Path, choice: Choice, **which: int) -> Image:
    """Its reads report a fault as the file's, and a copy in another process opens the file anew."""
    absolute, state = path.absolute(), _state(path)

    def guard(part: str, pixels: Any) -> Lazy:
        def read(region: Region) -> np.ndarray:
            with files.reporting(path, _KIND):
                if _state(absolute) != state:
                    raise FileError(f"{path}: has changed since it was opened")
                return pixels.read(region)

        guarded = Lazy(pixels.shape, pixels.dtype, read, pixels.chunks, pixels.working_bytes)
        guarded.reopen = _reopened, (absolute, choice, which, part, state)
        return guarded

    valid = None if image.valid is None else guard("valid", image.valid)
    return replace(image, pixels=guard("pixels", image.pixels), valid=valid, paths=(absolute,))


def _numbers(path: Path, what: str, option: str, count: int, chosen: int | None) -> Sequence[int]:
    if chosen is not None and chosen >= count:
        raise FileError(f"{path}: has the {what} 0 to {count - 1}, so --{option} can't pick {chosen}")
    return range(count) if chosen is None else [chosen]


def open_images(path: Path, choice: Choice = EVERYTHING) -> list[Image]:
    """Each series and time point of a file, or the one volume that a folder of slices is."""
    if files.is_folder(path):
        volume = slices.stacked(open_slices(path, replace(choice, axes=None)), path)
        return [_guarded(volume, path, choice)]
    found, images = _stored(path), list[Image]()
    for series in _numbers(path, "series", "series", len(found), choice.series):
        levels = found[series]
        _numbers(path, "levels", "level", len(levels), choice.level)
        places = levels[0].places(path, choice.axes)
        times = levels[0].pixels.shape[places["T"]] if "T" in places else 1
        if choice.time is None and len(images) + times > MOST_IMAGES:
            raise FileError(f"{path}: claims {times:,} time points, past the limit of {MOST_IMAGES:,} images in a file")
        for time in _numbers(path, "time points", "time", times, choice.time):
            tags = [("series", series, len(found)), ("time", time, times)]
            name = str(path) + "".join(f", {what} {n}" for what, n, count in tags if count > 1)
            name += f" ({layout.path})" if (layout := levels[0].facts.get("ome")) and layout.groups else ""
            tag = "".join(f"_{what[0]}{n:0{len(str(count - 1))}}" for what, n, count in tags if count > 1)
            pyramid: list[Image] = []
            for level, stored in enumerate(levels):
                image = stored.image(name, places, time, not choice.axes, series=series, tag=tag, level=level)
                image = choice.applied(image)
                if level:
                    image = replace(image, finer=Grid.covering(pyramid[0].shape[1:], image.shape[1:]))
                pyramid.append(_guarded(image, path, choice, series=series, time=time, level=level))
            images.append(replace(pyramid[choice.level], pyramid=tuple(pyramid)) if pyramid[1:] else pyramid[0])
    return images


def open_slices(folder: Path, choice: Choice = EVERYTHING) -> list[Image]:
    """A folder's 2D images, in natural order."""
    paths = files.list_images(folder)
    files.tell_passed_over(folder, paths)
    found = [as_image(path, "", choice=choice) for path in paths]
    if stack := next((image for image in found if image.rank == 3), None):
        raise FileError(f"{stack.name}: is a stack of {stack.describe_size()}, so it can't be one slice of {folder}")
    return found


def as_images(source: Any, name: str, rank: int = 2, choice: Choice = EVERYTHING) -> list[Image]:
    """A path, an Image, or an array of shape (C, *S) or, for one channel, S. Four axes are a volume at any `rank`."""
    if isinstance(source, str | os.PathLike):
        return open_images(Path(source), choice)
    if isinstance(source, Image):
        return [choice.applied(source)]
    is_lazy = isinstance(getattr(source, "dtype", None), np.dtype) and not isinstance(source, np.ndarray | np.generic)
    pixels = lazy.as_lazy(source) if is_lazy else np.asarray(source)
    if pixels.ndim not in (rank, rank + 1, 4) or pixels.dtype.kind not in "buif" or not pixels.size:
        wanted = "(C, z, y, x)" if rank == 3 else "(C, y, x) or (C, z, y, x)"
        raise ArgumentError(f"{name} is {pixels.dtype} of shape {pixels.shape}, but numbers {wanted} are needed")
    image = Image(lazy.arranged(pixels, (None, *range(rank))) if pixels.ndim == rank else pixels, name)
    return [choice.applied(image)]


def as_image(source: Any, name: str, rank: int = 2, choice: Choice = EVERYTHING) -> Image:
    first, *others = as_images(source, name, rank, choice)
    if others:
        what, option = ("series", "series") if others[-1].series != first.series else ("time points", "time")
        count = len({getattr(image, option) for image in (first, *others)})
        raise FileError(f"{source}: holds {count} {what}; choose one with --{option}, or name other axes with --axes")
    return first


def upright_size(path: Path) -> tuple[tuple[int, int], int]:
    """The height and width of `open_image`'s result, and the orientation that it applies."""
    stored = _stored(path)[0][0]
    places, orientation = stored.places(path, None), stored.facts.get("orientation", 1)
    height, width = (stored.pixels.shape[places[axis]] for axis in "YX")
    return (width, height) if orientation in TRANSPOSING else (height, width), orientation


def check_header(path: Path) -> None:
    if path.is_file() or files.is_zarr(path):
        _stored(path)


def stored_axes(path: Path) -> FileAxes:
    """The axes of a file's first image, where `read_as` has the reader's own letters."""
    stored = _stored(path)[0][0]
    return FileAxes(stored.stated, stored.letters, stored.shape)


def holds_a_stack(path: Path, axes: str | None = None) -> bool:
    if files.is_shapes(path):
        return False
    stored = stored_axes(path).read_as
    return not set(DEPTHS + "?").isdisjoint(stored) or (len(stored) > 2 and "Z" in (axes or "").upper())


def fingerprint(path: Path) -> str:
    """Of an image or labels, with the files beside it that it is read from."""
    if path.is_dir() or files.is_shapes(path):
        return files.digest(path)
    return "+".join(files.digest(each, whole_folder=True) for each in (path, *companions.of(path)))
