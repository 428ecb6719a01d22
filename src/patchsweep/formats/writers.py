"""Write lossless pictures. Each carries a note of what it was made from, so that a rerun can recognise it."""

from pathlib import Path

import numpy as np
import PIL.Image
import tifffile
from PIL import PngImagePlugin

from patchsweep.errors import FileError

_NOTE = "patchsweep"
_TIFF_NOTE = 65000  # a private tag, which leaves the description to the axes
_TIFF_SUFFIXES = (".tif", ".tiff")
_PNG_TYPES = (np.uint8, np.uint16)


def output_suffix(source: Path, dtype: np.dtype) -> str:
    """The source's format, PNG where that is lossy, and TIFF for values that PNG can't hold."""
    if dtype not in _PNG_TYPES:
        return ".tif"
    return source.suffix.lower() if source.suffix.lower() in _TIFF_SUFFIXES else ".png"


def check_format(path: Path, dtype: np.dtype) -> None:
    if path.suffix.lower() not in (".png", *_TIFF_SUFFIXES):
        raise FileError(f"{path}: outputs are lossless, so the name must end in .png, .tif or .tiff")
    if path.suffix.lower() == ".png" and dtype not in _PNG_TYPES:
        raise FileError(f"{path}: PNG can't hold {dtype} values; name a .tif file")


def write_picture(
    path: Path, pixels: np.ndarray, note: str = "", palette: np.ndarray | None = None, fast: bool = False
) -> None:
    """Write (y, x) values or indices into `palette`, or (3, y, x) uint8 colours, or as TIFF any (C, y, x) floats."""
    is_rgb = pixels.ndim == 3 and pixels.dtype == np.uint8
    if path.suffix.lower() == ".png":
        picture = PIL.Image.fromarray(np.moveaxis(pixels, 0, -1) if is_rgb else pixels)
        if palette is not None:
            picture.putpalette(palette.tobytes())
        text = PngImagePlugin.PngInfo()
        text.add_text(_NOTE, note)
        picture.save(path, pnginfo=text, compress_level=1 if fast else 6)
        return
    colours = None
    if palette is not None:
        colours = np.zeros((3, 256**pixels.itemsize), np.uint16)
        colours[:, : len(palette)] = palette.T.astype(np.uint16) * 257
    tifffile.imwrite(
        path,
        np.moveaxis(pixels, 0, -1) if is_rgb else pixels,
        photometric="rgb" if is_rgb else "minisblack" if palette is None else "palette",
        colormap=colours,
        compression=None if fast else "zlib",
        metadata={"axes": "YXS" if is_rgb else "CYX"[-pixels.ndim :]},
        extratags=[(_TIFF_NOTE, "s", 0, note, True)],
    )


def read_note(path: Path) -> str | None:
    """The note of a whole picture that `write_picture` made, or None for any other file or no file."""
    try:
        if path.suffix.lower() == ".png":
            with PngImagePlugin.PngImageFile(path) as png:
                png.verify()
                return png.info.get(_NOTE)
        with tifffile.TiffFile(path) as tiff:
            last = tiff.pages[-1]
            is_whole = last.dataoffsets[-1] + last.databytecounts[-1] <= tiff.filehandle.size
            return tiff.pages[0].tags.valueof(_TIFF_NOTE) if is_whole else None
    except Exception:  # whatever it is, it is not that picture
        return None
