"""What an engine is asked to do, whichever device it runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchsweep.geometry import Region

Sink = Callable[[np.ndarray, int], None]  # takes the (batch, *size, F) result while it lasts, with so many threads


@dataclass(frozen=True)
class Task:
    """A tile of a graph's output, the (C, batch, *size) input that it needs, and where its result goes.

    The sink may run on any thread. An engine then calls `finish` on the caller's, task after task, and yields that.
    """

    tile: Region
    pixels: np.ndarray
    sink: Sink
    finish: Callable[[], Any]
