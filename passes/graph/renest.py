"""Loops that load and store single elements, raised to the `linalg.generic` that does the same.

Left alone, such a loop would launch a kernel in every iteration. A generic's iterations also run in order, so
this needs no proof of independence. It needs only that each array which the loops write is always accessed at
one place in an iteration, and that the place follows the counters. Tracing then finds what can be parallel.

A nest with several statements, such as a row's sum and then a loop that divides by it, is first distributed:
each statement gets a nest of its own, and fusion joins them again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, NamedTuple, TypeGuard, cast

from xdsl.context import Context
from xdsl.dialects import affine, arith, memref, scf
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, ModuleOp, NoneAttr, StridedLayoutAttr, i1
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ...dialects.builder import INDEX, Builder, integer_of
from ...dialects.upstream import linalg
from ...dialects.upstream.linalg.structured import is_linear
from ...dialects.upstream.shapes import element_of
from ..rewriting import backward_slice, body_of, clone
from .unnest import is_on_scalars


class _Subscript(NamedTuple):
    """`base + offset`. The base is a counter of the nest, a value from outside it, or absent."""

    base: SSAValue | None
    offset: int


def _is_outside(value: SSAValue, loop: scf.ForOp) -> bool:
    return not loop.is_ancestor(value.owner)


def _subscript(value: SSAValue) -> _Subscript:
    op = value.owner
    if (known := integer_of(value)) is not None:
        return _Subscript(None, known)
    if isinstance(op, arith.AddiOp | arith.SubiOp) and (known := integer_of(op.rhs)) is not None:
        base, offset = _subscript(op.lhs)
        return _Subscript(base, offset + (known if isinstance(op, arith.AddiOp) else -known))
    if isinstance(op, affine.ApplyOp) and is_linear(sum := op.map.data.results[0]) and sum.is_pure_affine():
        dims = op.map.data.num_dims
        points = ([int(k == one) for k in range(len(op.operands))] for one in range(-1, len(op.operands)))
        start, *ends = (sum.eval(point[:dims], point[dims:]) for point in points)
        if [end - start for end in ends if end != start] == [1]:
            base, offset = _subscript(op.operands[ends.index(start + 1)])
            return _Subscript(base, offset + start)
    return _Subscript(value, 0)


def _root(array: SSAValue) -> SSAValue:
    while (
        isinstance(op := array.owner, Operation)
        and op.operands
        and isinstance(op.operands[0].type, MemRefType)
    ):
        array = op.operands[0]
    return array


def _is_plain_loop(op: Operation) -> TypeGuard[scf.ForOp]:
    return (
        isinstance(op, scf.ForOp)
        and not op.results
        and op.lb.type == INDEX
        and (integer_of(op.step) or 0) > 0
    )


def _has_fixed_bounds(inner: scf.ForOp, outer: scf.ForOp) -> bool:
    return all(integer_of(x) is not None or _is_outside(x, outer) for x in inner.operands)


def _bounds(outside: Builder, loop: scf.ForOp) -> list[SSAValue]:
    """Fixed bounds as values that exist before the nest."""
    return [x if (known := integer_of(x)) is None else outside.constant(known) for x in loop.operands]


def _nest(loop: scf.ForOp) -> list[scf.ForOp]:
    """The loops that lie directly inside one another, and whose bounds are fixed before the first."""
    nest = [loop]
    while True:
        inner = [
            op
            for op in nest[-1].body.block.ops
            if op.regions or isinstance(op, memref.LoadOp | memref.StoreOp)
        ]
        if len(inner) != 1 or not _is_plain_loop(next := inner[0]):
            return nest
        if not _has_fixed_bounds(next, loop):
            return nest
        nest.append(next)


def _stores(op: Operation) -> bool:
    return any(isinstance(nested, memref.StoreOp) for nested in op.walk())


def _accesses(op: Operation) -> list[memref.LoadOp | memref.StoreOp]:
    return [nested for nested in op.walk() if isinstance(nested, memref.LoadOp | memref.StoreOp)]


def _is_on_elements(loop: scf.ForOp) -> bool:
    return all(isinstance(op, scf.ForOp | memref.StoreOp) or is_on_scalars(op) for op in loop.walk())


def _is_arithmetic(op: Operation) -> bool:
    """Whether a copy of it anywhere in the same iteration gives the same results."""
    return bool(op.results) and not op.regions and not isinstance(op, memref.LoadOp)


def _is_storing_loop(op: Operation) -> bool:
    return isinstance(op, scf.ForOp) and _stores(op)


def _statements(nest: Sequence[scf.ForOp]) -> list[list[Operation]]:
    """Each loop that stores, and each run of ops between those that is more than arithmetic."""
    statements: list[list[Operation]] = []
    for stores, run in groupby(body_of(nest[-1].body.block), _is_storing_loop):
        if not all(map(_is_arithmetic, ops := list(run))):
            statements += [[op] for op in ops] if stores else [ops]
    return statements


def _can_distribute(nest: Sequence[scf.ForOp]) -> bool:
    """Whether it has several statements, and each can run all its iterations before the next starts."""
    loop, statements, counters = nest[0], _statements(nest), {x.body.block.args[0] for x in nest}
    storing = [ops[0] for ops in statements if _is_storing_loop(ops[0])]
    if not (
        len(statements) > 1
        and _is_on_elements(loop)
        and all((start := integer_of(x.lb)) is not None and start >= 0 for x in nest)
        and all(op in nest or _is_arithmetic(op) for x in nest[:-1] for op in body_of(x.body.block))
        and all(_is_plain_loop(x) and _has_fixed_bounds(x, loop) for x in storing)
    ):
        return False
    for root in {_root(op.memref) for op in _accesses(loop) if isinstance(op, memref.StoreOp)}:
        uses = [[x for op in ops for x in _accesses(op) if _root(x.memref) is root] for ops in statements]
        places = [{(x.memref, *pair) for pair in enumerate(map(_subscript, x.indices))} for x in chain(*uses)]
        # If statements share an array, each iteration must keep to its own part of it.
        if sum(map(bool, uses)) > 1 and not counters <= {at.base for *_, at in set.intersection(*places)}:
            return False
    return True


def _empty_nest(outside: Builder, loops: Sequence[scf.ForOp]) -> tuple[Builder, list[SSAValue]]:
    """New loops with the bounds of some. Gives a builder in the innermost, and their counters."""
    builder, counters = outside, list[SSAValue]()
    for start, stop, step in [_bounds(outside, loop) for loop in loops]:
        builder.insert(scf.ForOp(start, stop, step, (), block := Block([scf.YieldOp()], arg_types=[INDEX])))
        builder, counters = builder.at_start(block), [*counters, *block.args]
    return builder, counters


def _distribute(nest: Sequence[scf.ForOp]) -> list[Operation]:
    """Replace a nest by one for each statement. A value that a later one needs goes through a new array."""
    outside, arrays, nests = Builder.before(nest[0]), dict[SSAValue, SSAValue](), list[Operation]()
    sizes = [outside.apply("max", _bounds(outside, loop)[1], 0) for loop in nest]
    for ops in _statements(nest):
        loops, kept = list(nest), [x for op in ops if not _is_arithmetic(op) for x in op.results]
        if isinstance(inner := ops[0], scf.ForOp) and _stores(inner):
            loops, ops = [*nest, inner], body_of(inner.body.block)
        inside = [nested for op in ops for nested in op.walk()]
        used = [x for op in inside for x in op.operands]
        arithmetic = backward_slice(used, lambda op: _is_arithmetic(op) and nest[0].is_ancestor(op))
        copied = [op for op in arithmetic if op not in inside]
        earlier = [x for x in chain(used, *(op.operands for op in copied)) if x in arrays]
        arrays |= {value: _allocated(outside, sizes, value.type) for value in kept}

        builder, counters = _empty_nest(outside, loops)
        nests.append(cast(Operation, nest[0].prev_op))
        place = counters[: len(nest)]
        values = dict[SSAValue, SSAValue](zip((loop.body.block.args[0] for loop in loops), counters))
        values |= {x: builder.value(memref.LoadOp.get(arrays[x], place)) for x in dict.fromkeys(earlier)}
        clone([*copied, *ops], builder, values)
        for value in kept:
            builder.insert(memref.StoreOp.get(values[value], arrays[value], place))
    Rewriter.erase_op(nest[0])
    return nests


def _allocated(builder: Builder, sizes: Sequence[SSAValue], element: Attribute) -> SSAValue:
    shape = [DYNAMIC_INDEX if (known := integer_of(size)) is None else known for size in sizes]
    dynamic = [size for size in sizes if integer_of(size) is None]
    return builder.value(memref.AllocOp(dynamic, [], MemRefType(element, shape)))


def _written(nest: Sequence[scf.ForOp]) -> dict[SSAValue, list[_Subscript]] | None:
    """The place at which each written array is accessed, if the nest can be raised."""
    loop, counters = nest[0], [each.body.block.args[0] for each in nest]
    if not _is_on_elements(loop):
        return None
    accesses = _accesses(loop)
    places = {op: [_subscript(index) for index in op.indices] for op in accesses}
    written = {op.memref: places[op] for op in accesses if isinstance(op, memref.StoreOp)}
    roots = set(map(_root, written))
    if any(_root(op.memref) in roots and written.get(op.memref) != places[op] for op in accesses):
        return None
    for place in written.values():
        moving = [base for base, _ in place if base is not None and not _is_outside(base, loop)]
        if len(set(moving) & set(counters)) != len(moving):
            return None
    return written if written and len(roots) == len(written) else None


def _copy(
    builder: Builder, block: Block, values: dict[SSAValue, SSAValue], held: dict[SSAValue, SSAValue]
) -> list[SSAValue]:
    """Copy a block's ops. The one element of each array in `held` is kept there, as a value."""
    *ops, end = block.ops
    for op in ops:
        if isinstance(op, memref.StoreOp):
            held[op.memref] = values.get(op.value, op.value)
        elif isinstance(op, scf.ForOp) and _stores(op):

            def trip(
                inner: Builder, counter: SSAValue, carried: Sequence[SSAValue], op: scf.ForOp = op
            ) -> list[SSAValue]:
                values.update(zip(op.body.block.args, [counter, *carried]))
                own = dict(zip(held, carried[len(op.results) :]))
                return [*_copy(inner, op.body.block, values, own), *own.values()]

            start, stop, step, *firsts = (values.get(x, x) for x in op.operands)
            lasts = builder.loop(start, stop, step, [*firsts, *held.values()], trip)
            values.update(zip(op.results, lasts))
            held.update(zip(list(held), lasts[len(op.results) :]))
        else:
            for nested in list(builder.insert(op.clone(values)).walk()):
                if isinstance(nested, memref.LoadOp) and nested.memref in held:
                    values.update(
                        {old: held[nested.memref] for old in op.results if values[old] is nested.res}
                    )
                    Rewriter.replace_op(nested, [], [held[nested.memref]])
    return [values.get(x, x) for x in end.operands]


