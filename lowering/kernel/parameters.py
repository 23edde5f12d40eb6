"""Turns the values that a kernel captures from the host plan into kernel parameters.

Each captured value is first evaluated in a scratch walk, whose instructions are thrown away. That finds the
constants, which need no parameter, and the ranges of the other values. For example, a tile count that is
computed from extents is known to be non-negative and small, so it is divided in 32 bits. A view becomes an
address, extents and strides. Only the parameters that the finished kernel reads are passed.

The choices of a `tile.pick` become tables: arrays of parameters that the kernel indexes. A view has one for
its addresses, and one for each extent and stride that is not known to be the same in all of them.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, internals, tile, warp
from ...dialects.builder import Builder
from ...dialects.location import refuse
from ...dialects.ptx.ops import ADDRESS_BYTES, TENSOR_MAP_BYTES, NamedRange
from ...hardware.architectures import MAX_EXTENT
from ...hardware.dtypes import DType
from ...passes.analysis.alignment import divisor
from ...passes.analysis.flow import definer, ops_of
from ..numbers.division import divide
from ..numbers.elements import Element, kind_of, unpack
from ..numbers.integers import S64, Int
from ..statements import Body, Register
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
    register: Register
    size: int
    arguments: Callable[[Builder], Sequence[SSAValue]]
    """Gives the value to pass, or those of a table, adding any op that they need to the host plan."""


def captured_by(holder: host.LaunchOp | warp.RoleOp) -> list[SSAValue]:
    """The values from outside that an op's body uses, other than as the choices of a pick."""
    inside = set(ops := internals.walk(holder))
    operands = (
        op.operands[:1] if isinstance(op, tile.PickOp) else internals.operands_of(op) for op in ops[1:]
    )
    return list(dict.fromkeys(x for used in operands for x in used if definer(x) not in inside))


