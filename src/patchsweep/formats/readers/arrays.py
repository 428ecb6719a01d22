"""Read files that are a header and one array: NumPy's and NIfTI."""

import gzip
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import extra
from patchsweep.formats import lazy, legend
from patchsweep.formats.chunks import bare, chunked
from patchsweep.formats.images import DEFLATE, check_size
from patchsweep.formats.lazy import Lazy
from patchsweep.formats.placement import Form, Placement, in_seconds
from patchsweep.formats.readers.stored import Stored, unnamed_axes

_BAND_VALUES = 1 << 20


def read_npy(path: Path) -> list[list[Stored]]:
    mapped = np.load(path, "r", allow_pickle=False)
    check_size(path, mapped.shape)
    order = range(mapped.ndim)[:: 1 if mapped.flags.c_contiguous else -1]
    pixels = bare(path.absolute(), mapped.offset, tuple(mapped.shape[axis] for axis in order), mapped.dtype)
    return [[Stored(lazy.arranged(pixels, order), unnamed_axes(mapped.shape), {"format": "NumPy"}, is_named=False)]]


def _zipped(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Lazy:
    def bands(_: Any) -> Iterator[np.ndarray]:
        with gzip.open(path) as file:
            file.seek(offset)
            for start in range(0, math.prod(shape), _BAND_VALUES):
                count = min(_BAND_VALUES, math.prod(shape) - start)
                yield np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
            file.read(1)  # reaches the checksum

    return chunked(shape, dtype, shape, bands, copies=0)


def nifti_comment(header: Any) -> dict[str, Any]:
    """What patchsweep put in an extension, if it wrote the file."""
    comments = (each.content for each in header.extensions if each.content.startswith(b'{"patchsweep"'))
    return json.loads(next(comments, b"{}"))


def _forms(header: Any) -> tuple[Form, Form]:
    """A form that is not set holds the voxels' sizes, which a qform is written from."""
    plain = np.diag([*np.abs(header["pixdim"][1:4]).tolist(), 1])
    sform, qform = (
        Form(matrix if code else plain, int(code))
        for matrix, code in (header.get_sform(coded=True), header.get_qform(coded=True))
    )
    return sform, qform


def read_nifti(path: Path) -> list[list[Stored]]:
    """Its axes are stored last to first, so nibabel's (i, j, k) are x, y and z."""
    volume, is_zipped = extra("nibabel", path).load(path), path.suffix.lower() == ".gz"
    header, proxy = volume.header, volume.dataobj
    colours = len(proxy.dtype.names or ())
    dtype, shape = (np.dtype(np.uint8), (*proxy.shape[::-1], colours)) if colours else (proxy.dtype, proxy.shape[::-1])
    check_size(path, shape, most_held=(DEFLATE if is_zipped else 1) * path.stat().st_size / dtype.itemsize)
    pixels = (_zipped if is_zipped else bare)(path.absolute(), proxy.offset, shape, dtype)
    if (scaling := np.array([proxy.slope, proxy.inter], np.float32)).tolist() != [1, 0] and not colours:
        pixels = lazy.mapped(lambda values: values.astype(np.float32) * scaling[0] + scaling[1], len(shape), pixels)
    (unit, time_unit), zooms = header.get_xyzt_units(), [float(str(zoom)) for zoom in header.get_zooms()] + [0.0] * 2
    placement = Placement.of(
        zooms[2::-1],
        ["mm" if unit == "unknown" else unit] * 3,
        seconds=in_seconds(zooms[3], time_unit),
        forms=_forms(header),
    )
    facts = {"placement": placement, "format": "NIfTI", "has_alpha": colours == 4}
    facts["rounding"] = abs(float(scaling[0])) if scaling.tolist() != [1, 0] and dtype.kind != "f" else 0.0
    facts |= legend.facts(nifti_comment(header).get(legend.KEY, {}))
    return [[Stored(pixels, "XYZTC??"[: len(proxy.shape)][::-1] + "S" * bool(colours), facts)]]
