"""Write NIfTI, with the source's affine."""

import contextlib
import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import extra
from patchsweep.formats import legend
from patchsweep.formats.ownership import NOTE
from patchsweep.formats.placement import UNITS, Form
from patchsweep.formats.readers.arrays import nifti_comment
from patchsweep.formats.writers.series import Series

_LONGEST_SIDE = 32767  # in NIfTI-1
_ALIGNED = 2  # NIfTI's code for a space that is another file's
_UNITS = {"um": "micron", "mm": "mm", "m": "meter"}


def _header(nibabel: Any, series: Series, axes: str, note: str) -> Any:
    image, placement, shape = series.image, series.image.placement, series.shape(axes)
    header = (nibabel.Nifti1Header if max(shape) <= _LONGEST_SIDE else nibabel.Nifti2Header)()
    header.set_data_dtype("RGB" if series.is_rgb else image.dtype)
    header.set_data_shape(shape)
    unit = placement.unit if placement.unit in _UNITS or placement.unit not in UNITS else "um"
    factor = UNITS[placement.unit][0] if unit != placement.unit else 1
    plain = np.diag([*np.nan_to_num(np.multiply(placement.spacing[::-1], factor), nan=1), 1])
    plain[:3, 3] = np.multiply(placement.origin[::-1], factor)
    sform, qform = placement.forms or [Form(plain, _ALIGNED)] * 2
    header.set_sform(*sform)
    header.set_qform(*qform)
    header["pixdim"][4] = placement.seconds or 1
    header.set_xyzt_units(_UNITS.get(unit), "sec" if placement.seconds else None)
    header.set_intent("label" if image.class_names and not series.is_rgb else "none")
    comment = json.dumps({NOTE: note, legend.KEY: legend.of(image), "channels": image.channel_names})
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", comment.encode()))
    return header


def write(path: Path, found: list[Series], note: str) -> None:
    """Channels are the fourth axis, where viewers show them, unless time is."""
    [series] = found
    later = "".join(axis for axis in "TC"[: 2 - series.is_rgb] if axis in series.axes)
    has_depth = later or "Z" in series.axes or series.image.placement.sizes(3)
    header = _header(extra("nibabel", path), series, ("XYZ" if has_depth else "XY") + later, note)
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(path.open("wb"))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0))
        header.write_to(file)
        file.write(bytes(header.get_data_offset() - file.tell()))
        for band in series.rows("TZYXC" if series.is_rgb else "CTZYX"):
            file.write(band.data)


def read_note(path: Path) -> str | None:
    return nifti_comment(extra("nibabel", path).load(path).header).get(NOTE)
