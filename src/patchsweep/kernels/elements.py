"""Load and store vectors of any length from tensors of any type. Floats widen to float32 and codes to int32."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from patchsweep.geometry import power_of_two
from patchsweep.kernels.vector import Emitter, Int, Vector, call_llvm

_INT32, _FLOAT = ir.IntType(32), ir.FloatType()
BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "uint8": 1, "int16": 2, "int32": 4}


def _cast(value: Any, instruction: str, element: ir.Type, kind: type = Int) -> Any:
    """A cast to a value's own type does nothing."""
    target = ir.VectorType(element, value.ir.type.count)
    return kind(value.builder, getattr(value.builder, instruction)(value.ir, target))


def _widened(bits: Int, dtype: str) -> Any:
    if dtype == "float16":
        return _cast(_cast(bits, "bitcast", ir.HalfType()), "fpext", _FLOAT, Vector)
    if dtype == "bfloat16":
        return _cast(_cast(bits, "zext", _INT32) << 16, "bitcast", _FLOAT, Vector)
    if "float" in dtype:
        return _cast(bits, "bitcast", _FLOAT if dtype == "float32" else ir.DoubleType(), Vector)
    return _cast(bits, "zext", _INT32)


def _narrowed(value: Any, dtype: str) -> Int:
    """bfloat16 is cut off, not rounded."""
    bits = ir.IntType(8 * BYTES[dtype])
    if dtype == "bfloat16":
        return _cast(_cast(value, "bitcast", _INT32) >> 16, "trunc", bits)
    if dtype == "float16":
        value = _cast(value, "fptrunc", ir.HalfType())
    return _cast(value, "bitcast" if "float" in dtype else "trunc", bits)


def rounded_to(value: Vector, dtype: str) -> Vector:
    """The nearest value that `dtype` holds, with ties to even."""
    if dtype == "bfloat16":
        bits = _cast(value, "bitcast", _INT32)
        value = _cast(bits + 0x7FFF + (bits >> 16 & 1), "bitcast", _FLOAT, Vector)
    return _widened(_narrowed(value, dtype), dtype)


def filled(emit: Emitter, dtype: str, lanes: int, value: float) -> Vector:
    element = ir.DoubleType() if dtype == "float64" else _FLOAT
    return Vector(emit.builder, ir.Constant(ir.VectorType(element, lanes), [value] * lanes))


def load_floats(address: Int, dtype: str, lanes: int) -> Vector:
    """Exactly so many pixel values of one of NumPy's types, as float32."""
    kind = ir.VectorType(ir.IntType(int(dtype.strip(string.ascii_letters))), lanes)
    bits = Int(address.builder, address.builder.load(address.pointer_to(kind), align=1))
    if "float" in dtype:
        return _cast(_widened(bits, dtype), "fptrunc", _FLOAT, Vector)
    return _cast(bits, "uitofp" if dtype.startswith("u") else "sitofp", _FLOAT, Vector)


def interleaved(values: Sequence[Vector]) -> Vector:
    """The first lane of each of 2 to 4 vectors, then the second of each, and so on."""
    lanes, padded = values[0].ir.type.count, [*values, values[0], values[0]]
    low, high = (padded[at].shuffle([*range(2 * lanes)], padded[at + 1]) for at in (0, 2))
    return low.shuffle([number * lanes + lane for lane in range(lanes) for number in range(len(values))], high)


def load_span(picks: list[int]) -> int:
    """How many elements a load of these reads."""
    return power_of_two(picks[-1] + 1)


@dataclass(frozen=True)
class Elements:
    """The elements at an address. With a `size`, the lanes that lie outside 0..size are neither read nor written."""

    address: Int
    dtype: str
    size: Int | None = None

    def _place(self, index: Int, lanes: int) -> tuple[ir.Type, ir.Value, ir.Value | None]:
        kind = ir.VectorType(ir.IntType(8 * BYTES[self.dtype]), lanes)
        pointer = (self.address + index * BYTES[self.dtype]).pointer_to(kind)
        if self.size is None:
            return kind, pointer, None
        lane = Emitter(index.builder).integers(range(lanes))
        first, stop = (
            (bound < 0).choose(0, (bound > lanes).choose(lanes, bound)) for bound in (index * -1, self.size - index)
        )
        return kind, pointer, ((lane > first.in_lanes(lanes) - 1) & (lane < stop.in_lanes(lanes))).ir

    def load(self, index: Int, picks: list[int]) -> Any:
        """A lane for each of the elements `index + pick`. The picks rise."""
        builder, (kind, pointer, mask) = index.builder, self._place(index, load_span(picks))
        if mask is None:
            bits = builder.load(pointer, align=1)
        else:
            name = f"llvm.masked.load.v{kind.count}{kind.element}.p0"
            bits = call_llvm(builder, name, kind, pointer, _INT32(1), mask, kind(None))
        return _widened(Int(builder, bits).shuffle(picks), self.dtype)

    def store(self, index: Int, value: Vector | Int) -> None:
        bits, (kind, pointer, mask) = _narrowed(value, self.dtype).ir, self._place(index, value.ir.type.count)
        if mask is None:
            index.builder.store(bits, pointer, align=1)
        else:
            name = f"llvm.masked.store.v{kind.count}{kind.element}.p0"
            call_llvm(index.builder, name, ir.VoidType(), bits, pointer, _INT32(1), mask)
