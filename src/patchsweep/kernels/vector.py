"""Explicit SIMD for Numba: integers and float32 vectors that emit LLVM IR as Python operates on them."""

import operator
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, Self, TypeVar

from llvmlite import ir
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features

from patchsweep.geometry import ceil_div

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")  # a generic one lists no features, and has SSE2
_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")


def _vector_unit() -> tuple[int, int]:
    """Lanes in a register and the number of registers, on the processor that Numba compiles for."""
    if "+avx512f" in _FEATURES:
        return 16, 32
    if "+avx" in _FEATURES:
        return 8, 16
    return 4, 16 if _IS_X86 else 32


LANES, REGISTERS = _vector_unit()
MULTIPLIES_BFLOAT16 = {"+avx512f", "+avx512bf16"} <= {*_FEATURES}
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or _IS_ARM
_REGISTER = "v" if _IS_X86 else "w" * _IS_ARM
VECTOR_BYTES, CACHE_LINE = 4 * LANES, 64

_FLOAT, _INT32, _INT = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR, _INT_VECTOR = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT32, LANES)


def vectors(channels: int) -> int:
    return ceil_div(channels, LANES)


def _operator(instruction: str, *leading: str) -> Callable[[Any, Any], Any]:
    def emit(self: Any, other: Any) -> Any:
        operands = (*leading, self.ir, self.like(other).ir)
        return type(self)(self.builder, getattr(self.builder, instruction)(*operands))

    return emit


class Value:
    """A value in the function being built. Comparisons give a value of the same class that holds a condition."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value

    def like(self, other: Any) -> Any:
        return other if isinstance(other, Value) else type(self)(self.builder, ir.Constant(self.ir.type, other))

    def choose(self, if_true: Any, if_false: Any) -> Any:
        """Select by this condition. One of the two may be a Python number."""
        model = if_true if isinstance(if_true, Value) else if_false
        return type(model)(self.builder, self.builder.select(self.ir, model.like(if_true).ir, model.like(if_false).ir))

    __and__ = _operator("and_")
    __or__ = _operator("or_")

    def any(self) -> "Int":
        """Whether this condition holds in any lane."""
        bits = self.builder.bitcast(self.ir, ir.IntType(self.ir.type.count))
        return Int(self.builder, self.builder.icmp_unsigned("!=", bits, bits.type(0)))

    def shuffle(self, lanes: list[int], other: Self | None = None) -> Self:
        """Pick lanes by number. Those of `other` follow this vector's."""
        mask = ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes)
        return type(self)(self.builder, self.builder.shuffle_vector(self.ir, (other or self).ir, mask))


class Int(Value):
    """A 64-bit integer or a byte address; or a vector of integers."""

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __floordiv__ = _operator("sdiv")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("icmp_signed", "<")
    __gt__ = _operator("icmp_signed", ">")
    equals = _operator("icmp_signed", "==")
    indexes = _operator("icmp_unsigned", "<")  # 0 <= self < other

    def in_lanes(self, lanes: int) -> "Int":
        """This integer's low 32 bits, in every lane."""
        empty = ir.Constant(ir.VectorType(_INT32, lanes), ir.Undefined)
        first = self.builder.insert_element(empty, self.builder.trunc(self.ir, _INT32), _INT32(0))
        return Int(self.builder, first).shuffle([0] * lanes)

    def first(self) -> "Int":
        """The first lane, taken as unsigned."""
        return Int(self.builder, self.builder.zext(self.builder.extract_element(self.ir, _INT32(0)), _INT))

    def pointer_to(self, pointee: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.ir, pointee.as_pointer())

    def entry(self, index: "Int | int") -> "Int":
        """Element `index` of the int64 table at this address."""
        return Int(self.builder, self.builder.load((self + index * 8).pointer_to(_INT)))

    def record(self, fields: Any) -> Any:
        """The int64 table at this address, as a NamedTuple."""
        return fields(*map(self.entry, range(len(fields._fields))))

    def clear(self, size: "Int") -> None:
        """Zero so many bytes from this address on."""
        cgutils.memset(self.builder, self.pointer_to(ir.IntType(8)), size.ir, 0)

    def set(self, value: "Int") -> None:
        """Store an int64 at this address."""
        self.builder.store(value.ir, self.pointer_to(_INT))

    def load(self) -> "Vector":
        return Vector(self.builder, self.builder.load(self.pointer_to(_VECTOR), align=4))

    def broadcast(self) -> "Vector":
        """The float at this address, in every lane."""
        scalar = self.builder.load(self.pointer_to(_FLOAT))
        first = self.builder.insert_element(ir.Constant(_VECTOR, ir.Undefined), scalar, _INT32(0))
        return Vector(self.builder, first).shuffle([0] * LANES)

    def store(self, vector: "Vector") -> None:
        self.builder.store(vector.ir, self.pointer_to(vector.ir.type), align=4)

    def stream(self, vector: "Vector") -> None:
        """Store past the caches. The address must be aligned to a vector."""
        store = self.builder.store(vector.ir, self.pointer_to(_VECTOR), align=VECTOR_BYTES)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([_INT32(1)]))

    def prefetch(self) -> None:
        """Ask for this address in the second-level cache. It need not be valid."""
        pointer = self.pointer_to(ir.IntType(8))
        call_llvm(self.builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(2), _INT32(1))


