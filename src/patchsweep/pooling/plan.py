"""Run the kernels on tensors in memory. All that depends only on shapes is worked out once."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchsweep import forks
from patchsweep.geometry import Shape
from patchsweep.kernels import max_pool, winners
from patchsweep.kernels.memory import dense_tensor
from patchsweep.kernels.pool_tables import MOST_CELLS, MOST_IN_A_LINE, Axis, Tables, make_tables
from patchsweep.kernels.threads import parallel_for
from patchsweep.kernels.vector import CONVERTS_FLOAT16
from patchsweep.pooling.windows import Pooling, checked_pooling

DTYPES = frozenset([torch.float32, torch.float64, torch.bfloat16, *[torch.float16] * CONVERTS_FLOAT16])
_CYCLES_A_THREAD = 8000  # fewer are not worth a thread
_POINT = Axis(1, 1, 0, 1, 1, 1)
_addresses = struct.Struct("4q").pack


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _same_layout(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    return all(size == 1 or one == other for size, one, other in zip(shape, strides, others, strict=True))


class _Layout:
    """A dense tensor's."""

    def __init__(self, shape: Shape, strides: Shape) -> None:
        self.shape, self.strides, self.size = shape, strides, math.prod(shape)
        self.new = functools.partial(dense_tensor, shape, strides)

    def conform(self, tensor: Tensor) -> Tensor:
        if tensor.stride() == self.strides or _same_layout(self.shape, tensor.stride(), self.strides):
            return tensor
        return self.new(tensor.dtype).copy_(tensor.detach())


class _Launch(NamedTuple):
    run: Callable[[bytes], None]  # on the addresses of the table and three tensors
    table: int
    owner: Any  # of the table's memory


def _launch(routine: int, tasks: int, cycles: float, table: int, owner: Any) -> _Launch:
    least = math.ceil(_CYCLES_A_THREAD * tasks / cycles)
    return _Launch(functools.partial(parallel_for, 0, tasks, least, routine), table, owner)


def _three(values: Sequence[Any], filler: Any) -> tuple[Any, ...]:
    """An image's rows become slices, since threads may share the work by slices."""
    return tuple(values) if len(values) == 3 else ((filler, *values)[-2], filler, values[-1])


class Plan:
    """One pooling of one shape, layout and type of input."""

    def __init__(self, pooling: Pooling, shape: Shape, strides: Shape, dtype: torch.dtype, channels_last: bool) -> None:
        self.pooling, self.dtype, self.channels_last, self.code_type = pooling, dtype, channels_last, pooling.code_type
        shapes, rank = (tuple(shape), pooling.output_shape(shape)), len(pooling.kernel)
        self.input, self.output = (_Layout(each, pooling.dense_strides(each, channels_last)) for each in shapes)
        self._axes = _three([*map(Axis, *pooling[:4], *(each[-rank:] for each in shapes))], _POINT)
        self._items, channels = (1, *shape[:-rank])[-2:]
        self._planes, self._channels = (1, channels) if channels_last else (channels, 1)
        # The kernels take any strides between lines, but a line must be dense.
        line = [-rank - 1, -1] if channels_last else [-1]
        is_readable = _same_layout(*([sizes[axis] for axis in line] for sizes in (shape, strides, self.input.strides)))
        self._strides, self._copies = (strides, False) if is_readable else (self.input.strides, True)
        x = self._axes[-1]
        fits = (x.size + x.kernel * x.dilation + x.stride) * self._channels < MOST_IN_A_LINE
        self.is_possible = dtype in DTYPES and self._items > 0 and fits and math.prod(pooling.kernel) < MOST_CELLS

    def _tables(self, strides: Shape, backward: bool) -> Tables:
        rank = len(self.pooling.kernel)
        pitches = (0, *strides[:-rank])[-2:] + _three(strides[-rank:], 0)[:2]
        return make_tables(self._axes, self._items, self._planes, self._channels, pitches, backward)

    def _gathering(self, codelet: Callable[..., int], tables: Tables, code_type: str) -> _Launch:
        routine = codelet(lanes=tables.lanes, dtype=_name(self.dtype), code_type=code_type)
        return _launch(routine, tables.lines, tables.cycles, tables.address, tables)

    @forks.cached_property
    def _values(self) -> _Launch:
        return self._gathering(max_pool.forward, self._tables(self._strides, False), "")

    @forks.cached_property
    def _values_and_codes(self) -> _Launch:
        return self._gathering(max_pool.forward, self._tables(self._strides, False), _name(self.code_type))

    @forks.cached_property
    def _gradient(self) -> _Launch:
        tables, slices = self._tables(self.output.strides, True), self._items * self._planes * self._axes[0].size
        cycles = winners.cycles_to_add(self._axes, self._channels) * self._items * self._planes
        if tables.cycles < cycles * (1 + (slices < 4)):
            return self._gathering(max_pool.backward, tables, _name(self.code_type))
        routine = winners.add_gradients(dtype=_name(self.dtype), code_type=_name(self.code_type))
        table = winners.winner_table(self._axes, self._channels, for_indices=False)
        return _launch(routine, slices, cycles, table.ctypes.data, table)

    @forks.cached_property
    def _indices(self) -> _Launch:
        routine = winners.indices(code_type=_name(self.code_type))
        table = winners.winner_table(self._axes, self._channels, for_indices=True)
        slices = self._items * self._planes * self._axes[0].pooled
        return _launch(routine, slices, 2 * self.output.size, table.ctypes.data, table)

    def values(self, x: Tensor, codes: Tensor | None = None) -> Tensor:
        """`codes`, laid out as the output, gets the number of each window's winning cell."""
        run, table, _ = self._values if codes is None else self._values_and_codes
        x, values = self.input.conform(x) if self._copies else x, self.output.new(self.dtype)
        run(_addresses(table, x.data_ptr(), values.data_ptr(), 0 if codes is None else codes.data_ptr()))
        return values

    def gradient(self, of_values: Tensor, codes: Tensor) -> Tensor:
        run, table, _ = self._gradient
        of_values, codes, gradient = (
            self.output.conform(of_values),
            self.output.conform(codes),
            self.input.new(self.dtype),
        )
        run(_addresses(table, of_values.data_ptr(), gradient.data_ptr(), codes.data_ptr()))
        return gradient

    def indices(self, codes: Tensor) -> Tensor:
        """PyTorch's form of the codes: each winner's position in its flattened plane."""
        run, table, _ = self._indices
        codes, indices = self.output.conform(codes), self.output.new(torch.int64)
        run(_addresses(table, codes.data_ptr(), indices.data_ptr(), 0))
        return indices


@functools.lru_cache(maxsize=512, typed=True)
def plan_for(shape: Shape, strides: Shape, dtype: torch.dtype, rank: int, *arguments: Any) -> Plan:
    """`arguments` run from the kernel size to `ceil_mode`, as the user gave them."""
    pooling = checked_pooling(rank, *arguments)
    return Plan(pooling, shape, strides, dtype, pooling.channels_come_last(shape, strides))
