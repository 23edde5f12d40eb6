"""Turns the values that a kernel captures from the host plan into kernel parameters.

Each captured value is first evaluated in a scratch walk, whose instructions are thrown away. That finds the
constants, which need no parameter, and the ranges of the other values. For example, a tile count that is
computed from extents is known to be non-negative and small, so it is divided in 32 bits. A view becomes an
address, extents and strides. Only the parameters that the finished kernel reads are passed.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, tile, warp
from ...dialects.builder import Builder
from ...dialects.location import refuse
from ...dialects.ptx import InstructionOp
from ...dialects.ptx.ops import TENSOR_MAP_BYTES
from ...hardware.architectures import MAX_EXTENT
from ...hardware.dtypes import DType
from ...passes.analysis.alignment import divisor
from ..numbers.elements import Element, kind_of, unpack
from ..numbers.integers import S64, Int
from .values import LoweredView
from .walk import KernelWalk
from .windows import define_view

_LOADS = {
    1: "ld.param.u8",
    2: "ld.param.u16",
    4: "ld.param.b32",
    8: "ld.param.b64",
    TENSOR_MAP_BYTES: "cvta.param.u64",
}
_EVALUATED = (arith.ConstantOp, tile.DimOp, tile.StrideOp, tile.ViewOp, tile.AssumeOp)


class _KernelParameter(NamedTuple):
    register: SSAValue
    size: int
    argument: Callable[[Builder], SSAValue]
    """Gives the value to pass, adding any op that it needs to the host plan."""


def captured_by(holder: host.LaunchOp | warp.RoleOp) -> list[SSAValue]:
    """The values from outside that an op's body uses."""
    inside = set(holder.walk())

    def is_outside(value: SSAValue) -> bool:
        owner = value.owner
        return (owner if isinstance(owner, Operation) else owner.parent_op()) not in inside

    return list(dict.fromkeys(x for op in holder.body.walk() for x in op.operands if is_outside(x)))


class Parameters:
    def __init__(self, walk: KernelWalk) -> None:
        self.walk = walk
        self._parameters: dict[Hashable, _KernelParameter] = {}

    def _load(self, key: Hashable, size: int, argument: Callable[[Builder], SSAValue]) -> SSAValue:
        if key not in self._parameters:
            register = self.walk.emit(_LOADS[size], f"unnumbered{len(self._parameters)}")
            self._parameters[key] = _KernelParameter(register, size, argument)
        return self._parameters[key].register

    def _axis(self, query: type[tile.DimOp | tile.StrideOp], view: SSAValue, axis: int) -> Int:
        while isinstance(view.owner, tile.AssumeOp):
            view = view.owner.view
        register = self._load((query, view, axis), 8, lambda builder: builder.value(query(view, axis)))
        number = Int.of(self.walk.emit, register, S64)
        return number.knowing(0, MAX_EXTENT) if query is tile.DimOp else number

    def _scalar(self, value: SSAValue, dtype: DType) -> Element:
        if isinstance(op := value.owner, tile.DimOp | tile.StrideOp):
            return self._axis(type(op), op.view, op.axis.data)
        emit, register = self.walk.emit, self._load(value, dtype.bytes, lambda _: value)
        if dtype.bytes == 8:
            return register if dtype.is_float else Int.of(emit, register, kind_of(dtype))
        return unpack(emit, [register], 0, dtype)

    def take(self, value: SSAValue, estimates: KernelWalk | None = None) -> None:
        """Define a value of the host plan as a parameter, with what `estimates` knows about it."""
        walk, type = self.walk, value.type
        if isinstance(type, async_copy.MapType):
            walk.values[value] = Int.of(walk.emit, self._load(value, TENSOR_MAP_BYTES, lambda _: value), S64)
        elif isinstance(type, tile.ViewType):
            extents = [self._axis(tile.DimOp, value, axis) for axis in range(type.rank)]
            strides = [self._axis(tile.StrideOp, value, axis) for axis in range(type.rank)]
            if estimates:
                known = estimates.view(value)
                extents, strides = (
                    list(map(_like, extents, known.extents)),
                    list(map(_like, strides, known.strides)),
                )
            define_view(
                walk,
                value,
                LoweredView(self._load(value, 8, lambda _: value), tuple(extents), tuple(strides)),
            )
        else:
            element = self._scalar(value, tile.dtype_of(type))
            estimate = estimates.tile(value)[0] if estimates else element
            if isinstance(element, Int) and isinstance(estimate, Int):
                element = _like(element, estimate).knowing(multiple=divisor(value))
            walk.define(value, [estimate if isinstance(estimate, int) else element])

    def take_captured(self, launch: host.LaunchOp) -> None:
        captured, estimates = (
            captured_by(launch),
            Parameters(KernelWalk(self.walk.rules, self.walk.target, 1)),
        )
        for value in captured:
            if not (tile.is_scalar(value.type) or isinstance(value.type, tile.ViewType | async_copy.MapType)):
                raise refuse(
                    launch, f"a kernel takes scalars, views and tensor maps from its plan, not {value.type}"
                )
        estimates._evaluate(captured)
        for value in captured:
            self.take(value, estimates.walk)

    def _evaluate(self, values: list[SSAValue]) -> None:
        """Lower the host ops that compute these values, taking whatever else they need as parameters."""
        stack = list(values)
        while stack:
            value = stack[-1]
            op = value.owner
            if value in self.walk.values:
                stack.pop()
            elif not (isinstance(op, Operation) and (isinstance(op, _EVALUATED) or tile.function_of(op))):
                self.take(value)
            elif missing := [operand for operand in op.operands if operand not in self.walk.values]:
                stack += missing
            else:
                self.walk.lower([op])

    def number(self, builder: Builder) -> tuple[list[int], list[SSAValue]]:
        """Name the parameters that are live after dead-code removal, and return their sizes and arguments."""
        live = [parameter for parameter in self._parameters.values() if parameter.register.first_use]
        live.sort(key=lambda parameter: -parameter.size)  # Largest first, so that none needs padding.
        for index, register in enumerate([*(parameter.register for parameter in live), self.walk.error_word]):
            if register.first_use and isinstance(op := register.owner, InstructionOp):
                op.properties = InstructionOp.of(op.parts()[0], [f"param{index}"]).properties
        return [parameter.size for parameter in live], [parameter.argument(builder) for parameter in live]


def _like(number: Int, estimate: Int) -> Int:
    return number.knowing(estimate.least, estimate.most, estimate.alignment)
