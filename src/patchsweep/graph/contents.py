"""What each tensor of a traced run holds, following changes in place through any tensor that shares its memory."""

from typing import Generic, NamedTuple, TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Value = TypeVar("Value")


def version(tensor: Tensor) -> int:
    """A count that rises with each change in place. `tensor.data` has a count of its own."""
    return 0 if tensor.is_inference() else tensor._version


def memory_of(tensor: Tensor) -> object:
    """An object that is the same for all tensors that share memory."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # a sparse tensor has none
        return tensor


def _placement(tensor: Tensor) -> tuple[object, ...]:
    return (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype) if not tensor.is_sparse else ()


class _Entry(NamedTuple, Generic[Value]):
    value: Value
    version: int
    views: dict[tuple[object, ...], Value]  # those of its memory at the time


class Contents(Generic[Value]):
    """Maps tensors to values, and keeps no tensor alive."""

    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()
        self._views = WeakIdKeyDictionary()  # for each memory, the values by their placement since the last write

    def __len__(self) -> int:
        """The number of blocks of memory that hold a value and are still in use."""
        return len(self._views)

    def __contains__(self, tensor: Tensor) -> bool:
        """Whether its memory holds any value."""
        return memory_of(tensor) in self._views

    def put(self, tensor: Tensor, value: Value) -> None:
        views = self._views.setdefault(memory_of(tensor), {})
        views[_placement(tensor)] = value
        self._entries[tensor] = _Entry(value, version(tensor), views)

    def overwrite(self, tensor: Tensor) -> None:
        """Forget the values of all tensors that share this one's memory."""
        self._views[memory_of(tensor)] = {}

    def latest(self, tensor: Tensor) -> Value | None:
        """The last value that was put for this very tensor, current or not. It calls no function of PyTorch's."""
        entry = self._entries.get(tensor)
        return entry and entry.value

    def own(self, tensor: Tensor) -> Value | None:
        """The value that was put for this very tensor, unless its memory has been written since."""
        entry = self._entries.get(tensor)
        is_current = entry and entry.version == version(tensor) and entry.views is self._views.get(memory_of(tensor))
        return entry.value if is_current else None

    def of_twin(self, tensor: Tensor) -> Value | None:
        """The current value of another tensor that covers the same memory in the same order."""
        views, entry = self._views.get(memory_of(tensor), {}), self._entries.get(tensor)
        return None if entry and entry.views is views else views.get(_placement(tensor))
