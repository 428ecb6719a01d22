"""The other files that an image is read from: GDAL's sidecars, and the members of a multi-file TIFF."""

import contextlib
import glob
import html
import logging
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import tifffile

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
_PLACING_TAGS = (b"<GeoTransform", b"<SRS", b"<GCPList")
_MASKING_TAGS = (b"<NoDataValue", b"NODATA_VALUES")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_is_reading = ContextVar("is_reading", default=False)

for _name in ("tifffile", "nibabel.global"):
    logging.getLogger(_name).addFilter(lambda _: not _is_reading.get())


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Mute the readers' logs on this thread. A fault that matters is found in the file's structure, and raised."""
    token = _is_reading.set(True)
    try:
        yield
    finally:
        _is_reading.reset(token)


def open_tiff(path: Path, omexml: str | None = None) -> tifffile.TiffFile:
    """Open a TIFF. One odd byte in its description, as in a name, would otherwise cost it its axes."""
    tiff = tifffile.TiffFile(path, omexml=omexml)
    if tiff.pages and isinstance(said := tiff.pages.first.tags.valueof("ImageDescription"), str | bytes):
        text = said.decode(errors="replace") if isinstance(said, bytes) else said
        tiff.pages.first.description = _NOT_IN_XML.sub("", text)
    return tiff


def _beside(stem: str, *endings: str) -> list[Path]:
    """The first of these files that exists, with its ending in either letter case."""
    names = (stem + spelled for ending in endings for spelled in (ending, ending.upper()))
    found = next((name for name in names if os.access(name, os.F_OK) and Path(name).is_file()), None)
    return [Path(found)] if found else []  # paths are slow to make, and most images have no sidecar


def _aux_xml(image: Path, tags: tuple[bytes, ...]) -> list[Path]:
    """QGIS leaves an .aux.xml of statistics beside every raster, which does not count."""
    return [file for file in _beside(str(image), ".aux.xml") if any(map(file.read_bytes().__contains__, tags))]


def world_file(image: Path) -> list[Path]:
    ending = image.suffix.lower()
    return _beside(str(image).removesuffix(image.suffix), f"{ending[:2]}{ending[-1:]}w", f"{ending}w", ".wld")


def placing_aux_xml(image: Path) -> list[Path]:
    return _aux_xml(image, _PLACING_TAGS)


def masking_aux_xml(image: Path) -> list[Path]:
    return _aux_xml(image, _MASKING_TAGS)


def mask_file(image: Path) -> list[Path]:
    return _beside(str(image), ".msk")


def metadata_file(image: Path, xml: str) -> list[Path]:
    """The file that holds the OME-XML of a member that has only pixels."""
    names = re.findall(r'<(?:\w+:)?BinaryOnly\b[^>]*\bMetadataFile="([^"]+)"', xml)
    return [file for name in names if (file := image.with_name(Path(html.unescape(name)).name)).is_file()]


def ome_xml(image: Path, tiff: tifffile.TiffFile) -> str:
    """The OME-XML that describes an open TIFF's planes, wherever it is kept."""
    xml = tiff.ome_metadata or ""
    for holder in metadata_file(image, xml):
        if holder.suffix.lower() not in TIFF_SUFFIXES:
            return holder.read_text("utf-8-sig")
        with open_tiff(holder) as described:
            return described.ome_metadata or ""
    return xml


def _ome_members(image: Path, tiff: tifffile.TiffFile) -> list[Path]:
    """A file that was renamed still knows itself by its UUID, and its old name is then another image's."""
    own_xml = tiff.ome_metadata or ""
    own = re.search(r'<(?:\w+:)?OME\b[^>]*\bUUID="([^"]+)"', own_xml)
    named = dict(re.findall(r'<(?:\w+:)?UUID FileName="([^"]+)">\s*([^<\s]*)', ome_xml(image, tiff)))
    names = sorted(html.unescape(name) for name, uuid in named.items() if not own or uuid != own[1])
    return [*metadata_file(image, own_xml), *(image.parent / name for name in names)]


def _micromanager_members(image: Path) -> list[Path]:
    """Micro-Manager goes on in NAME_1.ome.tif, NAME_2.ome.tif and so on when NAME.ome.tif is full."""
    name = image.name.removesuffix(".ome.tif")
    for first in (re.sub("_[0-9]+$", "", name), name):
        if image.with_name(f"{first}.ome.tif").is_file():
            found = image.parent.glob(f"{glob.escape(first)}*.ome.tif")
            return sorted(file for file in found if re.fullmatch(r"(_[0-9]+)?\.ome\.tif", file.name[len(first) :]))
    return []


def members(image: Path) -> list[Path]:
    """The other files of a multi-file TIFF. A file that can't be read has none, and fails when it is opened."""
    if image.suffix.lower() not in TIFF_SUFFIXES or not os.path.isfile(image):  # noqa: PTH113  # this never raises
        return []
    with contextlib.suppress(Exception), quietly(), open_tiff(image) as tiff:
        found = _micromanager_members(image) if tiff.is_mmstack else _ome_members(image, tiff)
        return [file for file in dict.fromkeys(found) if file != image and file.is_file()]
    return []


def of(image: Path) -> list[Path]:
    """Every file or folder beside an image on which its pixels or its place depend."""
    tiles = [image.with_suffix("")] if image.suffix.lower() == ".mrxs" else []
    sidecars = [*world_file(image), *_aux_xml(image, _PLACING_TAGS + _MASKING_TAGS), *mask_file(image)]
    return [*sidecars, *tiles, *members(image)]
