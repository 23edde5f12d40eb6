"""The grid op that defines a kernel, and the ops for debugging one."""

from collections.abc import Sequence
from math import prod
from typing import Self

from xdsl.dialects.builtin import IndexType, StringAttr, UnitAttr, i1, i32
from xdsl.ir import Block, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    SameVariadicOperandSize,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import MemoryWriteEffect, NoTerminator

from ...hardware.architectures import MAX_WARPS
from ..definition import Number, Numbers, Op, define, number_or, require
from .types import RegType, ViewType, element_of, is_scalar

FLAGS = ("ordered", "loads_early", "launches_next")
OVERRIDES = ("warps", "stages", "cluster", "blocks", "split")
_NUMBERS = (*OVERRIDES, "resident")
MAX_PREFETCHED = 2**22


@irdl_op_definition
class GridOp(IRDLOperation):
    """A kernel. Its body runs once for each work tile, in any order or in parallel.

    The work tiles' coordinates run from 0 up to the extents, by the steps. The op belongs in the host plan,
    and uses the plan's scalars and views. A work tile must not write what another reads or writes, unless the
    accesses are atomic or are ordered by atomics. It may wait for any work tile that precedes it in row-major
    order, and for later ones if the whole grid is resident on the GPU at once. `warps`, `stages`, `cluster`,
    `blocks` and `split` override the compiler's choices. `resident` blocks of a kernel with matmuls share a
    multiprocessor's registers and shared memory.

    In an `ordered` grid, work tiles wait only for earlier ones. Persistent blocks then take them in order, by
    ticket, so the kernel ends however few of its blocks the GPU runs at once.

    `launches_next` is a hint to begin each block with `tile.launch_next`. `loads_early` promises that no
    unfinished work writes the arguments that the kernel reads, so a producer role may load them at once.

        tile.grid "scale" (%m, %n) to (%rows, %rows) step (%i, %j) stages 3 {
        }
    """

    name = "tile.grid"
    label = prop_def(StringAttr)
    extents = var_operand_def(IndexType)
    steps = var_operand_def(IndexType)
    warps = opt_prop_def(Number)
    stages = opt_prop_def(Number)
    cluster = opt_prop_def(Number)
    blocks = opt_prop_def(Number)
    split = opt_prop_def(Number)
    resident = opt_prop_def(Number)
    ordered = opt_prop_def(UnitAttr)
    loads_early = opt_prop_def(UnitAttr)
    launches_next = opt_prop_def(UnitAttr)
    body = region_def("single_block")
    irdl_options = (SameVariadicOperandSize(),)
    traits = traits_def(NoTerminator())

    def __init__(
        self,
        label: str,
        extents: Sequence[SSAValue],
        steps: Sequence[SSAValue],
        body: Region | None = None,
        **overrides: int | None,
    ) -> None:
        body = body or Region(Block(arg_types=[IndexType()] * len(extents)))
        properties = {name: Number(value) for name, value in overrides.items() if value is not None}
        super().__init__(
            operands=[extents, steps], regions=[body], properties={"label": StringAttr(label), **properties}
        )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        label, parentheses = parser.parse_str_literal(), parser.Delimiter.PAREN
        coordinates = parser.parse_comma_separated_list(
            parentheses, lambda: parser.parse_argument(expect_type=False)
        )
        parser.parse_keyword("to")
        extents = parser.parse_comma_separated_list(parentheses, lambda: parser.parse_operand(IndexType()))
        parser.parse_keyword("step")
        steps = parser.parse_comma_separated_list(parentheses, lambda: parser.parse_operand(IndexType()))
        if not len(coordinates) == len(extents) == len(steps):
            parser.raise_error("tile.grid needs one extent and one step for each coordinate")
        overrides = {}
        while name := parser.parse_optional_keyword_in(_NUMBERS):
            overrides[name] = Number.parse_parameter(parser)
        flags = {name: UnitAttr() for name in FLAGS if parser.parse_optional_keyword(name)}
        body = parser.parse_region([coordinate.resolve(IndexType()) for coordinate in coordinates])
        op = cls(label, extents, steps, body if body.blocks else None, **overrides)
        op.properties |= flags
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_string_literal(self.label.data)
        for word, values in [("", self.body.block.args), (" to", self.extents), (" step", self.steps)]:
            printer.print_string(f"{word} ")
            with printer.in_parens():
                printer.print_list(values, printer.print_ssa_value)
        for name in _NUMBERS:
            if isinstance(value := self.properties.get(name), Number):
                printer.print_string(f" {name} {value.data}")
        printer.print_string("".join(f" {name}" for name in FLAGS if name in self.properties) + " ")
        printer.print_region(self.body, print_entry_block_args=False, print_empty_block=False)

    def verify_(self) -> None:
        require(
            self.body.block.arg_types == (IndexType(),) * len(self.extents), "needs an index for each extent"
        )
        for name in _NUMBERS:
            require(number_or(getattr(self, name), 1) > 0, f"needs `{name}` to be at least 1")
        require(number_or(self.warps, 1) <= MAX_WARPS, f"can have at most {MAX_WARPS} warps")
        require(
            not self.ordered or number_or(self.cluster, 1) == 1, "is `ordered`, so it can have no cluster"
        )
        nested = any(isinstance(op, GridOp) for op in self.body.walk())
        require(not nested, "cannot hold another grid; give this one more axes, or use scf.for")