def _part(builder: Builder, array: SSAValue, axes: Sequence[Sequence[SSAValue]]) -> SSAValue:
    """The view of an array with a start, a size and a step along each axis."""
    starts, sizes, steps = ([axis[k] for axis in axes] for k in range(3))
    shape = [DYNAMIC_INDEX if (known := integer_of(size)) is None else known for size in sizes]
    type = MemRefType(element_of(array.type), shape, StridedLayoutAttr([None] * len(axes), NoneAttr()))
    extents = [size if extent == DYNAMIC_INDEX else extent for size, extent in zip(sizes, shape)]
    return builder.value(memref.SubviewOp.get(array, starts, extents, steps, type))


def _raise(nest: Sequence[scf.ForOp], written: dict[SSAValue, list[_Subscript]]) -> None:
    outside = Builder.before(nest[0])
    counters: list[Any] = [loop.body.block.args[0] for loop in nest]
    ranges: list[Sequence[SSAValue]] = []
    for loop in nest:
        start, stop, step = _bounds(outside, loop)
        ranges.append(
            [start, outside.ceil_div(outside.apply("max", outside.sub(stop, start), 0), step), step]
        )
    one, dimensions = outside.constant(1), list(map(AffineExpr.dimension, range(len(nest))))
    # Nothing reads this array. It gives every loop its extent.
    space, maps = _allocated(outside, [trips for _, trips, _ in ranges], i1), [AffineMap.identity(len(nest))]
    outputs: list[SSAValue] = []
    for array, place in written.items():
        spans = [
            ranges[counters.index(base)] if base in counters else (base or 0, one, one) for base, _ in place
        ]
        axes = [(outside.add(start, x.offset), *rest) for (start, *rest), x in zip(spans, place)]
        outputs.append(_part(outside, array, axes))
        indices = (
            dimensions[counters.index(x)] if x in counters else AffineExpr.constant(0) for x, _ in place
        )
        maps.append(AffineMap(len(nest), 0, tuple(indices)))

    inside = outside.at_end(block := Block(arg_types=[element_of(x.type) for x in (space, *outputs)]))
    values: dict[SSAValue, SSAValue] = {}
    for position, (loop, (start, _, step)) in enumerate(zip(nest, ranges)):
        values[counters[position]] = inside.add(
            start, inside.mul(inside.value(linalg.IndexOp(position)), step)
        )
        for op in list(loop.body.block.ops)[:-1] if loop is not nest[-1] else ():
            if not op.regions:
                inside.insert(op.clone(values))
    held: dict[SSAValue, SSAValue] = dict(zip(written, block.args[1:]))
    _copy(inside, nest[-1].body.block, values, held)
    inside.insert(linalg.YieldOp(*held.values()))
    parallel = [all(dimension in map.results for map in maps) for dimension in dimensions]
    kinds = [
        linalg.Iterator.PARALLEL if is_parallel else linalg.Iterator.REDUCTION for is_parallel in parallel
    ]
    outside.insert(linalg.GenericOp([space], outputs, Region(block), maps, kinds))
    Rewriter.erase_op(nest[0])


@dataclass(frozen=True)
class Renest(ModulePass):
    """Turn `scf.for` loops that store single elements into a `linalg.generic`, which is one kernel."""

    name = "graph-renest"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        waiting: list[Operation] = [op]
        while waiting:
            outer = waiting.pop()
            if _is_plain_loop(outer) and (written := _written(nest := _nest(outer))):
                _raise(nest, written)
            elif _is_plain_loop(outer) and _can_distribute(nest := _nest(outer)):
                waiting += _distribute(nest)
            elif not isinstance(outer, linalg.StructuredOp):
                waiting += [
                    inner for region in outer.regions for block in region.blocks for inner in block.ops
                ]