class Parameters:
    def __init__(self, walk: KernelWalk) -> None:
        self.walk = walk
        self._parameters: dict[Hashable, _KernelParameter] = {}
        self._picks: dict[tile.PickOp, Callable[[], None]] = {}
        walk.rules = {**walk.rules, tile.PickOp: self.lower_pick}

    def _load(self, key: Hashable, size: int, argument: Callable[[Builder], SSAValue]) -> Register:
        if key not in self._parameters:
            register = self.walk.emit(_LOADS[size], f"unnumbered{len(self._parameters)}")
            self._parameters[key] = _KernelParameter(register, size, lambda builder: [argument(builder)])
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
            extents = [
                self._axis(tile.DimOp, value, axis) if x is None else walk.number(x)
                for axis, x in enumerate(type.shape)
            ]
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
        captured = captured_by(launch)
        estimates = Parameters(KernelWalk(self.walk.rules, self.walk.target, 1))
        for value in captured:
            if not (tile.is_scalar(value.type) or isinstance(value.type, tile.ViewType | async_copy.MapType)):
                raise refuse(
                    launch, f"a kernel takes scalars, views and tensor maps from its plan, not {value.type}"
                )
        self.walk.lower(op for x in captured if isinstance(op := x.owner, arith.ConstantOp))
        self.walk.emit.location, captured = (
            launch.location,
            [x for x in captured if x not in self.walk.values],
        )
        estimates._evaluate(captured)
        for value in captured:
            self.take(value, estimates.walk)
        picks = [op for op in ops_of(launch) if isinstance(op, tile.PickOp)]
        estimates._evaluate([x for op in picks for x in op.choices if isinstance(x.type, tile.ViewType)])
        for op in picks:
            if isinstance(op.result.type, async_copy.MapType):
                self._take_maps(op)
            else:
                self._take_views(op, estimates.walk)

    def _table(self, key: Hashable, size: int, entries: Callable[[Builder], Sequence[SSAValue]]) -> Register:
        """The address of a table: a generic one for tensor maps, and else one in the parameter space."""
        if key not in self._parameters:
            opcode = "mov.u64" if size == ADDRESS_BYTES else _LOADS[size]
            register = self.walk.emit(opcode, f"unnumbered{len(self._parameters)}")
            self._parameters[key] = _KernelParameter(register, size, entries)
        return self._parameters[key].register

    def _entry(self, table: Register, index: Int, count: int, size: int) -> Register:
        """The address of an entry of a table."""
        return self.walk.emit(
            "mad.wide.s32", index.extreme("max", 0).extreme("min", count - 1).word(32), size, table
        )

    def _words(
        self, op: tile.PickOp, key: Hashable, word: Callable[[Builder, SSAValue], SSAValue]
    ) -> Callable[[], Int]:
        """Pass a table with a word for each choice, until they repeat. The result loads the picked one."""
        walk, count = self.walk, len(op.choices)
        period = next(n for n in range(1, count + 1) if op.choices[n:] == op.choices[: count - n])
        choices = tuple(op.choices[:period])
        table = self._table(
            (key, choices), ADDRESS_BYTES, lambda builder: [word(builder, x) for x in choices]
        )

        def load() -> Int:
            index = walk.integer(op.index)
            index = index if period == count else divide(index.extreme("max", 0), period)[1]
            address = self._entry(table, index, period, ADDRESS_BYTES)
            return Int.of(walk.emit, walk.emit("ld.param.b64", address, 0), S64)

        return load

    def _take_maps(self, op: tile.PickOp) -> None:
        """A tensor map is large, so one that repeats is passed once, and found through a table of numbers."""
        walk, maps = self.walk, tuple(dict.fromkeys(op.choices))
        table, number = self._table(maps, TENSOR_MAP_BYTES, lambda _: maps), partial(walk.integer, op.index)
        if len(maps) < len(op.choices):
            number = self._words(op, "numbers", lambda builder, x: builder.constant(maps.index(x)))

        def define() -> None:
            address = self._entry(table, number(), len(maps), TENSOR_MAP_BYTES)
            walk.values[op.result] = Int.of(walk.emit, address, S64)
            walk.emit.do("prefetch.tensormap", address, guard=walk.threads.one())

        self._picks[op] = define

    def _take_views(self, op: tile.PickOp, estimates: KernelWalk) -> None:
        def measure(query: type[tile.DimOp | tile.StrideOp], axis: int) -> Callable[[], Int]:
            views = map(estimates.view, op.choices)
            first, *others = ((x.extents if query is tile.DimOp else x.strides)[axis] for x in views)
            dense = all(isinstance(x.owner, host.AllocOp) and not x.owner.sizes for x in op.choices)
            if dense or all(x.register is first.register and x.offset == first.offset for x in others):
                common = _like(self._axis(query, op.choices[0], axis), first)
                return lambda: common if first.constant is None else self.walk.number(first.constant)
            return self._words(op, (query, axis), lambda builder, x: builder.value(query(x, axis)))

        address, axes = self._words(op, "addresses", lambda _, x: x), range(tile.ViewType.of(op.result).rank)
        measures = [[measure(query, axis) for axis in axes] for query in (tile.DimOp, tile.StrideOp)]

        def define() -> None:
            extents, strides = (tuple(load() for load in own) for own in measures)
            define_view(self.walk, op.result, LoweredView(address().word(64), extents, strides))

        self._picks[op] = define

    def lower_pick(self, _: KernelWalk, op: tile.PickOp) -> None:
        self._picks[op]()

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

    def number(self, builder: Builder, body: Body) -> tuple[list[int], list[SSAValue], list[NamedRange]]:
        """Name the parameters that are live after dead-code removal. Return sizes, arguments and tables."""
        loads = {x.results[0]: x for x in body.statements if x.results}
        live = [parameter for parameter in self._parameters.values() if parameter.register in loads]
        live.sort(key=lambda parameter: -parameter.size)  # Largest first, so that none needs padding.
        sizes, arguments, tables = list[int](), list[SSAValue](), list[NamedRange]()
        for register, size, values in (*live, _KernelParameter(self.walk.error_word, 0, lambda _: ())):
            if register in loads:
                loads[register].sources = [f"param{len(sizes)}"]
            if len(own := values(builder)) > 1:
                tables.append(NamedRange(own[0].name_hint or "table", len(sizes), len(own)))
            sizes += [size] * len(own)
            arguments += own
        return sizes, arguments, tables


def _like(number: Int, estimate: Int) -> Int:
    return number.knowing(estimate.least, estimate.most, estimate.alignment)
