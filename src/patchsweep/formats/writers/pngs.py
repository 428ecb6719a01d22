"""Write PNG, band after band."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ExifTags

from patchsweep.formats import legend, png_chunks
from patchsweep.formats.ownership import NOTE
from patchsweep.formats.writers.series import Series


def write(path: Path, found: list[Series], note: str) -> None:
    [series] = found
    image, (height, width, channels) = series.image, series.shape("YXC")
    has_palette = image.palette is not None and image.dtype == np.uint8
    has_legend = image.class_names or image.orientation != 1
    texts = {NOTE: note} | ({legend.KEY: json.dumps(legend.of(image))} if has_legend else {})
    per_metre = 1e6 / image.placement.micrometres()[:0:-1]
    with path.open("wb") as file:
        file.write(png_chunks.header(height, width, channels, 8 * image.dtype.itemsize, has_palette))
        if has_palette and image.palette is not None:
            file.write(png_chunks.pack(b"PLTE", image.palette[:256].tobytes()))
        if ((per_metre > 1000) & (per_metre < 2**31)).all():
            file.write(png_chunks.pack(b"pHYs", struct.pack(">IIB", *per_metre.round().astype(int), 1)))
        if image.orientation != 1:
            (exif := PIL.Image.Exif())[ExifTags.Base.Orientation] = image.orientation
            file.write(png_chunks.pack(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")))
        file.writelines(png_chunks.pack(b"tEXt", f"{key}\0{text}".encode()) for key, text in texts.items())
        deflate, above = zlib.compressobj(1, strategy=zlib.Z_RLE), np.uint8(0)
        for band in series.rows("TZYXC"):
            rows = band.astype(band.dtype.newbyteorder(">"), copy=False).reshape(band.shape[2], -1).view(np.uint8)
            filtered = np.full((len(rows), rows.shape[1] + 1), 2, np.uint8)  # filter 2: less the row above
            filtered[0, 1:], above = rows[0] - above, rows[-1]
            np.subtract(rows[1:], rows[:-1], filtered[1:, 1:])
            file.write(png_chunks.pack(b"IDAT", deflate.compress(filtered.data)))
        file.writelines([png_chunks.pack(b"IDAT", deflate.flush()), png_chunks.pack(b"IEND")])


def read_note(path: Path) -> str | None:
    with path.open("rb") as file:
        texts = [b"".join(parts).split(b"\0", 1) for name, parts in png_chunks.read(file) if name == b"tEXt"]
    return next((text.decode() for key, text in texts if key == NOTE.encode()), None)
