"""Prove that a gather or a scatter moves whole, aligned vectors.

An axis of a tile is divided into *runs* of one vector's length. Within every run, an integer tile must either
be constant, or count up by one from a multiple of that length.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from ...dialects import tile
from ...dialects.builder import integer_of
from ...hardware.architectures import VECTOR_BYTES
from .alignment import ANYTHING, alignment_of, axis_before_reshape, divisor, never_negative
from .flow import evaluate, is_tile


class _Run(NamedTuple):
    step: int
    """0 or 1."""
    divisor: int
    """A power of two that divides the run's first element."""


def _elementwise(function: str, operands: list[_Run], values: list[SSAValue], length: int) -> _Run | None:
    steps, least = [x.step for x in operands], min(x.divisor for x in operands)
    if function == "add" and sum(steps) <= 1:
        return _Run(sum(steps), least)
    if function == "sub" and not steps[1]:
        return _Run(steps[0], least)
    if not any(steps):
        divisors = [x.divisor for x in operands[-2:]]
        if function == "shl":
            function, divisors[1] = "mul", 1 << (integer_of(values[1]) or 0) % 64
        if function == "mul":
            return _Run(0, min(divisors[0] * divisors[1], ANYTHING))
        return _Run(0, min(divisors) if function in ("neg", "min", "max", "select", "rem", "mod") else 1)
    if least < length:
        return None
    if steps == ([0, 1] if function in ("gt", "le") else [1, 0]) and function in ("lt", "ge", "gt", "le"):
        return _Run(0, 1)
    if function in ("div", "rem") and never_negative(values[0]):
        function = "floordiv" if function == "div" else "mod"
    if steps == [1, 0] and function in ("floordiv", "mod") and (integer_of(values[1]) or 0) > 0:
        return _Run(1, least) if function == "mod" else _Run(0, 1)
    return None


def _runs(length: int) -> Callable[[SSAValue, int | None], _Run | None]:
    """A function that describes a value's runs along an axis, or gives None if it cannot."""

    def run_of(value: SSAValue, axis: int | None) -> _Run | None:
        shape = tile.shape_of(value.type)
        axis = None if axis is None or not shape or shape[axis] == 1 else axis
        return evaluate(
            lambda x: last_step(x, axis),
            value,
            lambda op: bool(tile.function_of(op)) and is_tile(op.results[0]),
        )

    @cache
    def last_step(value: SSAValue, axis: int | None) -> _Run | None:
        shape, owner = tile.shape_of(value.type), value.owner
        if not shape:
            return _Run(0, 1 if tile.dtype_of(value.type).is_float else divisor(value))
        if isinstance(owner, tile.IotaOp):
            return _Run(1, length) if owner.axis.data == axis else _Run(0, 1)
        if isinstance(owner, tile.SplatOp | tile.BroadcastOp):
            return run_of(owner.source, axis)
        if isinstance(owner, tile.ReshapeOp):
            before = None if axis is None else axis_before_reshape(owner, axis)
            return run_of(owner.source, before) if (before is None) == (axis is None) else None
        function = None if isinstance(owner, Block) else tile.function_of(owner)
        if isinstance(owner, Block) or not (function or isinstance(owner, tile.GatherOp)):
            return _Run(0, 1) if axis is None else None
        numbers = [x for x in owner.operands if not isinstance(x.type, tile.ViewType)]
        if len(runs := [run for x in numbers if (run := last_step(x, axis))]) < len(numbers):
            return None
        if function == "convert" and all(_is_wide_integer(x) for x in (owner.operands[0], value)):
            return runs[0]
        return _elementwise(function or "", runs, numbers, length)

    return run_of


def longest_vector(op: tile.IndexedOp, axis: int) -> int:
    """The most elements along an axis that one access may move. A flat array's rows may start anywhere."""
    length = alignment_of(op.view).align // tile.dtype_of(op.view.type).bytes
    run = _runs(length)(op.indices[0], axis) if len(op.indices) == 1 else None
    return min(length, run.divisor) if run else length


def reads_vectors(op: tile.GatherOp | tile.ScatterOp, axis: int, likely: bool = False) -> bool:
    """Whether each 16 bytes along an axis of the tile are one aligned vector, and share their mask."""
    unit, align = alignment_of(op.view, likely)
    length = VECTOR_BYTES // tile.dtype_of(op.view.type).bytes
    moved = op.result if isinstance(op, tile.GatherOp) else op.value
    if align < VECTOR_BYTES or tile.shape_of(moved.type)[axis] % length:
        return False

    run_of = _runs(length)

    def fits(value: SSAValue, step: int) -> bool:
        run = run_of(value, axis)
        return run is not None and run.step == step and (not step or run.divisor >= length)

    indices = all(fits(x, int(number == unit)) for number, x in enumerate(op.indices))
    return indices and (op.mask is None or fits(op.mask, 0))


def _is_wide_integer(value: SSAValue) -> bool:
    dtype = tile.dtype_of(value.type)
    return dtype.kind == "signed" and dtype.bytes >= 4
