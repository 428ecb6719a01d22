"""Recognise other programs' files of weights, so that a sound one is not called damaged."""

import zipfile
from pathlib import Path

from patchsweep.errors import FileError
from patchsweep.formats import files

_OLD_PYTORCH, _ZIP, _HDF5, _PROTOBUF = b"\x80\x02\x8a\x0a", b"PK\x03\x04", b"\x89HDF", b"\x08"  # how each starts


def _kind(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(4)
    if start == _ZIP:
        with zipfile.ZipFile(path) as archive:
            return "a PyTorch" if any(name.endswith("data.pkl") for name in archive.namelist()) else "a ZIP"
    if start.startswith(_PROTOBUF) and files.suffix(path) == ".onnx":
        return "an ONNX"
    return {_OLD_PYTORCH: "a PyTorch", _HDF5: "an HDF5"}.get(start)


def refuse_other_weights(path: Path) -> None:
    with files.reading(path, "a network"):
        kind = _kind(path)
    if kind:
        raise FileError(
            f"{path}: is {kind} file, which patchsweep does not read as a network; write a function that builds yours"
            " in PyTorch and loads its weights, and make a model with patchsweep convert MODULE:FUNCTION"
        )
