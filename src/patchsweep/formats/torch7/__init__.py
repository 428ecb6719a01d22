"""Read the files that Torch7's `torch.save` wrote: networks, tensors and tables. No Lua is ever run."""

from pathlib import Path
from typing import Any

from patchsweep.formats.files import PathLike, reading
from patchsweep.formats.torch7.layers import Translator, is_layer
from patchsweep.formats.torch7.objects import Instance, Table, read_objects

KIND = "a Torch7 file"
_DEEPEST_DATA = 100


def load_torch7(path: PathLike) -> Any:
    """An `nn.Module` for a network, else tensors, lists, dicts, numbers and text. Binary and ASCII files both work.

    A network comes in eval mode and in its own precision. Its layers are named from "1", as Torch7 prints
    them. CUDA tensors come to the processor. A Lua function becomes None, and an object that is no layer
    becomes a dict of its fields, with its class under "__class__".
    """
    path = Path(path)
    with reading(path, KIND):
        return _plain(read_objects(path), Translator(path), {}, 0)


def _plain(value: Any, translator: Translator, done: dict[Any, Any], depth: int) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    if not isinstance(value, Table | Instance):
        return value
    if value in done:
        return done[value]
    if depth > _DEEPEST_DATA:
        raise ValueError(f"its tables are nested past the limit of {_DEEPEST_DATA}")
    if isinstance(value, Instance) and is_layer(value):
        done[value] = translator.build(value).eval()
    elif isinstance(value, Table) and (items := value.as_list()) is not None:
        done[value] = []  # it may hold itself
        done[value].extend(_plain(item, translator, done, depth + 1) for item in items)
    else:
        done[value] = {"__class__": value.name} if isinstance(value, Instance) else {}
        for key, item in (value.fields if isinstance(value, Instance) else value).items():
            key = _plain(key, translator, done, depth + 1) if isinstance(key, float) else key
            done[value][key] = _plain(item, translator, done, depth + 1)
    return done[value]
