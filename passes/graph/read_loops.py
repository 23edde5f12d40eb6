"""Read a verified function in the `loops` dialect into a `Plan`. `write_loops` is the inverse.

A value named like `%t7` or `%s7` gives its number to the tensor or symbol. Numbers only settle the order of
terms in sums of indices, so any names give the same results, and the writer's give the same code as well.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import count

from xdsl.dialects import arith, func, scf
from xdsl.dialects.builtin import IntegerAttr, LocationAttr, StringAttr, i1
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir import Block as IRBlock

from ...dialects import host, loops, tile
from ...dialects.builder import constant_of
from ...dialects.levels import STAGE, likely_extents
from ...dialects.location import NAME, refuse
from ...hardware.architectures import MAX_EXTENT
from .algebra import nodes
from .algebra.build import bitcast, constant, convert
from .algebra.integers import bounds
from .algebra.matmuls import unconverted
from .algebra.nodes import BOOL, INT, TRUE, Apply, Axis, Complaint, Node, Read, Symbol, Tensor, Unknown
from .algebra.rewrite import find, reduce, substitute
from .naming import Recorded, Source
from .plan import (
    Allocate,
    Block,
    Branch,
    Fetch,
    Kernel,
    Launch,
    Loop,
    Part,
    Plan,
    Require,
    Split,
    Step,
    Store,
    Tiling,
    Variants,
    While,
)
from .tracing.scalars import dtype_of
from .write_loops import NEXT_NUMBER

STAGES = ("traced", "fused", "scheduled")


def stage_of(function: func.FuncOp) -> str:
    stage = function.attributes.get(STAGE, StringAttr(STAGES[0]))
    if not isinstance(stage, StringAttr) or stage.data not in STAGES:
        raise refuse(function, f"{STAGE} is {stage}; choose from {', '.join(STAGES)}")
    return stage.data


class _GraphOp(Operation):
    """Stands for an op of the graph, of which only the names and the location are left."""

    name = "source"

    def __init__(self, name: str, location: LocationAttr, given: Attribute | None = None) -> None:
        super().__init__(attributes={NAME: given} if given else {})
        self.name, self.location = name, location  # pyright: ignore[reportAttributeAccessIssue]


class _KernelOutline(Node):
    """Stands for a formula that kernels have taken in. Its detail is what it read and the functions in it."""

    def finish(self) -> None:
        self.tensors, self.kinds = map(frozenset, self.detail)


class _Reader:
    def __init__(self, function: func.FuncOp) -> None:
        self.plan, self.stage = Plan(), stage_of(function)
        self.nodes: dict[SSAValue, Node] = {}
        self.arrays: dict[SSAValue, Recorded] = {}
        self.extents: dict[SSAValue, tuple[Node, ...]] = {}
        """Those of each argument, as they were before any assertion equated them with others."""
        self.taken: set[int] = set()
        self.source = cache(_GraphOp)

    def number(self, value: SSAValue | None = None) -> int:
        named = re.fullmatch(r"[st](\d+)", (value.name_hint or "") if value else "")
        wanted = int(named[1]) if named and int(named[1]) not in self.taken else None
        number = next(x for x in self.plan.numbers if x not in self.taken) if wanted is None else wanted
        self.taken.add(number)
        return number

    def of(self, values: Iterable[SSAValue]) -> tuple[Node, ...]:
        return tuple(self.nodes[value] for value in values)

    def axes(self, values: Iterable[SSAValue]) -> tuple[Axis, ...]:
        return nodes.axes_among(self.of(values))

    def symbols(self, op: Operation, values: Sequence[SSAValue], *limits: float) -> tuple[Symbol, ...]:
        if not all(tile.is_scalar(value.type) for value in values):
            raise refuse(
                op, f"{op.name} can hand on only scalars; allocate arrays before it, and store into them"
            )
        symbols = tuple(Symbol(dtype_of(op, x.type), Unknown(self.number(x), *limits)) for x in values)
        self.nodes.update(zip(values, symbols))
        return symbols

    def array(self, op: Operation, value: SSAValue, shape: Sequence[Node], named: bool = True) -> Tensor:
        element, number = tile.element_of(value.type), self.number(value if named else None)
        self.arrays[value] = Recorded(number, tuple(shape), element, dtype_of(op, element), op)
        return self.arrays[value]

    def shape(self, value: SSAValue, unknown: Iterable[Node]) -> list[Node]:
        given = iter(unknown)
        return [next(given) if x is None else nodes.index(x) for x in tile.ViewType.of(value).shape]

    def argument(
        self, function: func.FuncOp, value: SSAValue, likely: Iterator[int | None]
    ) -> Tensor | Symbol:
        """Its symbols are numbered in the order in which the tracer numbers them."""
        if not isinstance(value.type, tile.ViewType):
            self.nodes[value] = symbol = Symbol(dtype_of(function, value.type), Unknown(self.number()))
            return symbol
        shape = self.shape(
            value, (Symbol(INT, Unknown(self.number(), 0, MAX_EXTENT, likely=x)) for x in likely)
        )
        tensor, self.extents[value] = self.array(function, value, shape, named=False), tuple(shape)
        tensor.strides = tuple(Symbol(INT, Unknown(self.number())) for _ in shape)
        for is_stride, measures in ((False, shape), (True, tensor.strides)):
            self.plan.measures |= {
                x: (tensor, k, is_stride) for k, x in enumerate(measures) if isinstance(x, Symbol)
            }
        return tensor

    def equate(self, condition: Node) -> None:
        """If an opening assertion equates an argument's extent with earlier ones, use those instead."""
        if nodes.is_call(condition, "eq") and isinstance(extent := condition.operands[0], Symbol):
            symbols = find(Symbol, condition.operands)
            measures = [self.plan.measures.get(symbol) for symbol in symbols]
            if all(x and not x[2] for x in measures) and extent is max(
                symbols, key=lambda x: x.detail.number
            ):
                tensor, _, _ = self.plan.measures[extent]
                tensor.shape = tuple(condition.operands[1] if x is extent else x for x in tensor.shape)

    def block(self, source: IRBlock | None, block: Block) -> Block:
        *ops, end = source.ops if source else [scf.YieldOp()]
        for op in ops:
            if step := self.step(op):
                block.steps.append(step)
            if (
                isinstance(step, Require)
                and block is self.plan.block
                and all(isinstance(x, Require) for x in block.steps)
            ):
                self.equate(step.condition)
        block.yields = self.of(end.operands) if isinstance(end, scf.YieldOp) else ()
        return block

    def step(self, op: Operation) -> Step | None:
        match op:
            case loops.TensorOp():
                self.expect(op, "traced")
                axes = self.axes(op.axes)
                tensor = self.array(
                    self.source(op.source.data, op.location, op.attributes.get(NAME)),
                    op.result,
                    [x.extent for x in axes],
                )
                self.formula(op)
                (tensor.body,) = substitute([self.nodes[op.element]], dict(zip(axes, tensor.indices)))
                return tensor
            case loops.BufferOp():
                tensor = self.array(op, op.result, self.shape(op.result, self.of(op.sizes)))
                tensor.body = None if op.mutable else _KernelOutline(BOOL, ((), ()))
                tensor.zero_padded = op.padded is not None
            case host.AllocOp(zeroed=None):
                return Allocate(self.array(op, op.result, self.shape(op.result, self.of(op.sizes))))
            case host.ConstantOp():
                self.plan.constants[self.array(op, op.result, self.shape(op.result, ()))] = op.value
            case host.ReadOp():
                (value,) = self.symbols(op, op.results)
                return Fetch(self.arrays[op.view], value, op.assumed is not None)
            case host.AssertOp():
                return Require(self.nodes[op.condition], Complaint(op.message.data, op))
            case loops.KernelOp() if not op.schedule:
                self.expect(op, "traced", "fused")
                return self.kernel(op)
            case loops.KernelOp() | loops.LaunchOp() | loops.VariantsOp():
                return self.work(op)
            case scf.ForOp() | scf.WhileOp() | scf.IfOp():
                return self.control(op)
            case tile.DimOp():
                self.nodes[op.result] = self.extents.get(op.view, self.arrays[op.view].shape)[op.axis.data]
            case loops.AxisOp():
                self.nodes[op.result] = Axis(INT, op.label.data, self.nodes[op.extent])
            case _ if loops.is_arithmetic(op):
                self.nodes[op.results[0]] = self.scalar(op)
            case _:
                raise refuse(
                    op, f"{op.name} cannot stand in the host plan of a function in the loops dialect"
                )
        return None

    def expect(self, op: Operation, *stages: str) -> None:
        if self.stage not in stages:
            raise refuse(op, f'{op.name} in this form needs the function attribute {STAGE} = "{stages[-1]}"')

    def control(self, op: scf.ForOp | scf.WhileOp | scf.IfOp) -> Step:
        if isinstance(op, scf.IfOp):
            then, otherwise = (self.block(region.first_block, Block()) for region in op.regions)
            return Branch(op, self.nodes[op.cond], (then, otherwise), self.symbols(op, op.results))
        results = self.symbols(op, op.results)
        if isinstance(op, scf.ForOp):
            start, stop, step = (convert(x, INT) for x in self.of(op.operands[:3]))
            own, *others = op.body.block.args
            low = bounds(start)[0]
            counter = Symbol(INT, Unknown(self.number(own), low, max(low, bounds(stop)[1])))
            self.nodes[own], carried = convert(counter, dtype_of(op, own.type)), self.symbols(op, others)
            body = self.block(op.body.block, Block())
            return Loop(op, counter, (start, stop, step), carried, self.of(op.iter_args), body, results)
        test, *others = op.before_region.ops
        if others or tuple(test.operands) != (*op.before_region.block.args[:1], *op.before_region.block.args):
            raise refuse(
                op,
                "scf.while must test its first argument and forward them all; compute the test in its body",
            )
        carried = self.symbols(op, op.after_region.block.args)
        return While(op, carried, self.of(op.operands), self.block(op.after_region.block, Block()), results)

    def work(self, op: Operation) -> Launch | Variants:
        self.expect(op, "scheduled")
        if isinstance(op, loops.VariantsOp):
            cases = (tuple(map(self.work, case.ops)) for case in op.cases)
            return Variants(tuple(zip([*self.of(op.conditions), TRUE], cases)))
        return Launch(tuple(self.part(x) for x in op.walk() if isinstance(x, loops.KernelOp)))

    def part(self, op: loops.KernelOp) -> Part:
        if not (schedule := op.schedule):
            raise refuse(op, "loops.kernel has no schedule, as each one in loops.variants must")
        layout = self.axes(schedule.layout)
        stacked = max(len(layout) - 2, 0) if schedule.matmuls else 0  # A matmul's rows may be several axes.
        tiling = Tiling(
            len(layout) - stacked,
            list(self.axes(schedule.grid)),
            list(self.axes(schedule.serial)),
            dict(zip(self.axes(schedule.tiled), schedule.sizes.data)),
            {axis.name: max(position - stacked, 0) for position, axis in enumerate(layout)},
            set(self.axes(schedule.whole)),
            schedule.matmuls is not None,
            {key: x.value.data for key, x in schedule.attributes.items() if isinstance(x, IntegerAttr)},
            schedule.look_back is not None,
        )
        return Part(self.kernel(op), tiling)

    def kernel(self, op: loops.KernelOp) -> Kernel:
        self.formula(op)
        stores = tuple(
            Store(self.access(x), self.nodes[x.value], x.combiner and x.combiner.data) for x in op.stores
        )
        splits = tuple(Split(*self.axes(x.operands), length=x.length.data) for x in op.splits)
        fused = tuple(self.fused(x, stores) for x in op.body.ops if isinstance(x, loops.FusedOp))
        if splits:
            self.expect(op, "scheduled")
        return Kernel(self.axes(op.axes), stores, self.source(op.source.data, op.location), fused, splits)

    def fused(self, op: loops.FusedOp, stores: Sequence[Store]) -> Tensor:
        functions = tuple(function.data for function in op.functions or ())
        outline = _KernelOutline(BOOL, (tuple(self.arrays[x] for x in op.inputs), functions))
        maker, source = self.source(op.source.data, op.location), Source(op.source.data, op.weight.data)
        if not op.output or (tensor := self.arrays[op.output]).body is None:
            return Recorded(op.number.data, (), i1, BOOL, maker, outline, source=source)
        # Scheduling asks of a stored tensor only whether it is an exponential, and so a softmax's weight.
        stored = next((unconverted(x.value) for x in stores if x.place.tensor is tensor), outline)
        is_weight = nodes.is_call(stored, "exp", "exp2")
        tensor.op, tensor.source = maker, source
        tensor.body = Apply(BOOL, stored.detail, outline) if is_weight else outline
        return tensor

    def access(self, op: loops.LoadOp | loops.StoreOp) -> Read:
        tensor = self.arrays[op.view]
        return Read(tensor.dtype, tensor, self.nodes[op.guard] if op.guard else TRUE, *self.of(op.indices))

    def formula(self, nest: loops.NestOp) -> None:
        for op in nest.body.ops:
            if isinstance(op, loops.FoldOp):
                kind, operands = nodes.Repeat if op.conditional else nodes.Fold, self.of(op.operands)
                for which, first in enumerate(self.of(op.firsts)):
                    self.nodes[op.lasts[which]] = kind(
                        first.dtype, (which, len(op.axes), op.names), *operands
                    )
            elif op.results:
                self.nodes[op.results[0]] = self.scalar(op)

    def scalar(self, op: Operation) -> Node:
        if isinstance(op, loops.LoadOp):
            return self.access(op)
        dtype, operands = dtype_of(op, op.results[0].type), self.of(op.operands)
        match op:
            case arith.ConstantOp():
                return constant(constant_of(op.result), dtype)  # pyright: ignore[reportArgumentType]
            case loops.IndexOp():
                return nodes.total(nodes.product(self.of(factors)) * k for factors, k in op.terms)
            case loops.CheckOp():
                complaint = Complaint(op.message.data, self.source(op.name, op.location))
                return nodes.Check(dtype, complaint, *operands)
            case loops.MultiplyOp():
                return nodes.Times(dtype, "tf32" if op.tf32 else "times", *operands)
            case loops.ReduceOp():
                return self.reduction(op)
            case loops.ScanOp():
                return nodes.Scan(dtype, op.combiner.data if op.combiner else "", *operands[::-1])
            case loops.StateOp():
                return nodes.State(dtype, op.label.data, *operands)
        if (function := tile.function_of(op)) in ("convert", "bitcast"):
            return (convert if function == "convert" else bitcast)(operands[0], dtype)
        return Apply(dtype, function, *operands)

    def reduction(self, op: loops.ReduceOp) -> Node:
        """The algebra gives a reduction's axes names of its own, which a schedule must already have used."""
        node = reduce(op.combiner.data, axes := self.axes(op.axes), self.nodes[op.value])
        if self.stage == "scheduled" and isinstance(node, nodes.Reduce) and node.bound != axes:
            names = ", ".join(axis.name for axis in node.bound)
            raise refuse(
                op,
                f"under a schedule, loops.reduce takes the first names that are free; call its axes {names}",
            )
        return node


def read_loops(function: func.FuncOp) -> Plan:
    reader, body = _Reader(function), function.body.block
    plan, end = reader.plan, body.last_op
    assert end is not None
    likely = likely_extents(function)
    plan.arguments = [reader.argument(function, value, likely) for value in body.args]
    reader.block(body, plan.block)
    plan.results = [reader.arrays.get(value) or reader.nodes[value] for value in end.operands]
    promised = function.attributes.get(NEXT_NUMBER)
    first = promised.value.data if isinstance(promised, IntegerAttr) else 0
    plan.numbers = count(max([first, *(number + 1 for number in reader.taken)]))
    return plan
