"""Checked access to the fields of a stored layer."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patchsweep.formats.torch7.modules import Axis
from patchsweep.formats.torch7.objects import Instance, Table

_LARGEST_SIZE = 1 << 28
_LARGEST_WINDOW = 4096


@dataclass(frozen=True)
class Fields:
    """Each method raises ValueError for a field that is missing or makes no sense. `default` is for older files."""

    instance: Instance
    is_batched: bool

    @property
    def kind(self) -> str:
        return self.instance.name.partition(".")[2]

    @property
    def axis_letters(self) -> str:
        """Torch7's arguments run time, width, height, but its tensors run time, height, width."""
        return "THW" if self.kind.startswith("Volumetric") else "HW"

    def _bad(self, key: str) -> ValueError:
        return ValueError(f"a {self.instance.name} has a missing or impossible {key}")

    def __contains__(self, key: str) -> bool:
        return self.instance.fields.get(key) is not None

    def flag(self, key: str, default: bool = False) -> bool:
        return self.instance.fields[key] is not False if key in self else default

    def text(self, key: str) -> str:
        return value if isinstance(value := self.instance.fields.get(key), str) else ""

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self.instance.fields.get(key, default)
        if type(value) not in (float, int) or math.isnan(value):
            raise self._bad(key)
        return float(value)

    def whole(self, key: str, default: int | None = None, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        if not (value := self.number(key, default)).is_integer() or not least <= value <= most:
            raise self._bad(key)
        return int(value)

    def signed(self, key: str, default: int | None = None) -> int:
        return self.whole(key, default, -_LARGEST_WINDOW * 16, _LARGEST_WINDOW * 16)

    def per_axis(self, prefix: str, default: int | None = None) -> list[int]:
        least = int(default != 0)
        return [self.whole(prefix + letter, default, least, _LARGEST_WINDOW) for letter in self.axis_letters]

    def padding(self) -> list[int]:
        if "padding" in self and "padW" not in self:
            return [self.whole("padding", None, 0, _LARGEST_WINDOW)] * len(self.axis_letters)
        return self.per_axis("pad", 0)

    def axis(self, key: str, sample_key: str = "nInputDims", default: int | None = None) -> Axis:
        return Axis(self.signed(key, default), self.sample_axes(sample_key), self.is_batched)

    def sample_axes(self, key: str) -> int | None:
        return self.whole(key, most=32) if key in self else None

    def sizes(self, key: str) -> list[int]:
        value = self.instance.fields.get(key)
        if not isinstance(value, Tensor) or value.dtype != torch.int64 or value.ndim != 1 or len(value) > 32:
            raise self._bad(key)
        if not all(size == -1 or 0 < size <= _LARGEST_SIZE for size in value.tolist()):
            raise self._bad(key)
        return value.tolist()

    def tensor(self, key: str, shape: list[int] | None = None) -> Tensor:
        """With any shape that has the right number of values, since Torch7 folds its weights into matrices."""
        value = self.instance.fields.get(key)
        if not isinstance(value, Tensor) or not value.numel() or value.numel() != math.prod(shape or value.shape):
            raise self._bad(key)
        return value

    def layer(self, key: str) -> Instance:
        if not isinstance(value := self.instance.fields.get(key), Instance):
            raise self._bad(key)
        return value

    def listed(self, key: str, kind: type = Instance, most: int = 10_000) -> list[Any]:
        table = self.instance.fields.get(key)
        items = table.as_list() if isinstance(table, Table) and len(table) <= most else None
        if items is None or not all(isinstance(item, kind) for item in items):
            raise self._bad(key)
        return items
