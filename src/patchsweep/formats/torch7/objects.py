"""Torch7's serialisation: a stream of typed objects, in binary or as text, that may refer to earlier ones.

Every count is checked against the bytes that are left before anything is allocated for it.
"""

import codecs
import io
import math
import re
import struct
import warnings
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

_NIL, _NUMBER, _STRING, _TABLE, _INSTANCE, _BOOLEAN, _OLDEST_FUNCTION, _OLD_FUNCTION, _FUNCTION = range(9)
_DEEPEST = 50_000  # a graph of layers nests several levels for each of its nodes
_MOST_AXES, _MOST_EXPANDED = 32, 1 << 28
_TYPES = {
    "Float": "f4",
    "Double": "f8",
    "Half": "f2",
    "Long": "i8",
    "Int": "i4",
    "Short": "i2",
    "Char": "i1",
    "Byte": "u1",
}
_ARRAY = re.compile(rf"torch\.(?:Cuda|CudaHost|Cl)?({'|'.join(_TYPES)}|)(Tensor|Storage)")
_WORD = re.compile(rb"\s*(\S{1,400})[ \t]*\n?")
_LINE = re.compile(rb"\s*([^\n]*)\n?")
_WINDOWS_SPECIALS = re.compile(rb"1\.#(INF|IND|[QS]NAN)0*|nan\(s?[a-z]*\)")


class Table(dict[Any, Any]):
    """A Lua table. It is known by its identity, since it may be a key or hold itself."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def as_list(self) -> list[Any] | None:
        """The values, if the keys are 1, 2, 3 and so on."""
        is_list = all(type(key) is float and key.is_integer() and 1 <= key <= len(self) for key in self)
        return [self[number + 1] for number in range(len(self))] if is_list else None


@dataclass(eq=False)
class Instance:
    """An object of a Lua class."""

    name: str
    fields: Table = field(default_factory=Table, repr=False)


class _Binary:
    def __init__(self, file: io.BufferedIOBase, long_bytes: int) -> None:
        self._file, self._size, self._long, self.at = file, file.seek(0, io.SEEK_END), f"i{long_bytes}", 0

    def _advance(self, size: int) -> None:
        if not 0 <= size <= self._size - self.at:
            raise ValueError(f"{size:,} bytes are expected at byte {self.at:,} of {self._size:,}")
        self._file.seek(self.at)
        self.at += size

    def integer(self) -> int:
        return struct.unpack("<i", self.raw(4))[0]

    def number(self) -> float:
        return struct.unpack("<d", self.raw(8))[0]

    def raw(self, size: int) -> bytes:
        self._advance(size)
        return self._file.read(size)

    def array(self, count: int, dtype: str) -> np.ndarray:
        stored = np.dtype("<" + (self._long if dtype == "i8" else dtype))
        self._advance(count * stored.itemsize)
        values = np.empty(count, stored)
        if self._file.readinto(values.data) < values.nbytes:
            raise ValueError("it shrank while it was read")
        return values.astype(dtype, copy=False)

    def is_finished(self) -> bool:
        return self.at == self._size


class _Text(_Binary):
    """Each value or array is a line. Strings and byte arrays are as in a binary file."""

    def __init__(self, text: bytes) -> None:
        line_end = re.search(rb"\r\n?|\n", text)  # the first tells, since strings may hold any bytes
        self.data = text.removeprefix(codecs.BOM_UTF8).replace(line_end[0] if line_end else b"\n", b"\n")
        super().__init__(io.BytesIO(self.data), 8)

    def _word(self) -> bytes:
        if not (match := _WORD.match(self.data, self.at)):
            raise ValueError("it ends too soon" if self.at else "it is empty")
        self.at = match.end()
        return match[1]

    def integer(self) -> int:
        return int(self._word())

    def number(self) -> float:
        return float(_in_c_spelling(self._word()))

    def array(self, count: int, dtype: str) -> np.ndarray:
        if not count or dtype[1] == "1":
            return super().array(count, dtype)
        match = _LINE.match(self.data, self.at)
        assert match
        with warnings.catch_warnings(action="error"):  # older NumPy only warns of what it can't read
            values = np.fromstring(_in_c_spelling(match[1]), "f8" if dtype[0] == "f" else "i8", sep=" ")
        if len(values) != count:
            raise ValueError(f"{count:,} numbers are expected at byte {self.at:,}, but the line has {len(values):,}")
        self.at = match.end()
        with np.errstate(over="ignore"):
            return values.astype(dtype)

    def is_finished(self) -> bool:
        return not self.data[self.at :].strip()


def _in_c_spelling(numbers: bytes) -> bytes:
    """C's printf follows the user's locale, and on Windows has its own words for infinity and NaN."""
    if b"#" in numbers or b"(" in numbers:
        numbers = _WINDOWS_SPECIALS.sub(lambda match: b"inf" if match[1] == b"INF" else b"nan", numbers)
    return numbers.replace(b",", b".")


Reading = Generator[None, Any, Any]  # yields to ask for the next object


class _Parser:
    def __init__(self, stream: _Binary) -> None:
        self._stream = stream
        self._seen: dict[int, Any] = {}

    def parse(self) -> Any:
        """Objects nest on a stack of their own, which may be far deeper than Python's."""
        stack, value = [self._object()], None
        while stack:
            try:
                stack[-1].send(value)
            except StopIteration as finished:
                stack.pop()
                value = finished.value
            else:
                stack.append(self._object())
                value = None
                if len(stack) > _DEEPEST:
                    raise ValueError(f"its objects are nested past the limit of {_DEEPEST:,}")
        if not self._stream.is_finished():
            raise ValueError(f"there is more after its object, at byte {self._stream.at:,}")
        return value

    def _string(self) -> str:
        return self._stream.raw(self._stream.integer()).decode(errors="surrogateescape")

    def _long(self) -> int:
        return int(self._stream.array(1, "i8")[0])

    def _object(self) -> Reading:
        stream = self._stream
        kind = stream.integer()
        if kind in (_NIL, _NUMBER, _STRING, _BOOLEAN):
            readers = {_NUMBER: stream.number, _STRING: self._string, _BOOLEAN: lambda: stream.integer() == 1}
            return readers[kind]() if kind != _NIL else None
        if not 0 <= kind <= _FUNCTION:
            raise ValueError(f"it has an object of unknown type {kind} before byte {stream.at:,}")
        index = -1 if kind == _OLDEST_FUNCTION else stream.integer()
        if index in self._seen and kind != _OLDEST_FUNCTION:
            return self._seen[index]
        self._seen[index] = None
        if kind == _TABLE:
            self._seen[index] = table = Table()
            for _ in range(stream.integer()):
                key = yield
                table[key] = yield
        elif kind == _INSTANCE:
            yield from self._instance(index)
        else:
            stream.raw(stream.integer())  # the bytecode is passed over
            yield  # as are its upvalues
        return self._seen[index]

    def _instance(self, index: int) -> Reading:
        name = self._string()
        version, name = (name, self._string()) if name.startswith("V ") else ("V 0", name)
        if not (array := _ARRAY.fullmatch(name)):
            self._seen[index] = instance = Instance(name)
            if name == "nn.DataParallelTable" and version not in ("V 0", "V 1"):
                yield  # its devices come first
            instance.fields = yield
            if not isinstance(instance.fields, Table):
                raise ValueError(f"it has a {name[:80]}, which is written in a way of its own")
        elif array[2] == "Storage":
            self._seen[index] = torch.from_numpy(self._stream.array(self._long(), _TYPES[array[1] or "Float"]))
        else:
            if not 0 <= (axes := self._stream.integer()) <= _MOST_AXES:
                raise ValueError(f"it has a tensor with {axes} axes")
            size, stride = (self._stream.array(axes, "i8").tolist() for _ in range(2))
            offset = self._long() - 1
            self._seen[index] = _tensor((yield), size, stride, offset, _TYPES[array[1] or "Float"])


