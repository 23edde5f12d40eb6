"""Rules for loops, branches and `select`, through which pointers and descriptors pass as their parts."""

from collections.abc import Iterator, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ...dialects import tile
from ...dialects.builder import INDEX
from ...dialects.definition import require
from ...dialects.triton import ops
from ...dialects.triton.types import DescriptorType, element_of, is_pointer, shape_of
from ..analysis.flow import LOOPS, is_tile, ops_of, terminator
from ..rewriting import replace_later_uses
from .conversion import Conversion, Descriptor, Pointer, Value, converts


def _parts(conversion: Conversion, originals: Sequence[SSAValue]) -> list[SSAValue]:
    """The SSA values that stand for these. Their types depend only on the originals' types."""
    builder, parts = conversion.builder, list[SSAValue]()
    for original in originals:
        shape = shape_of(original.type)
        match value := conversion.values[original]:
            case Pointer():
                parts += [builder.broadcast(value.which, shape), value.start]
                parts += [value.offsets or builder.constant(0, tile.RegType(shape, INDEX))] if shape else []
            case Descriptor():
                parts += value
            case _:
                parts.append(builder.broadcast(value, shape))
    return parts


def _wholes(conversion: Conversion, originals: Sequence[SSAValue], given: Sequence[SSAValue]) -> list[Value]:
    """The inverse of `_parts`. A pointer's storage is a constant again if only one can reach it."""
    parts = iter(given)

    def whole(original: SSAValue) -> Value:
        if isinstance(original.type, DescriptorType):
            return Descriptor(next(parts), next(parts))
        if not is_pointer(original.type):
            return next(parts)
        storages = tuple(sorted(conversion.storages[original], key=lambda storage: storage.number))
        which, start, offsets = next(parts), next(parts), next(parts) if shape_of(original.type) else None
        if len(storages) == 1:
            which = conversion.builder.constant(storages[0].number, i32)
        return Pointer(storages, which, start, offsets)

    return list(map(whole, originals))


def _converted(conversion: Conversion, original: Block, types: Sequence[Attribute]) -> Block:
    """A new block with these arguments, which holds the original's ops and ends as it does."""
    block = Block(arg_types=types)
    with conversion.inside(block) as builder:
        arguments = list[SSAValue](block.args)
        if isinstance(original.parent_op(), scf.ForOp):
            arguments[0] = builder.convert(arguments[0], original.args[0].type)
        results = conversion.block(original, _wholes(conversion, original.args, arguments))
        builder.insert(terminator(original).create(operands=_parts(conversion, results)))
    return block


@converts(scf.ForOp)
def _for(conversion: Conversion, op: scf.ForOp) -> list[Value]:
    """The counter becomes an `index`, which is what the passes that split and narrow loops reason about."""
    builder, initial = conversion.builder, _parts(conversion, op.iter_args)
    start, stop, step = (builder.convert(conversion[x], INDEX) for x in (op.lb, op.ub, op.step))
    block = _converted(conversion, op.body.block, [INDEX, *(x.type for x in initial)])
    loop = builder.insert(scf.ForOp(start, stop, step, initial, block))
    results = list[SSAValue](loop.results)
    for position, (argument, last) in enumerate(zip(block.args[1:], terminator(block).operands)):
        if argument is last:  # Usually this is the offsets of pointers that the loop moves all alike.
            replace_later_uses(argument, initial[position], [terminator(block)])
            results[position] = initial[position]
    return _wholes(conversion, op.results, results)


@converts(scf.WhileOp)
def _while(conversion: Conversion, op: scf.WhileOp) -> list[Value]:
    initial = _parts(conversion, op.arguments)
    before = _converted(conversion, op.before_region.block, [x.type for x in initial])
    types = terminator(before).operand_types[1:]
    after = _converted(conversion, op.after_region.block, types)
    loop = conversion.builder.insert(scf.WhileOp(initial, types, Region(before), Region(after)))
    return _wholes(conversion, op.results, loop.results)


@converts(scf.IfOp)
def _if(conversion: Conversion, op: scf.IfOp) -> list[Value]:
    if is_tile(condition := conversion[op.cond]):  # It is in the function of a `tt.map_elementwise`.
        sides = [conversion.block(region.block) for region in op.regions if region.blocks]
        return [
            conversion.builder.apply("select", condition, conversion[x], conversion[y])
            for x, y in zip(*sides)
        ]
    blocks = [[_converted(conversion, block, ()) for block in region.blocks] for region in op.regions]
    types = terminator(blocks[0][0]).operand_types
    branch = conversion.builder.insert(scf.IfOp(condition, types, Region(blocks[0]), Region(blocks[1])))
    results = list[SSAValue](branch.results)
    for position, (x, y) in enumerate(
        zip(*(terminator(block).operands for side in blocks for block in side)) if types else ()
    ):
        results[position] = x if x is y else results[position]
    return _wholes(conversion, op.results, results)


@converts("arith.select")
def _select(conversion: Conversion, op: Operation) -> Value:
    builder, condition, (_, left, right) = conversion.builder, conversion[op.operands[0]], op.operands
    if isinstance(left.type, DescriptorType):
        sides = _parts(conversion, [left]), _parts(conversion, [right])
        return Descriptor(*builder.branch(condition, lambda _: sides[0], lambda _: sides[1]))
    if not is_pointer(left.type):
        return builder.apply("select", condition, conversion[left], conversion[right])

    def parts(original: SSAValue) -> Iterator[SSAValue]:
        pointer, zero = conversion.pointer(original), builder.constant(0)
        yield pointer.which
        yield zero if is_tile(condition) else pointer.start
        if shape := shape_of(original.type):
            offsets = builder.add(pointer.offsets or zero, pointer.start if is_tile(condition) else zero)
            yield builder.broadcast(offsets, shape)

    which, start, *offsets = zip(parts(left), parts(right))
    start = start[0] if is_tile(condition) else builder.apply("select", condition, *start)
    chosen = [builder.apply("select", condition, *pair) for pair in (which, *offsets)]
    return _wholes(conversion, op.results, [chosen[0], start, *chosen[1:]])[0]


@converts("ub.poison")
def _poison(conversion: Conversion, op: Operation) -> Value:
    builder, type = conversion.builder, op.results[0].type
    require(not isinstance(type, DescriptorType), "leaves a descriptor undefined; make it before the loop")
    if is_pointer(type):
        return Pointer((), builder.constant(0, i32), builder.constant(0))
    return builder.constant(0, element_of(type))


@converts(ops.MapOp)
def _map(conversion: Conversion, op: ops.MapOp) -> list[Value]:
    """Every scalar rule takes tiles too, so the function is applied to whole tiles."""
    require(op.pack.value.data == 1, "takes one element at a time; use pack=1")
    for inner in ops_of(op)[1:]:
        stateful = inner.name.startswith(("tt.load", "tt.store", "tt.atomic", "tt.print", "tt.assert"))
        require(not (stateful or isinstance(inner, LOOPS)), f"cannot apply {inner.name} to each element")
    return [conversion[x] for x in conversion.block(op.body.block, [conversion[x] for x in op.sources])]
