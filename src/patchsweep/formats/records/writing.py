"""Write records as a .npy file, a few at a time."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

_HEADER_BYTES = 128  # NumPy pads a header to this, whatever the number of records


def write_array(path: Path, parts: Iterable[np.ndarray]) -> None:
    """Join (N, ...) arrays of one type. Plain writes report a full disk, where a mapped file would crash."""
    with path.open("wb") as file:
        file.seek(_HEADER_BYTES)
        count = 0
        for part in parts:
            file.write(np.ascontiguousarray(part).data)
            count += len(part)
        file.seek(0)
        header = {"descr": part.dtype.str, "fortran_order": False, "shape": (count, *part.shape[1:])}
        np.lib.format.write_array_header_1_0(file, header)
        assert file.tell() == _HEADER_BYTES
