"""Open PNG, JPEG and TIFF files, folders of slices, and arrays as channel-first images."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from PIL import ExifTags, JpegImagePlugin, PngImagePlugin

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import tiffs
from patchsweep.formats.files import PathLike, list_images, reading
from patchsweep.formats.images import Image, check_size, is_grey
from patchsweep.geometry import show_shape

_KIND = "a PNG, JPEG or TIFF image"


def open_image(path: PathLike, axes: str | None = None) -> Image:
    """Read a PNG, JPEG or TIFF file whole, at its own bit depth, or a folder of slices as one volume.

    `image[...]` is a (C, y, x) or (C, z, y, x) NumPy array. `axes`, such as "ZYX" or "CYX", names a TIFF's stored
    axes where its own names are missing or wrong.
    """
    path, axes = Path(path), tiffs.checked_axes(axes)
    if path.is_dir():
        return _stacked(open_slices(path), path)
    image = read_image(path, axes)
    return replace(image, pixels=np.ascontiguousarray(image.pixels))


def read_image(path: Path, axes: str | None = None) -> Image:
    """One file, whose pixels stay in the order in which they were decoded."""
    with reading(path, _KIND):
        read = _plane_reader(path)
        image = read(path) if read else tiffs.read(path, axes)
    if image.dtype.kind not in "buif" or not image.pixels.size:
        raise FileError(f"{path}: holds {show_shape(image.shape)} values of type {image.dtype}, not an image")
    spacing = image.spacing and (image.spacing if image.orientation < 5 else (image.spacing[0], *image.spacing[:0:-1]))
    return replace(image, pixels=_upright(image.pixels, image.orientation), spacing=spacing)


def upright_size(path: Path) -> tuple[tuple[int, int], int]:
    """The height and width, and the EXIF orientation that gives them, from the file's header."""
    with reading(path, _KIND):
        if read := _plane_reader(path):
            kind = PngImagePlugin.PngImageFile if read is _read_png else JpegImagePlugin.JpegImageFile
            with kind(path) as picture:  # a PNG's own getexif would decode it
                size, orientation = (
                    picture.size[::-1],
                    PIL.Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1),
                )
        else:
            size, orientation = tiffs.plane_size(path)
    return size[::-1] if orientation in (5, 6, 7, 8) else size, orientation


def stored_axes(path: Path) -> str:
    """The file's own letters for its axes that are longer than 1, without reading its pixels."""
    with reading(path, _KIND):
        return "YX" if _plane_reader(path) else tiffs.stored_axes(path)


def holds_a_stack(path: Path, axes: str | None = None) -> bool:
    return not set(tiffs.DEPTHS).isdisjoint(stored := stored_axes(path)) or (
        len(stored) > 2 and "Z" in (axes or "").upper()
    )


def as_image(source: Any, name: str, rank: int = 2, axes: str | None = None) -> Image:
    """A path, an Image, or an array of shape (C, *S) or, for one channel, S. Four axes are a volume at any `rank`."""
    if isinstance(source, Image):
        return source
    if isinstance(source, str | os.PathLike):
        return open_image(source, axes)
    pixels = np.asarray(source)
    if pixels.ndim not in (rank, rank + 1, 4) or pixels.dtype.kind not in "buif" or not pixels.size:
        wanted = "(C, z, y, x)" if rank == 3 else "(C, y, x) or (C, z, y, x)"
        raise ArgumentError(f"{name} is {pixels.dtype} of shape {pixels.shape}, but numbers {wanted} are needed")
    return Image(pixels[None] if pixels.ndim == rank else pixels, name)


def open_slices(folder: Path) -> list[Image]:
    """A folder's 2D images, in natural order."""

    def open_slice(path: Path) -> Image:
        image = open_image(path)
        if image.rank == 3:
            raise FileError(f"{path}: is a stack of {image.describe_size()}, so it can't be one slice of {folder}")
        check_size(folder, (len(paths), *image.shape))
        return image

    paths = list_images(folder)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        return [*threads.map(open_slice, paths)]


def _coding(image: Image) -> tuple[Any, ...]:
    return (
        len(image.pixels),
        image.palette is None or image.palette.tobytes(),
        image.has_alpha,
        image.nodata,
        image.bits,
    )


def _stacked(slices: list[Image], folder: Path) -> Image:
    """Slices that were saved in different ways give up their stored values for what a network would see."""
    if len({*map(_coding, slices)}) > 1:
        seen = [each.measurements() for each in slices]
        channels = 1 if all(map(is_grey, seen)) else None
        slices = [Image(pixels[:channels], each.name) for each, pixels in zip(slices, seen, strict=True)]
    first = slices[0]
    for each in slices:
        if (each.shape, each.dtype) != (first.shape, first.dtype):
            has, other = (f"{len(i.pixels)} channel(s) of {i.dtype} in {i.describe_size()}" for i in (each, first))
            raise FileError(f"{each.name}: has {has}, but {first.name} in the same volume has {other}")
    return replace(
        first,
        pixels=np.stack([each.pixels for each in slices], 1),
        name=str(folder),
        is_lossy=any(each.is_lossy for each in slices),
        slice_files=tuple(Path(each.name) for each in slices),
    )


def _plane_reader(path: Path) -> Any:
    with path.open("rb") as file:
        return {b"\x89P": _read_png, b"\xff\xd8": _read_jpeg}.get(file.read(2))


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(-2, -1)
    return pixels[..., :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _channel_first(pixels: np.ndarray) -> np.ndarray:
    return np.moveaxis(np.atleast_3d(pixels), -1, 0)


def _read_png(path: Path) -> Image:
    # Opening the format's class skips Pillow's limit on pixels, which real micrographs exceed.
    with PngImagePlugin.PngImageFile(path) as png:
        check_size(path, (len(png.getbands()), png.height, png.width))
        png.verify()
    with PngImagePlugin.PngImageFile(path) as png:
        has_alpha, stored = png.mode in ("LA", "RGBA"), str(png.tile[0].args)
        if ";16" in stored and png.mode in ("RGB", "RGBA"):  # Pillow would keep only the upper 8 bits
            channels = len(stored.partition(";")[0])
            pixels = imagecodecs.png_decode(path.read_bytes())[:, :, :channels]
        else:
            pixels = np.asarray(png)
        bits = {"1": 1, "L;2": 2, "L;4": 4}.get(stored)
        if bits in (2, 4):  # Pillow stretches these to 0..255
            pixels = pixels // (255 // (2**bits - 1))
        palette = np.array(png.getpalette(), np.uint8).reshape(-1, 3) if png.mode == "P" else None
        orientation = png.getexif().get(ExifTags.Base.Orientation, 1)
    pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
    return Image(_channel_first(pixels), str(path), palette, has_alpha, orientation=orientation, bits=bits)


def _read_jpeg(path: Path) -> Image:
    with JpegImagePlugin.JpegImageFile(path) as jpeg:
        check_size(path, (len(jpeg.getbands()), jpeg.height, jpeg.width))
        # imagecodecs saves a copy, but only Pillow notices a cut file and turns CMYK into RGB.
        if jpeg.mode != "CMYK" and (content := path.read_bytes()).endswith(b"\xff\xd9"):
            pixels = imagecodecs.jpeg8_decode(content)
        else:
            pixels = np.asarray(jpeg.convert("RGB") if jpeg.mode == "CMYK" else jpeg)
        orientation = jpeg.getexif().get(ExifTags.Base.Orientation, 1)
    return Image(_channel_first(pixels), str(path), is_lossy=True, orientation=orientation)
