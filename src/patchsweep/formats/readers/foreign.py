"""Name the format of a sound file that patchsweep does not read, so that it is not called damaged."""

import contextlib
import warnings
from pathlib import Path

import PIL.Image

from patchsweep.errors import FileError
from patchsweep.formats import files

_BY_START = {
    b"NRRD": "an NRRD",
    b"ZISRAW": "a CZI",
    b"\xda\xce\xbe\x0a": "an ND2",
    b"\x89HDF": "an HDF5",
    b"ObjectType": "a MetaImage",
    b"%PDF": "a PDF",
    b"PK\x03\x04": "a ZIP",
    b"\xff\x0a": "a JPEG XL",
}
_DICOM_AT = 128


def _kind(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(_DICOM_AT + 4)
    if kind := next((kind for mark, kind in _BY_START.items() if start.startswith(mark)), None):
        return kind
    if start[_DICOM_AT:] == b"DICM":
        return "a DICOM"
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), PIL.Image.open(path) as picture:
        return f"a {picture.format}"
    return None


def refusal(path: Path) -> Exception:
    """The error for a file whose start is that of no format that is read."""
    kind = _kind(path)
    if not kind and (files.suffix(path) in files.IMAGE_SUFFIXES or not path.stat().st_size):
        return ValueError("it does not start as its format does")
    cause = f"is {kind} file, which patchsweep does not read" if kind else "is in no format that patchsweep reads"
    return FileError(f"{path}: {cause}; save it as TIFF, OME-TIFF, PNG or NIfTI")
