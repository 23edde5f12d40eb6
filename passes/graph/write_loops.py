"""Write a `Plan` as a function in the `loops` dialect. `read_loops` is the inverse."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, StringAttr, i64
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.ir import Block as IRBlock
from xdsl.rewriter import InsertPoint

from ...dialects import host, loops, tile
from ...dialects.builder import INDEX, Builder
from ...dialects.definition import Number, Numbers, Op, Word, flag, word
from ...dialects.levels import LIKELY, STAGE
from ...dialects.location import NAME
from ...dialects.tile.functions import FUNCTIONS
from .algebra import nodes
from .algebra.build import element_type
from .algebra.nodes import INT, TRUE, Axis, Node, Read, Symbol, Tensor, known
from .algebra.rewrite import needs_kernel, walk
from .emission.host import view_type
from .emission.loops import repeat
from .naming import source_of
from .plan import (
    Allocate,
    Block,
    Branch,
    Fetch,
    Kernel,
    Launch,
    Loop,
    Plan,
    Require,
    Step,
    Tiling,
    Variants,
    While,
    blocks_in,
    inputs_of,
    launches_in,
)

NEXT_NUMBER = "loops.next_number"  # So that later passes number their temporaries as if nothing were printed.


def _type_of(node: Node) -> Attribute:
    return INDEX if node.dtype == INT else element_type(node.dtype)


def _type_of_array(tensor: Tensor) -> tile.ViewType:
    return tile.ViewType([known(extent) for extent in tensor.shape], tensor.element)


def _strings(texts: Iterable[str]) -> ArrayAttr[StringAttr]:
    return ArrayAttr([StringAttr(text) for text in texts])


def _is_for_host(node: Node) -> bool:
    return isinstance(node, Axis) or not (node.axes or needs_kernel(node) or "State" in node.kinds)


class _Writer:
    """Writes one block of the plan, and sees what the blocks around it have written.

    A step is built before it is inserted, so the scalars, axes and buffers that it asks for land ahead of it.
    """

    def __init__(self, plan: Plan, builder: Builder, outer: _Writer | None = None) -> None:
        self.plan, self.builder = plan, builder
        self.made: ChainMap[Hashable, SSAValue] = outer.made.new_child() if outer else ChainMap()

    def name(self, keys: Sequence[Tensor | Symbol], values: Sequence[SSAValue]) -> None:
        for key, value in zip(keys, values):
            value.name_hint = repr(key) if isinstance(key, Tensor) else f"s{key.detail.number}"
            self.made[key] = value

    def scalars(self, formulas: Iterable[Node]) -> list[SSAValue]:
        return list(map(_FormulaWriter(self, self.builder).value, formulas))

    def sizes(self, tensor: Tensor) -> list[SSAValue]:
        return self.scalars(extent for extent in tensor.shape if known(extent) is None)

    def array(self, tensor: Tensor) -> SSAValue:
        if tensor not in self.made:
            launches = (x for block in blocks_in(self.plan.block) for x in launches_in(block.steps))
            is_repaired = any(tensor in x.outputs and tensor in x.inputs for x in launches)
            properties = {
                "mutable": flag(tensor.body is None or is_repaired),
                "padded": flag(tensor.zero_padded),
            }
            op = loops.BufferOp.build(
                operands=[self.sizes(tensor)], result_types=[_type_of_array(tensor)], properties=properties
            )
            self.name([tensor], self.builder.insert(op).results)
        return self.made[tensor]

    def block(self, block: Block) -> list[SSAValue]:
        for step in block.steps:
            self.step(step)
        return self.scalars(block.yields)

    def inside(
        self, block: Block, builder: Builder, symbols: Sequence[Symbol] = (), *values: SSAValue
    ) -> list[SSAValue]:
        inner = _Writer(self.plan, builder, self)
        inner.name(symbols, values)
        return inner.block(block)

    def step(self, step: Step) -> None:
        builder = self.builder
        if isinstance(step, Tensor | Loop | While | Branch):
            builder.location = step.op.location
        match step:
            case Tensor():
                self.name([step], builder.insert(self.tensor(step)).results)
            case Require():
                builder.location = step.complaint.op.location
                builder.insert(host.AssertOp(self.scalars([step.condition])[0], step.complaint.message))
            case Allocate(tensor):
                self.name(
                    [tensor], builder.insert(host.AllocOp(_type_of_array(tensor), self.sizes(tensor))).results
                )
            case Fetch(flag, value, assumed):
                self.name([value], builder.insert(host.ReadOp(self.array(flag), assumed)).results)
            case Loop(_, counter, limits, carried, firsts, body, results):
                start, stop, stride = self.scalars(limits)
                lasts = builder.loop(
                    start,
                    stop,
                    stride,
                    self.scalars(firsts),
                    lambda inner, at, values: self.inside(body, inner, [counter, *carried], at, *values),
                )
                self.name(results, lasts)
            case While(_, carried, firsts, body, results):
                lasts = repeat(
                    builder, self.scalars(firsts), lambda x, values: self.inside(body, x, carried, *values)
                )
                self.name(results, lasts)
            case Branch(_, condition, (then, otherwise), results):
                (test,) = self.scalars([condition])
                self.name(
                    results,
                    builder.branch(test, lambda x: self.inside(then, x), lambda x: self.inside(otherwise, x)),
                )
            case _:
                builder.insert(self.work(step))

    def tensor(self, tensor: Tensor) -> Operation:
        assert tensor.body is not None
        axes = self.scalars(Axis(INT, f"p{position}", extent) for position, extent in enumerate(tensor.shape))
        formula = _FormulaWriter(self, self.builder.at_end(block := IRBlock()))
        formula.add(loops.YieldOp, [formula.typed(tensor.body, tensor.element)])
        return loops.TensorOp.build(
            operands=[axes],
            result_types=[_type_of_array(tensor)],
            properties={"source": StringAttr(tensor.op.name)},
            attributes={NAME: tensor.op.attributes.get(NAME)},
            regions=[Region(block)],
        )

    def work(self, step: Kernel | Launch | Variants) -> Operation:
        if isinstance(step, Kernel):
            return self.kernel(step)
        if isinstance(step, Launch):
            first, *others = (self.kernel(*part) for part in step.parts)
            return loops.LaunchOp.build(regions=[Region(IRBlock([first, *others]))]) if others else first
        conditions = self.scalars(condition for condition, _ in step.cases[:-1])
        cases = [Region(IRBlock(map(self.work, steps))) for _, steps in step.cases]
        return loops.VariantsOp.build(operands=[conditions], regions=[cases])

    def kernel(self, kernel: Kernel, tiling: Tiling | None = None) -> Operation:
        self.builder.location, block = kernel.op.location, IRBlock()
        axes, formula = self.scalars(kernel.axes), _FormulaWriter(self, self.builder.at_end(block), kernel)
        for tensor in sorted(kernel.inputs | kernel.outputs, key=lambda tensor: tensor.number):
            self.array(tensor)
        for tensor in kernel.fused:
            assert tensor.body is not None
            inputs = sorted((x for x in tensor.body.tensors if x in self.made), key=lambda x: x.number)
            functions = sorted(tensor.body.kinds & {*FUNCTIONS, "convert", "bitcast"})
            operands = [
                self.array(tensor) if tensor in kernel.outputs else None,
                list(map(self.array, inputs)),
            ]
            name, weight = source_of(tensor)
            properties = {
                "number": Number(tensor.number),
                "source": StringAttr(name),
                "weight": Number(weight),
                "functions": _strings(functions) if functions else None,
            }
            formula.add(loops.FusedOp, operands, **properties).location = tensor.op.location
        for axis, piece, length in kernel.splits:
            formula.add(loops.SplitOp, self.scalars([axis, piece]), length=Number(length))
        if tiling:
            self.schedule(tiling, formula)
        stores = [
            (formula.typed(x.value, x.place.tensor.element), formula.access(x.place)) for x in kernel.stores
        ]
        for store, (value, access) in zip(kernel.stores, stores):
            formula.add(loops.StoreOp, [value, *access], combiner=word(store.combiner))
        properties = {"source": StringAttr(kernel.op.name)}
        op = loops.KernelOp.build(operands=[axes], properties=properties, regions=[Region(block)])
        op.location = kernel.op.location
        return op

    def schedule(self, tiling: Tiling, formula: _FormulaWriter) -> None:
        named = {axis.name: axis for axis in tiling.sizes}
        layout = [named[name] for name in sorted(tiling.positions, key=tiling.positions.__getitem__)]
        groups = tiling.grid, tiling.serial, tiling.sizes, layout, nodes.in_order(tiling.whole)
        sizes, operands = Numbers(tuple(tiling.sizes.values())), list(map(self.scalars, groups))
        op = formula.add(
            loops.ScheduleOp,
            operands,
            sizes=sizes,
            matmuls=flag(tiling.matmuls),
            look_back=flag(tiling.looks_back),
        )
        op.attributes.update({key: IntegerAttr(value, i64) for key, value in tiling.overrides.items()})


class _FormulaWriter:
    """Writes the ops of one body. Axes, and scalars that depend on none, go to the host plan."""

    def __init__(self, writer: _Writer, builder: Builder, kernel: Kernel | None = None) -> None:
        self.writer, self.builder, self.kernel = writer, builder, kernel
        self.made = ChainMap[Hashable, SSAValue]({}, writer.made)

    def add(
        self, kind: type[Op], operands: Sequence[object], *types: object, **properties: Attribute | None
    ) -> Operation:
        return self.builder.insert(kind.build(operands=operands, result_types=types, properties=properties))  # pyright: ignore

    def value(self, root: Node) -> SSAValue:
        # A guard that is always true is left out, so the walk does not make that constant.
        for node in walk([root], lambda node: node not in self.made and (node is root or node is not TRUE)):
            if node in self.made:
                continue
            if _is_for_host(node):
                self.writer.made[node] = _FormulaWriter(self.writer, self.writer.builder).make(node)
                continue
            if self.kernel:
                self.builder.location = self.kernel.origin(node).location
            self.made[node] = self.make(node)
        return self.made[root]

    def typed(self, node: Node, type: Attribute) -> SSAValue:
        """Every 64-bit integer of a formula is an `index`, and memory may hold it as an i64."""
        value = self.value(node)
        return value if value.type == type else self.builder.value(tile.ConvertOp(value, type))

    def access(self, node: Read) -> list[object]:
        guard = None if node.guard is TRUE else self.value(node.guard)
        return [self.writer.array(node.tensor), list(map(self.value, node.indices)), guard]

    def make(self, node: Node) -> SSAValue:
        builder, type = self.builder, _type_of(node)
        if isinstance(node, Read):
            return builder.convert(
                self.add(loops.LoadOp, self.access(node), node.tensor.element).results[0], type
            )
        operands = list(map(self.value, node.operands))
        match node:
            case nodes.Const():
                return builder.constant(node.value, type)
            case Symbol():
                argument, axis, is_stride = self.writer.plan.measures[node]
                op = builder.insert((tile.StrideOp if is_stride else tile.DimOp)(self.made[argument], axis))
                self.writer.name([node], op.results)
            case Axis():
                op = self.add(loops.AxisOp, operands, type, label=Word(node.name))
                op.results[0].name_hint = node.name
            case nodes.Sum():
                terms = sorted(node.terms.items(), key=lambda term: (not term[0], term[1] < 0, -abs(term[1])))
                op = builder.insert(loops.IndexOp([(list(map(self.value, atoms)), k) for atoms, k in terms]))
            case nodes.Apply(function="convert" | "bitcast"):
                op = builder.insert(
                    (tile.ConvertOp if node.function == "convert" else tile.BitcastOp)(operands[0], type)
                )
            case nodes.Apply():
                op = builder.insert(tile.ElementwiseOp(node.function, *operands))
            case nodes.Times():
                left, right, *scale = operands
                op = self.add(loops.MultiplyOp, [left, right, scale], type, tf32=flag(node.detail == "tf32"))
            case nodes.Check():
                op = self.add(loops.CheckOp, operands, type, message=StringAttr(node.detail.message))
                op.location = node.detail.op.location
            case nodes.Reduce():
                op = self.add(
                    loops.ReduceOp, [operands[-1], operands[:-1]], type, combiner=Word(node.combiner)
                )
            case nodes.Scan():
                op = self.add(loops.ScanOp, operands[::-1], type, combiner=word(node.detail or None))
            case nodes.State():
                op = self.add(loops.StateOp, [operands], type, label=StringAttr(node.detail))
            case _:
                assert isinstance(node, nodes.Fold), f"{node} has no op"
                return self.fold(node)
        return op.results[0]

    def fold(self, node: nodes.Fold) -> SSAValue:
        """The nodes for the results of one loop share an op."""
        if (node.names, node.operands, 0) not in self.made:
            groups = [list(map(self.value, group)) for group in (node.bound, node.firsts, node.nexts)]
            types, conditional = list(map(_type_of, node.firsts)), flag(isinstance(node, nodes.Repeat))
            op = self.add(loops.FoldOp, groups, types, states=_strings(node.names), conditional=conditional)
            self.made.update(((node.names, node.operands, which), x) for which, x in enumerate(op.results))
        return self.made[node.names, node.operands, node.detail[0]]


def _live_steps(plan: Plan) -> list[Step]:
    """Without the tensors that nothing reads, such as the fills that were folded into their readers."""
    live, steps = set[object](plan.results), list[Step]()
    for step in reversed(plan.block.steps):
        if not isinstance(step, Tensor) or step in live or (step.body and "Check" in step.body.kinds):
            live |= inputs_of(step)
            steps.append(step)
    return steps[::-1]


def write_loops(plan: Plan, function: func.FuncOp, stage: str) -> func.FuncOp:
    """`function` is the one that the plan was made from."""
    block = IRBlock(arg_types=map(view_type, function.function_type.inputs))
    builder = Builder(InsertPoint.at_end(block), function.location)
    writer = _Writer(plan, builder)
    for argument, value, original in zip(plan.arguments, block.args, function.args):
        value.name_hint = original.name_hint
        writer.made[argument] = (
            value if isinstance(argument, Tensor) else builder.convert(value, _type_of(argument))
        )
    for constant, values in plan.constants.items():
        writer.name([constant], builder.insert(host.ConstantOp(values)).results)
    writer.block(Block(_live_steps(plan)))
    results = [
        writer.array(result)
        if isinstance(result, Tensor)
        else _FormulaWriter(writer, builder).typed(result, type)
        for result, type in zip(plan.results, function.function_type.outputs)
    ]
    builder.insert(func.ReturnOp(*results))
    written = func.FuncOp(function.sym_name.data, (block.arg_types, [x.type for x in results]), Region(block))
    written.attributes |= {name: x for name, x in function.attributes.items() if name == LIKELY}
    written.attributes.update({STAGE: StringAttr(stage), NEXT_NUMBER: IntegerAttr(next(plan.numbers), i64)})
    written.location = function.location
    return written
