"""Read PNG, JPEG and TGA. None of them can be decoded by region, but a large PNG can be, band after band."""

import json
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from PIL import ExifTags, JpegImagePlugin, PngImagePlugin, TgaImagePlugin

from patchsweep.formats import legend, png_chunks
from patchsweep.formats.chunks import chunked
from patchsweep.formats.geo import Geo
from patchsweep.formats.images import DEFLATE, check_size
from patchsweep.formats.placement import Placement
from patchsweep.formats.readers import masks, palettes, tiffs
from patchsweep.formats.readers.stored import Stored

_BAND_BYTES = 1 << 22
_JPEG, _RUN_LENGTH = 4096, 128  # values that a byte can stand for
_PILLOW_COPIES = 3.5


def _orientation(picture: PIL.Image.Image) -> int:
    if not picture.info.keys() & {"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"}:
        return 1
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of the camera's other fields
        orientation = PIL.Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)  # a PNG's own would decode it
    return orientation if orientation in range(1, 9) else 1


def _palette(picture: PIL.Image.Image) -> np.ndarray | None:
    """Without decoding the picture, as its own `getpalette` would."""
    if picture.mode != "P" or not picture.palette:
        return None
    (blank := PIL.Image.new("P", (1, 1))).putpalette(*picture.palette.getdata()[::-1])
    return np.array(blank.getpalette(), np.uint8).reshape(-1, 3)


def _stored(
    path: Path, shape: tuple[int, ...], dtype: Any, decode: Any, copies: float, clear: Any = None, **facts: Any
) -> list[list[Stored]]:
    """`clear` is a PNG's one transparent value or colour, which on a map is its nodata."""
    facts["placement"] = Placement().on_map(geo := Geo.of_file(path))
    if geo:  # which places the stored pixels
        facts["orientation"] = 1
    if facts.get("palette") is not None:
        facts["is_palette_a_lut"] = palettes.is_lut(facts["palette"])
    stored = Stored(chunked(shape, dtype, shape, lambda _: decode(), copies), "YXS", facts)
    colour = " ".join(map(str, np.ravel(clear))) if geo and isinstance(clear, int | tuple) else ""
    return [masks.with_missing_pixels(path, [stored], tiffs.read_mask, colour)]


def read_png(path: Path) -> list[list[Stored]]:
    # Opening the format's class skips Pillow's limit on pixels, which real micrographs exceed.
    with path.open("rb") as file, PngImagePlugin.PngImageFile(file) as png:
        file.seek(24)
        bits, kind = file.read(2)
        shape, is_interlaced = (png.height, png.width, png_chunks.CHANNELS[kind]), bool(png.info.get("interlace"))
        check_size(path, shape, is_interlaced, DEFLATE * path.stat().st_size * 8 / bits)
        for name, parts in png_chunks.read(file):
            if name == b"eXIf":  # it may follow the pixels
                png.info["exif"] = b"".join(parts)
        facts = {"palette": _palette(png), "has_alpha": kind in (4, 6), "orientation": _orientation(png)}
        facts |= legend.facts(json.loads(png.info[legend.KEY])) if legend.KEY in png.info else {}

    def whole() -> np.ndarray:
        if bits == 16 and shape[2] > 1:  # Pillow would keep only the upper 8 bits
            return imagecodecs.png_decode(path.read_bytes())[:, :, : shape[2]]
        with PngImagePlugin.PngImageFile(path) as png:
            return np.asarray(png) // (255 // (2**bits - 1)) if bits in (2, 4) and not kind else np.asarray(png)

    decode = whole if is_interlaced else lambda: _png_bands(path, shape, bits)
    dtype, facts["bits"] = np.uint16 if bits == 16 else np.uint8, bits if bits < 8 and not kind else None
    clear = png.info.get("transparency")
    return _stored(path, shape, dtype, decode, _PILLOW_COPIES * is_interlaced, clear, format="PNG", **facts)


def _filtered_rows(path: Path, pitch: int, counts: list[int]) -> Iterator[bytes]:
    inflate, held = zlib.decompressobj(), b""
    with path.open("rb") as file:
        packed = (part for name, parts in png_chunks.read(file) if name == b"IDAT" for part in parts)
        for count in counts:
            parts, wanted = [], count * pitch
            while wanted:
                parts.append(inflate.decompress(held, wanted))
                held, wanted = inflate.unconsumed_tail, wanted - len(parts[-1])
                if not parts[-1] and not held and not (held := next(packed, b"")):
                    raise ValueError("its pixels end early")
            yield b"".join(parts)
        sum(1 for _ in packed)  # reaches the last checksum


def _png_bands(path: Path, shape: tuple[int, ...], bits: int) -> Iterator[np.ndarray]:
    """Each band becomes a small PNG for libpng, with the row above it in front, since its filters read that row."""
    height, width, channels = shape
    row_bytes = -(-width * channels * bits // 8)
    rows, above = max(_BAND_BYTES * bits // 8 // row_bytes, 1), bytes(row_bytes)
    counts = [min(rows, height - top) for top in range(0, height, rows)]
    for count, filtered in zip(counts, _filtered_rows(path, row_bytes + 1, counts), strict=True):
        header = png_chunks.header(count + 1, width if bits >= 8 else row_bytes, channels, max(bits, 8))
        pixels = png_chunks.pack(b"IDAT", zlib.compress(b"\0" + above + filtered, 0))
        band = imagecodecs.png_decode(header + pixels + png_chunks.pack(b"IEND"))[1:]
        above = band[-1].astype(band.dtype.newbyteorder(">")).tobytes()
        if bits < 8:
            shifts = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
            band = (band[:, :, None] >> shifts & 2**bits - 1).reshape(count, -1)[:, :width]
        yield band


def read_jpeg(path: Path) -> list[list[Stored]]:
    with JpegImagePlugin.JpegImageFile(path) as jpeg:
        shape, mode, orientation = (
            (jpeg.height, jpeg.width, min(len(jpeg.getbands()), 3)),
            jpeg.mode,
            _orientation(jpeg),
        )
    check_size(path, shape, True, _JPEG * path.stat().st_size)

    def decode() -> np.ndarray:
        # imagecodecs saves a copy, but only Pillow notices a cut file and turns CMYK into RGB.
        if mode != "CMYK" and (content := path.read_bytes()).endswith(b"\xff\xd9"):
            return imagecodecs.jpeg8_decode(content)
        with JpegImagePlugin.JpegImageFile(path) as jpeg:
            return np.asarray(jpeg.convert("RGB") if mode == "CMYK" else jpeg)

    copies = _PILLOW_COPIES if mode == "CMYK" or "progressive" in jpeg.info else 1.25
    return _stored(path, shape, np.uint8, decode, copies, format="JPEG", is_lossy=True, orientation=orientation)


def read_tga(path: Path) -> list[list[Stored]]:
    with TgaImagePlugin.TgaImageFile(path) as tga:
        shape, palette = (tga.height, tga.width, len(tga.getbands())), _palette(tga)
    has_alpha = shape[2] in (2, 4)
    check_size(path, shape, True, _RUN_LENGTH * path.stat().st_size)

    def decode() -> np.ndarray:
        with TgaImagePlugin.TgaImageFile(path) as tga:
            return np.asarray(tga)

    return _stored(path, shape, np.uint8, decode, _PILLOW_COPIES, format="TGA", palette=palette, has_alpha=has_alpha)
