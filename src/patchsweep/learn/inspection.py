"""Look at a file or a feed."""

import os
from pathlib import Path
from typing import Any, Unpack

from patchsweep.formats import files
from patchsweep.formats.readers.choice import Choice, Reading
from patchsweep.learn.describe import describe


def inspect(source: Any, out: files.PathLike | None = None, overwrite: bool = False, **reading: Unpack[Reading]) -> Any:
    """For a path, return a dict of what is in the image, labels, model or features there.

    For a feed, draw the batch that it would yield first, without moving it on. Return (3, y, x) uint8, and save it to
    `out`.

    >>> import numpy as np, patchsweep as ps
    >>> inspect(ps.RecordFeed(ps.Records.from_arrays(np.zeros((3, 1, 8, 8)), [0, 1, 1]))).shape
    (3, 127, 312)
    """
    if isinstance(source, str | os.PathLike):
        return describe(Path(source), Choice(**reading))
    from patchsweep.learn.batch_pictures import draw_batch  # which loads PyTorch

    return draw_batch(source, out, overwrite)
