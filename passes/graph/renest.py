"""Loops that load and store single elements, raised to the `linalg.generic` that does the same.

Left alone, such a loop would launch a kernel in every iteration. A generic's iterations also run in order, so
this needs no proof of independence. It needs only that each array which the loops write is always accessed at
one place in an iteration, and that the place follows the counters. Tracing then finds what can be parallel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

from xdsl.context import Context
from xdsl.dialects import affine, arith, memref, scf
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, ModuleOp, NoneAttr, StridedLayoutAttr, i1
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ...dialects.builder import INDEX, Builder, integer_of
from ...dialects.upstream import linalg
from ...dialects.upstream.linalg.structured import is_linear
from ...dialects.upstream.shapes import element_of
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
        if not all(integer_of(x) is not None or _is_outside(x, loop) for x in next.operands):
            return nest
        nest.append(next)


def _stores(op: Operation) -> bool:
    return any(isinstance(nested, memref.StoreOp) for nested in op.walk())


def _written(nest: Sequence[scf.ForOp]) -> dict[SSAValue, list[_Subscript]] | None:
    """The place at which each written array is accessed, if the nest can be raised."""
    loop, counters = nest[0], [each.body.block.args[0] for each in nest]
    for op in loop.walk():
        if not (isinstance(op, scf.ForOp | memref.StoreOp) or is_on_scalars(op)):
            return None
    accesses = [op for op in loop.walk() if isinstance(op, memref.LoadOp | memref.StoreOp)]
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
        start, stop, step = (
            x if (n := integer_of(x)) is None else outside.constant(n) for x in loop.operands
        )
        ranges.append(
            [start, outside.ceil_div(outside.apply("max", outside.sub(stop, start), 0), step), step]
        )
    one, dimensions = outside.constant(1), list(map(AffineExpr.dimension, range(len(nest))))
    shape = [DYNAMIC_INDEX if (n := integer_of(trips)) is None else n for _, trips, _ in ranges]
    sizes = [trips for _, trips, _ in ranges if integer_of(trips) is None]
    # Nothing reads this array. It gives every loop its extent.
    space, maps = (
        outside.value(memref.AllocOp(sizes, [], MemRefType(i1, shape))),
        [AffineMap.identity(len(nest))],
    )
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
            elif not isinstance(outer, linalg.StructuredOp):
                waiting += [
                    inner for region in outer.regions for block in region.blocks for inner in block.ops
                ]
