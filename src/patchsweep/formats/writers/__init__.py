"""Write images losslessly, block by block. Each carries a note of what it was made from, so that a rerun knows it."""

import importlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import FileError, extra
from patchsweep.formats import atomic, companions, files
from patchsweep.formats.guard import Guard
from patchsweep.formats.images import Image
from patchsweep.formats.writers.series import Series, as_stored

_MODULES = dict.fromkeys(companions.TIFF_SUFFIXES, "tiffs")
_MODULES |= {".png": "pngs", ".tga": "tgas", ".zarr": "zarrs", ".npy": "npys"}
_MODULES |= dict.fromkeys((".nii", ".nii.gz"), "niftis")
_PNG_TYPES = (np.uint8, np.uint16)


def _module(path: Path) -> Any:
    return importlib.import_module(f"{__name__}.{_MODULES[files.suffix(path)]}")


def ending(path: Path) -> str:
    return path.name[len(files.stem(path)) :].lower()


def output_ending(source: Path, dtype: np.dtype) -> str:
    """The source's format, OME's for slides and Zarr, PNG for other pictures, and TIFF for what PNG can't hold."""
    suffix = files.suffix(source)
    if suffix in (*files.SLIDE_SUFFIXES, ".zarr"):
        return ".ome.zarr" if suffix == ".zarr" else ".ome.tif"
    if suffix in _MODULES and suffix not in (".png", ".tga"):
        return ending(source)
    is_on_a_map = companions.world_file(source) or companions.placing_aux_xml(source)
    return ".png" if dtype in _PNG_TYPES and not is_on_a_map else ".tif"


def check_format(path: Path, dtype: np.dtype, is_volume: bool = False, images: Sequence[Image] = ()) -> None:
    """Whether the format that the name asks for can hold results for these images of one file."""
    suffix, series = files.suffix(path), len({image.series for image in images})
    if suffix not in {*_MODULES} - {".tga"}:
        raise FileError(
            f"{path}: outputs are lossless, so name a .png, .tif, .ome.tif, .ome.zarr, .nii, .nii.gz or .npy file"
        )
    is_volume = is_volume or any(image.rank == 3 for image in images)
    unfit = (
        "a volume" if is_volume else "several images" if images[1:] else f"{dtype} values" * (dtype not in _PNG_TYPES)
    )
    if suffix == ".png" and unfit:
        raise FileError(f"{path}: PNG can't hold {unfit}; name a .tif file")
    if series > 1 and suffix not in (*companions.TIFF_SUFFIXES, ".zarr"):
        raise FileError(
            f"{path}: can't hold {series} series; name a .ome.tif or .ome.zarr, or choose one with --series"
        )
    if _MODULES[suffix] == "niftis":
        extra("nibabel", path)


def write_images(path: Path, images: Sequence[Image], note: str = "", scratch: Path | None = None) -> None:
    """The series and time points of one file, with their metadata. A large pyramid passes through `scratch`."""
    if files.suffix(path) != ".npy":  # which can't hold an orientation, and stays as `Model.predict` gives it
        images = [*map(as_stored, images)]
    groups = itertools.groupby(images, lambda image: image.series)
    _module(path).write(path, [Series.of([*frames], scratch) for _, frames in groups], note)


def write_picture(path: Path, pixels: np.ndarray, note: str = "") -> None:
    """(y, x) values, or (3, y, x) colours."""
    write_images(path, [Image(pixels.reshape(-1, *pixels.shape[-2:]), str(path))], note)


def check_picture(path: Path, note: str, guard: Guard) -> None:
    """Raise unless a picture may go here. One of the same kind from an earlier run gives way."""
    guard.check(path, is_by_product=read_note(path) == note)
    atomic.clear_leftovers(path)


def save_picture(path: Path, pixels: np.ndarray, note: str) -> None:
    """As `write_picture`, but whole or not at all."""
    with atomic.writing(path) as (partial,):
        write_picture(partial, pixels, note)


def read_note(path: Path) -> str | None:
    """The note of a whole image that was written here, or None for any other file or no file."""
    try:
        return _module(path).read_note(path) if path.exists() else None
    except Exception:  # whatever it is, it is not that image
        return None
