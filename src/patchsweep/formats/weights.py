"""Recognise other programs' files of weights, so that a sound one is not called damaged."""

import zipfile
from pathlib import Path

from patchsweep.errors import FileError
from patchsweep.formats import files

_PICKLE_START = b"\x80\x02\x8a\x0a"  # of a file from PyTorch before 1.6


def _is_from_pytorch(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(len(_PICKLE_START))
    if start != b"PK\x03\x04":
        return start == _PICKLE_START
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("data.pkl") for name in archive.namelist())


def refuse_other_weights(path: Path) -> None:
    with files.reading(path, "a network"):
        if _is_from_pytorch(path):
            raise FileError(
                f"{path}: is a PyTorch file, which patchsweep does not read; write a function that builds the network"
                " and loads these weights, and make a model of it with patchsweep convert MODULE:FUNCTION"
            )
    if kind := {".onnx": "an ONNX", ".h5": "a Keras", ".keras": "a Keras", ".ilp": "an ilastik"}.get(
        files.suffix(path)
    ):
        raise FileError(f"{path}: is {kind} file by its name, which patchsweep does not read as a network")
