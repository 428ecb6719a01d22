"""Write lossless pictures. Each carries a note of what it was made from, so that a rerun can recognise it."""

from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import tifffile
from PIL import PngImagePlugin

from patchsweep.errors import FileError
from patchsweep.formats.images import Image

_NOTE = "patchsweep"
_TIFF_NOTE = 65000  # a private tag, which leaves the description to the axes
_TIFF_SUFFIXES = (".tif", ".tiff")
_PNG_TYPES = (np.uint8, np.uint16)


def output_suffix(source: Path, dtype: np.dtype) -> str:
    """The source's format, PNG where that is lossy, and TIFF for values that PNG can't hold."""
    if dtype not in _PNG_TYPES:
        return ".tif"
    return source.suffix.lower() if source.suffix.lower() in _TIFF_SUFFIXES else ".png"


def check_format(path: Path, dtype: np.dtype, is_volume: bool = False) -> None:
    if path.suffix.lower() not in (".png", *_TIFF_SUFFIXES):
        raise FileError(f"{path}: outputs are lossless, so the name must end in .png, .tif or .tiff")
    if path.suffix.lower() == ".png" and (is_volume or dtype not in _PNG_TYPES):
        raise FileError(f"{path}: PNG can't hold {'a volume' if is_volume else f'{dtype} values'}; name a .tif file")


def _volume_options(pixels: np.ndarray, axes: str, volume: Image, is_ome: bool) -> dict[str, Any]:
    """ImageJ's metadata where that can describe the values, since Fiji reads it unaided, and otherwise OME's."""
    if is_ome:
        sizes = dict(zip("ZYX", volume.spacing or (), strict=False))
        unit = {"um": "\u00b5m", "": "pixel"}.get(volume.unit, volume.unit)
        found = {f"PhysicalSize{axis}{part}": v for axis in sizes for part, v in (("", sizes[axis]), ("Unit", unit))}
        return {"ome": pixels.itemsize <= 4, "metadata": {"axes": axes} | found}
    if not volume.spacing:
        return {"imagej": True, "metadata": {"axes": axes}}
    z, y, x = volume.spacing
    metadata = {"axes": axes, "spacing": z, "unit": volume.unit.replace("\u00c5", "\\u00C5") or "pixel"}
    return {"imagej": True, "resolution": (1 / x, 1 / y), "metadata": metadata}


def write_picture(
    path: Path,
    pixels: np.ndarray,
    note: str = "",
    palette: np.ndarray | None = None,
    fast: bool = False,
    like: Image | None = None,
) -> None:
    """Write (*S) values or indices into `palette`, or (3, *S) uint8 colours, or as TIFF any (C, *S) floats.

    S is (y, x) unless the pixels are `like` a volume, whose spacing the file then gets.
    """
    spatial = "ZYX" if like and like.rank == 3 else "YX"
    has_channels = pixels.ndim > len(spatial)
    is_rgb = has_channels and pixels.dtype == np.uint8
    axes = spatial + "S" if is_rgb else spatial.replace("Y", "CY") if has_channels else spatial
    pixels = np.moveaxis(pixels, 0, -1 if is_rgb else -3) if has_channels else pixels
    if path.suffix.lower() == ".tga":
        return PIL.Image.fromarray(pixels).save(path, id_section=note.encode())
    if path.suffix.lower() == ".png":
        picture = PIL.Image.fromarray(pixels)
        if palette is not None:
            picture.putpalette(palette.tobytes())
        text = PngImagePlugin.PngInfo()
        text.add_text(_NOTE, note)
        picture.save(path, pnginfo=text, compress_level=1 if fast else 6)
        return
    colours, options = None, {"metadata": {"axes": axes}}
    if palette is not None:
        colours = np.zeros((3, 256**pixels.itemsize), np.uint16)
        colours[:, : len(palette)] = palette.T.astype(np.uint16) * 257
    if like and like.rank == 3:
        suits_imagej = pixels.dtype == np.uint8 or (palette is None and pixels.dtype in (np.uint16, np.float32))
        options = _volume_options(pixels, axes, like, not suits_imagej or path.stem.lower().endswith(".ome"))
    tifffile.imwrite(
        path,
        pixels,
        photometric="rgb" if is_rgb else "minisblack" if palette is None else "palette",
        colormap=colours,
        compression=None if fast else "zlib",
        extratags=[(_TIFF_NOTE, "s", 0, note, True)],
        **options,
    )


def read_note(path: Path) -> str | None:
    """The note of a whole picture that `write_picture` made, or None for any other file or no file."""
    try:
        if path.suffix.lower() == ".png":
            with PngImagePlugin.PngImageFile(path) as png:
                png.verify()
                return png.info.get(_NOTE)
        if path.suffix.lower() == ".tga":
            with PIL.Image.open(path, formats=["TGA"]) as tga:
                return tga.info["id_section"].decode()
        with tifffile.TiffFile(path) as tiff:
            last = tiff.pages[-1]
            is_whole = last.dataoffsets[-1] + last.databytecounts[-1] <= tiff.filehandle.size
            return tiff.pages[0].tags.valueof(_TIFF_NOTE) if is_whole else None
    except Exception:  # whatever it is, it is not that picture
        return None
