"""Find the patch networks in a Torch7 file: in a checkpoint's table, and among the branches of a ParallelTable."""

from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import ArgumentError, FileError, whole_number
from patchsweep.formats.torch7.fields import Fields
from patchsweep.formats.torch7.layers import is_layer
from patchsweep.formats.torch7.objects import Instance, Table, read_objects


def _network_in(stored: Any, path: Path) -> Instance:
    """The file's object, or the one network in a checkpoint's table."""
    candidates = stored.values() if isinstance(stored, Table) else [stored]
    networks = [each for each in candidates if isinstance(each, Instance) and is_layer(each)]
    if len(networks) != 1:
        raise FileError(f"{path}: holds {len(networks) or 'no'} networks, but one is needed")
    return networks[0]


def read_branches(path: Path, branch: Any, scales: int) -> list[Instance]:
    """A ParallelTable takes a table of inputs, so it is the network or lies at its very start."""
    table = network = _network_in(read_objects(path), path)
    for _ in range(8):
        if Fields(table, False).kind in ("Sequential", "DataParallelTable"):
            table = next(iter(Fields(table, False).listed("modules")), table)
    if Fields(table, False).kind != "ParallelTable":
        if branch is not None:
            raise ArgumentError(f"{path}: branch={branch!r} needs a network that starts with a ParallelTable")
        return [network]
    branches = Fields(table, False).listed("modules")
    if branch is None and table is network and len(branches) == scales:
        return branches
    numbers = [] if branch is None else [whole_number("branch", number) for number in np.ravel(branch).tolist()]
    if not numbers or max(numbers) > len(branches):
        raise ArgumentError(
            f"{path}: starts with a ParallelTable; pick one of its branches with --branch 1 to {len(branches)}"
        )
    return [branches[number - 1] for number in numbers]
