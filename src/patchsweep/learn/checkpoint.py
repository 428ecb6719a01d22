"""Everything that a run needs to go on exactly, in one safetensors file."""

import contextlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from patchsweep.errors import FileError
from patchsweep.formats import atomic, files
from patchsweep.learn.model_file import checksum

FORMAT_VERSION = 1
_KEY = "patchsweep-checkpoint"


def write(path: Path, progress: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    description = {"format_version": FORMAT_VERSION, "progress": progress, "checksum": checksum(progress, copies)}
    with atomic.writing(path) as (partial,):
        partial.write_bytes(safetensors.torch.save(copies, {_KEY: json.dumps(description)}))


def remove_if_of(path: Path, run: str) -> None:
    """A run that is killed just after saving its model leaves its checkpoint."""
    with contextlib.suppress(FileError):
        if read(path)[0].get("run") == run:
            path.unlink()


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with files.reading(path, "a checkpoint"), safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()[_KEY])
        files.check_version(path, description, FORMAT_VERSION)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if description["checksum"] != checksum(description["progress"], tensors):
            raise ValueError("its checksum does not match")
        return description["progress"], tensors