@define
class LaunchNextOp(Op):
    """Let the next kernel's blocks start once all of this one's have run the op. It is only a hint.

    They still wait for this kernel to end before they access global memory that it may write.

        tile.launch_next
    """

    name = "tile.launch_next"
    traits = traits_def(MemoryWriteEffect())
    assembly_format = ""


@define
class AwaitPreviousOp(Op):
    """Wait until all earlier kernels have ended. Until then, only load what none of them can be writing.

    In a kernel that has this op, every path must pass one. Any other kernel waits before its first access to
    global memory, or its first `tile.launch_next`.

        tile.await_previous
    """

    name = "tile.await_previous"
    traits = traits_def(MemoryWriteEffect())
    assembly_format = ""


@define
class PaceOp(Op):
    """End a work tile of an `ordered` grid, and say when its block should take the next ticket.

    That is once a counter has reached `count`, or once `taken` tickets are gone. It orders no memory. The
    counters are the first column of an array of the kernel's own, which it clears when it starts.

        tile.pace %counters[%i] until %slot or %slot
    """

    name = "tile.pace"
    view = operand_def(ViewType)
    row = operand_def(IndexType)
    count = operand_def(i32)
    taken = operand_def(i32)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "$view `[` $row `]` `until` $count `or` $taken"

    def __init__(self, view: SSAValue, row: SSAValue, count: SSAValue, taken: SSAValue) -> None:
        super().__init__(operands=[view, row, count, taken])

    def verify_(self) -> None:
        type = ViewType.of(self.view)
        require(type.rank > 0 and type.element == i32, "needs an array of `i32` counters")


@define
class PrefetchOp(Op):
    """Start to bring a window of a view into L2. It is only a hint, so it races with nothing.

    tile.prefetch %view[%i, %j] axes [0, 1] extents [16, 512]
    """

    name = "tile.prefetch"
    view = operand_def(ViewType)
    at = var_operand_def(IndexType)
    axes = prop_def(Numbers)
    extents = prop_def(Numbers)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "$view `[` $at `]` `axes` $axes `extents` $extents"

    def __init__(
        self, view: SSAValue, at: Sequence[SSAValue], axes: Sequence[int], extents: Sequence[int]
    ) -> None:
        properties = {"axes": Numbers(tuple(axes)), "extents": Numbers(tuple(extents))}
        super().__init__(operands=[view, at], properties=properties)

    def verify_(self) -> None:
        rank, axes, extents = ViewType.of(self.view).rank, self.axes.data, self.extents.data
        require(len(self.at) == rank, f"has {len(self.at)} coordinates for a view with {rank} axes")
        distinct = len(set(axes)) == len(axes) == len(extents) and all(axis < rank for axis in axes)
        require(distinct, f"needs a different axis of the view, below {rank}, for each extent")
        require(0 < prod(extents) <= MAX_PREFETCHED, f"can cover from 1 to {MAX_PREFETCHED} elements")


@define
class AssertOp(Op):
    """Fail the run unless every element is true. A GPU traps, unless compiled with `trap=False`.

    tile.assert %true, "the rows must be sorted"
    """

    name = "tile.assert"
    condition = operand_def()
    message = prop_def(StringAttr)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "$condition `,` $message"

    def __init__(self, condition: SSAValue, message: str) -> None:
        super().__init__(operands=[condition], properties={"message": StringAttr(message)})

    def verify_(self) -> None:
        held = isinstance(self.condition.type, RegType) or is_scalar(self.condition.type)
        require(held and element_of(self.condition.type) == i1, "needs an i1, or a register tile of them")


@define
class PrintOp(Op):
    """Print a line with a scalar in place of each `{}`. If the last value is a tile, print one per element.

    tile.print "row {} starts at {}" (%i, %zero)
    """

    name = "tile.print"
    text = prop_def(StringAttr)
    values = var_operand_def()
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "$text ` ` `(` $values `)`"

    def __init__(self, text: str, values: Sequence[SSAValue]) -> None:
        super().__init__(operands=[values], properties={"text": StringAttr(text)})

    def verify_(self) -> None:
        require(self.text.data.count("{}") == len(self.values), "needs one `{}` in its text for each value")
        scalars = (
            self.values[:-1] if self.values and isinstance(self.values[-1].type, RegType) else self.values
        )
        require(
            all(is_scalar(value.type) for value in scalars), "prints scalars, and a register tile only last"
        )
