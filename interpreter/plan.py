"""Interprets the host plan: buffers, constants, tensor maps, and launches at every level below `graph`."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute

from ..dialects import async_copy, host, ptx, tile
from ..dialects.levels import architecture_of
from ..dialects.location import where
from ..errors import ArgumentError, CheckError
from ..hardware.architectures import MAX_BLOCKS, MAX_EXTENT, VECTOR_BYTES
from ..hardware.im2col import Im2col
from ..lowering.printer import print_kernel
from . import views
from .asynchronous import AsyncKernel
from .checker.addressed import Unsettled
from .elements import numpy_dtype_of
from .ptx import launch
from .routine import Frame, Function, Routine, Rules, failure
from .tensor_map import Im2colMap, TensorMap
from .tile import GRID, SCALARS, VIEWS, DecodedGrid

HOST = Rules(SCALARS, VIEWS)


class HostFrame(Frame):
    def __init__(
        self, only_blocks: Iterable[int] | None, progress: Callable[[int, int], None] | None
    ) -> None:
        self.only_blocks = None if only_blocks is None else sorted(set(only_blocks))
        self.progress = progress
        self.unsettled: Unsettled = None


def run_plan(
    function: FuncOp,
    arguments: Sequence[Any],
    only_blocks: Iterable[int] | None,
    progress: Callable[[int, int], None] | None,
) -> list[Any]:
    body, plan = function.body.block, HostFrame(only_blocks, progress)
    if len(arguments) != len(body.args):
        raise ArgumentError(
            f"{function.sym_name.data} takes {len(body.args)} arguments, not {len(arguments)}"
        )
    values = [_accepted(position, *pair) for position, pair in enumerate(zip(arguments, body.arg_types))]
    Routine(body, HOST).run_through(plan, arguments=values)
    assert body.last_op is not None
    return [plan[value] for value in body.last_op.operands]


def _accepted(position: int, argument: Any, type: Attribute) -> Any:
    dtype, array = numpy_dtype_of(type), np.asarray(argument)
    if isinstance(type, tile.ViewType):
        extents_fit = all(wanted in (None, extent) for wanted, extent in zip(type.shape, array.shape))
        if array.dtype == dtype and array.ndim == type.rank and extents_fit:
            return array
    elif not array.ndim:
        return array.astype(dtype)[()]
    raise ArgumentError(f"argument {position} is {array.dtype}{list(array.shape)}; pass a {type}")


@HOST.of(host.AllocOp)
def allocation(op: host.AllocOp, allocate: Callable[..., np.ndarray] = views.allocate) -> Function:
    type = tile.ViewType.of(op.result)

    def alloc(_: HostFrame, sizes: list[int]) -> np.ndarray:
        given = iter(sizes)
        shape = [int(next(given)) if extent is None else extent for extent in type.shape]
        if not all(0 <= extent <= MAX_EXTENT for extent in shape):
            raise ArgumentError(f"{where(op)}: these arguments ask for an array of the shape {shape}")
        return allocate(shape, numpy_dtype_of(type), bool(op.zeroed))

    return alloc


@HOST.of(host.ConstantOp)
def _constant(op: host.ConstantOp) -> Function:
    dtype = numpy_dtype_of(op.result.type)
    array = views.allocate(op.value.get_shape(), dtype)
    array.reshape(-1)[:] = np.frombuffer(op.value.data.data, np.uint8 if dtype.kind == "b" else dtype)
    array.flags.writeable = False
    return lambda _: array


@HOST.of(host.ReinterpretOp)
def _reinterpret(op: host.ReinterpretOp) -> Function:
    dtype = numpy_dtype_of(op.result.type)

    def reinterpret(_: HostFrame, view: np.ndarray) -> np.ndarray:
        if not view.flags.c_contiguous:
            raise ArgumentError(f"{where(op)}: only a dense array can be read as another dtype; pass a copy")
        return view.view(np.uint8)[: view.nbytes - view.nbytes % dtype.itemsize].view(dtype)

    return reinterpret


@HOST.of(host.FitsOp)
def _fits(op: host.FitsOp) -> Function:
    return lambda _, view: np.bool_(views.array_fits(view, op.unit.data if op.unit else None, op.align.data))


@HOST.of(host.AssertOp)
def _assert(op: host.AssertOp) -> Function:
    def check(_: HostFrame, condition: bool) -> None:
        if not condition:
            raise ArgumentError(f"{where(op)}: {op.message.data}")

    return check


@HOST.of(host.ReadOp)
def _read(op: host.ReadOp) -> Function:
    return lambda _, view: view[()]


@HOST.of(host.ProcessorsOp)
def _processors(op: host.ProcessorsOp) -> Function:
    return lambda _: np.int64(architecture_of(op).processors)


@HOST.of(async_copy.TensorMapOp)
def _tensor_map(op: async_copy.TensorMapOp) -> Function:
    width, cut = async_copy.MapType.of(op.result).width, op.cut and op.cut.data

    def tensor_map(_: HostFrame, view: np.ndarray) -> TensorMap:
        swizzle = width if width > VECTOR_BYTES else 0
        try:
            if op.im2col:
                return Im2colMap(view, op.box, swizzle, Im2col.of(op.im2col.data))
            return TensorMap(view, op.box, swizzle, cut=cut, tf32=op.tf32 is not None)
        except CheckError as error:
            raise ArgumentError(f"{where(op)}: {error}") from None

    return tensor_map


@HOST.of(tile.GridOp)
def grid_function(op: tile.GridOp, rules: Rules = GRID) -> Function:
    @cache  # Of a kernel's variants, only the one that runs is decoded.
    def decoded() -> DecodedGrid:
        return DecodedGrid(op, rules)

    return lambda plan, extents, steps: decoded().launch(
        plan, extents, steps, plan.only_blocks, plan.progress
    )


def _block_count(op: host.LaunchOp | ptx.LaunchOp, blocks: int) -> int:
    if not 0 <= blocks <= MAX_BLOCKS:
        raise failure(op, f"asks for {blocks} blocks; a launch has from 0 to {MAX_BLOCKS}")
    return int(blocks)


@HOST.of(host.LaunchOp)
def _launch(op: host.LaunchOp) -> Function:
    decoded = cache(lambda: AsyncKernel(op))
    return lambda plan, blocks: decoded().launch(
        plan, _block_count(op, blocks), plan.only_blocks, plan.progress
    )


@HOST.of(ptx.LaunchOp)
def _launch_ptx(op: ptx.LaunchOp) -> Function:
    kernel = op.kernel
    printed = cache(lambda: print_kernel(kernel, annotated=True))

    def simulate(plan: HostFrame, blocks: int, arguments: list[Any]) -> None:
        if not _block_count(op, blocks):
            return
        messages, word = kernel.error_messages, np.zeros(1, np.uint32)
        parameters = [*arguments, word] if messages else arguments
        try:
            plan.unsettled = launch(
                printed(),
                int(blocks),
                kernel.shared_bytes,
                parameters,
                plan.only_blocks,
                plan.progress,
                kernel.fallback_size,
                plan.unsettled,
            )
        except CheckError:
            if not word[0]:  # Otherwise the kernel's own check failed first, and its message is better.
                raise
        if word[0]:
            raise CheckError(messages[word[0] - 1])

    return simulate