class Vector(Value):
    """Floats, as a rule LANES of float32. Comparisons are false where either side is NaN."""

    __add__ = _operator("fadd")
    __sub__ = _operator("fsub")
    __mul__ = _operator("fmul")
    __truediv__ = _operator("fdiv")
    __lt__ = _operator("fcmp_ordered", "<")
    __gt__ = _operator("fcmp_ordered", ">")

    def like(self, other: Any) -> "Vector":
        return super().like(other if isinstance(other, Value) else [float(other)] * self.ir.type.count)

    def _intrinsic(self, name: str, *others: Any) -> "Vector":
        operands = [self.like(operand).ir for operand in (self, *others)]
        kind = self.ir.type
        return Vector(self.builder, call_llvm(self.builder, f"llvm.{name}.v{kind.count}f32", kind, *operands))

    def __neg__(self) -> "Vector":
        return Vector(self.builder, self.builder.fneg(self.ir))

    def __abs__(self) -> "Vector":
        return self._intrinsic("fabs")

    def fma(self, factor: Any, addend: Any) -> "Vector":
        return self._intrinsic("fmuladd", factor, addend)

    def dot_pairs(self, factor: "Vector", addend: "Vector") -> "Vector":
        """Each lane of this and of `factor` holds two bfloat16. Only if the processor MULTIPLIES_BFLOAT16."""
        pairs = (self.builder.bitcast(each.ir, _INT_VECTOR) for each in (self, factor))
        return Vector(
            self.builder, call_llvm(self.builder, "llvm.x86.avx512bf16.dpbf16ps.512", _VECTOR, addend.ir, *pairs)
        )

    def as_bfloat16(self) -> "Vector":
        """Rounded, and fit only for storing. Only if the processor MULTIPLIES_BFLOAT16."""
        kind = ir.VectorType(ir.IntType(16), LANES)
        return Vector(self.builder, call_llvm(self.builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", kind, self.ir))

    def settled(self) -> "Vector":
        """The same value, computed before any later load. LLVM would load far ahead, and run out of registers."""
        if not _REGISTER:
            return self
        kind, places = ir.FunctionType(_VECTOR, [_VECTOR]), f"={_REGISTER},0,~{{memory}}"
        return Vector(self.builder, self.builder.asm(kind, "", places, [self.ir], side_effect=True))

    def sqrt(self) -> "Vector":
        return self._intrinsic("sqrt")

    def rounded(self) -> "Vector":
        return self._intrinsic("rint")

    def at_least(self, bound: Any) -> "Vector":
        """Keeps a NaN in `self`."""
        return (self < bound).choose(bound, self)

    def at_most(self, bound: Any) -> "Vector":
        """Keeps a NaN in `self`."""
        return (self > bound).choose(bound, self)

    either_is_nan = _operator("fcmp_unordered", "uno")

    def power_of_two(self) -> "Vector":
        """2 ** self, for whole numbers from -126 to 127."""
        # Adding 2^23 leaves the biased exponent in the low bits, with no conversion that NaN would make undefined.
        bits = self.builder.bitcast((self + (2.0**23 + 127)).ir, _INT_VECTOR)
        shifted = self.builder.shl(bits, ir.Constant(_INT_VECTOR, [23] * LANES))
        return Vector(self.builder, self.builder.bitcast(shifted, _VECTOR))

    def exponent(self) -> "Vector":
        """floor(log2(self)), for positive normal numbers."""
        bits = self.builder.lshr(self.builder.bitcast(self.ir, _INT_VECTOR), ir.Constant(_INT_VECTOR, [23] * LANES))
        return Vector(self.builder, self.builder.sitofp(bits, _VECTOR)) - 127

    def total(self, combine: Callable[[Any, Any], "Vector"] = operator.add) -> "Vector":
        """The lanes combined into one, in every lane."""
        result = self
        for bit in range(LANES.bit_length() - 1):
            result = combine(result, result.shuffle([lane ^ (1 << bit) for lane in range(LANES)]))
        return result


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


V = TypeVar("V", bound=Value)


class Variable(Generic[V]):
    """A value that a loop carries. LLVM keeps it in a register."""

    def __init__(self, initial: V) -> None:
        self._kind, self._builder = type(initial), initial.builder
        self._slot = cgutils.alloca_once(self._builder, initial.ir.type)
        self.value = initial

    @property
    def value(self) -> V:
        return self._kind(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: V) -> None:
        self._builder.store(value.ir, self._slot)


class Emitter:
    """Constants and control flow for the function being built."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def integer(self, value: Int | int) -> Int:
        return value if isinstance(value, Int) else Int(self.builder, _INT(value))

    def vector(self, value: float) -> Vector:
        return Vector(self.builder, ir.Constant(_VECTOR, [value] * LANES))

    def integers(self, values: Sequence[int]) -> Int:
        """A vector of 32-bit constants."""
        return Int(self.builder, ir.Constant(ir.VectorType(_INT32, len(values)), list(values)))

    def table(self, values: list[int]) -> Int:
        """The address of a constant int64 table."""
        module = self.builder.module
        array = ir.Constant(ir.ArrayType(_INT, len(values)), values)
        constant = cgutils.global_constant(module, module.get_unique_name("table"), array)
        return Int(self.builder, self.builder.ptrtoint(constant, _INT))

    @contextmanager
    def loop(self, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        """Count from 0. LLVM may not unroll it: the callers unroll what pays, and compile far sooner."""
        index = Variable(self.integer(0))
        with self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    @contextmanager
    def places(self, begin: Int, end: Int, sizes: Sequence[Int]) -> Iterator[tuple[Int, list[Int]]]:
        """Count from `begin`, with each number's place in a grid whose axes, after the first, have these sizes."""
        counters, rest = [], begin
        for size in reversed(sizes):
            counters.append(Variable(rest - rest // size * size))
            rest = rest // size
        counters.append(Variable(rest))
        with self.loop(end - begin) as number:
            yield begin + number, [counter.value for counter in reversed(counters)]
            counters[0].value += 1
            with ExitStack() as carries:
                for counter, following, size in zip(counters, counters[1:], reversed(sizes), strict=False):
                    carries.enter_context(self.when(counter.value.equals(size)))
                    counter.value, following.value = self.integer(0), following.value + 1

    @contextmanager
    def repeat(self, condition: Callable[[], Int]) -> Iterator[None]:
        builder, module = self.builder, self.builder.module
        test, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().ir, body, end)
        builder.position_at_end(body)
        yield
        # Loop metadata must be distinct and list itself first.
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        loop = ir.MDValue(module, [], name=str(len(module.metadata)))
        loop.operands = (loop, hint)
        builder.branch(test).set_metadata("llvm.loop", loop)
        builder.position_at_end(end)

    def when(self, condition: Int) -> Any:
        return self.builder.if_then(condition.ir)

    def either(self, condition: Int) -> Any:
        """Yields the blocks for true and for false."""
        return self.builder.if_else(condition.ir)

    def first_lane(self, vector: Vector) -> ir.Value:
        return self.builder.extract_element(vector.ir, _INT32(0))