def _tensor(storage: Any, size: list[int], stride: list[int], offset: int, dtype: str) -> torch.Tensor:
    if not size or storage is None or 0 in size:
        return torch.from_numpy(np.empty(0, dtype))
    if not isinstance(storage, torch.Tensor) or storage.shape != (
        storage.untyped_storage().nbytes() // storage.itemsize,
    ):
        raise ValueError("a tensor's storage is something else")
    last = offset + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if min(*size, *stride, offset) < 0 or last >= len(storage) or math.prod(size) > max(len(storage), _MOST_EXPANDED):
        raise ValueError(f"a tensor of size {size} does not fit its storage of {len(storage):,}")
    return storage.as_strided(size, stride, offset)


def read_objects(path: Path) -> Any:
    """A file's object: None, a bool, a float, text, a Tensor, a Table or an Instance. Damage raises ValueError."""
    with path.open("rb") as file:
        if b"\0" not in file.read(4):  # a binary file starts with a small 32-bit number
            return _Parser(_Text(path.read_bytes())).parse()
        # Nothing records the size of a long, which was 4 bytes on Windows and on 32-bit machines.
        failures = []
        for long_bytes in (8, 4):
            stream = _Binary(file, long_bytes)
            try:
                return _Parser(stream).parse()
            except ValueError as error:
                failures.append((stream.at, str(error)))
    raise ValueError(max(failures, key=lambda failure: failure[0])[1])
