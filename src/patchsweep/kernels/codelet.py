"""Compile vector routines through Numba, cache them on disk, and call them by address.

A codelet is specialised on a few constants, such as a transform's size, and not on a network, so that few are ever
compiled. The loops that call them are compiled once.
"""

import ctypes
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from patchsweep import forks
from patchsweep.kernels.cache import cached_on_disk
from patchsweep.kernels.vector import Emitter, Int

_ARITY = 12
_ROUTINE = ctypes.CFUNCTYPE(ctypes.c_float, *[ctypes.c_int64] * _ARITY)
_RANGED = types.void(*[types.int64] * 3)
# Numba watches only the file that defines a function, but the code in a kernel comes from all of these.
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).digest()
_emitters: dict[str, Callable[..., Any]] = {}
_compiled: dict[str, Any] = {}
forks.wait_for(global_compiler_lock)


def _unique_name(name: str, constants: Any = None) -> str:
    return f"{name}_{hashlib.sha256(_SOURCES + repr(constants).encode()).hexdigest()[:16]}"


def _address(routine: Any, name: str, signature: Any, **options: Any) -> int:
    """The address of a C function, which is compiled once and kept."""
    with global_compiler_lock:
        if name not in _compiled:
            routine.__qualname__ = name  # Numba names cache files and symbols after it
            function = cached_on_disk(CFunc(routine, (signature.args, signature.return_type), {}, options))
            function.compile()
            _compiled[name] = function
    return _compiled[name].address


def any_is_loaded() -> bool:
    """The first takes half a second, even from the cache."""
    return bool(_compiled)


def kernel(function: Callable[..., Any]) -> Any:
    """Decorate a Numba loop that Python calls. It releases the GIL."""
    function.__qualname__ = _unique_name(function.__name__)
    return cached_on_disk(numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function))


def ranged_kernel(function: Callable[[int, int, int], None]) -> Callable[[], int]:
    """Decorate a Numba loop on (begin, end, the address of its arguments), which then gives its own address."""
    name = _unique_name(function.__name__)
    return functools.cache(functools.partial(_address, function, name, _RANGED, error_model="numpy"))


helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@intrinsic(prefer_literal=True)
def _emit(_: Any, name: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        emitter = Emitter(builder)
        integers = [Int(builder, value) for value in cgutils.unpack_tuple(builder, values[1])]
        result = _emitters[name.literal_value](emitter, *integers)
        return emitter.first_lane(result or emitter.vector(0.0))

    return types.float32(name, arguments), generate


def _for_call(name: str) -> tuple[Any, Any]:
    def routine(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int, i: int, j: int, k: int, m: int) -> Any:
        return _emit(name, (a, b, c, d, e, f, g, h, i, j, k, m))

    return routine, types.float32(*[types.int64] * _ARITY)


def _for_parallel_for(name: str) -> tuple[Any, Any]:
    def routine(begin: int, end: int, arguments: int) -> None:
        _emit(name, (begin, end, arguments))

    return routine, _RANGED


def codelet(emit: Callable[..., Any], wrap: Callable[[str], tuple[Any, Any]] = _for_call) -> Callable[..., int]:
    """Turn `emit(emitter, *integers, **constants)` into a function from the constants to a routine's address.

    The routine takes the integers, and returns the first lane of the vector that `emit` returns, if any.
    """
    parameters = inspect.signature(emit).parameters.values()
    count = sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters)

    @functools.cache
    def address(**constants: Any) -> int:
        name = _unique_name(emit.__name__, sorted(constants.items()))
        routine, signature = wrap(name)
        _emitters[name] = lambda *arguments: emit(*arguments[:count], **constants)
        return _address(routine, name, signature)

    return address


ranged_codelet = functools.partial(codelet, wrap=_for_parallel_for)  # takes (begin, end, the address of its arguments)


def call_from_python(address: int, *integers: int) -> None:
    _ROUTINE(address)(*integers, *[0] * (_ARITY - len(integers)))


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Run the codelet at `address` on a tuple of integers."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        word = ir.IntType(64)
        given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        integers = [context.cast(builder, value, kind, types.int64) for value, kind in given]
        routine = builder.inttoptr(values[0], ir.FunctionType(ir.FloatType(), [word] * _ARITY).as_pointer())
        return builder.call(routine, integers + [word(0)] * (_ARITY - len(integers)))

    return types.float32(types.int64, arguments), generate


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """An indexable pointer to values at `address`. `dtype` is their type, or an array of it."""
    result = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, dtype), generate


@intrinsic
def take_ticket(_: Any, counter: Any) -> Any:
    """Add one to the int64 at address `counter` and return its old value. It also orders streamed stores."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        word = ir.IntType(64)
        builder.fence("seq_cst")
        return builder.atomic_rmw("add", builder.inttoptr(values[0], word.as_pointer()), word(1), "seq_cst")

    return types.int64(types.int64), generate


@intrinsic
def fence(_: Any) -> Any:
    """Make streamed stores visible to other threads."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate
