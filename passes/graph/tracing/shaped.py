"""The ops of `tensor` and `memref`. Each only says which element of its operand an element is."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from xdsl.dialects import arith, memref, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, DenseIntOrFPElementsAttr, IntegerType, i8
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.traits import SymbolTable

from ....dialects.location import refuse
from ....dialects.upstream.checks import kept_axes
from ....dialects.upstream.constants import first_element
from ....dialects.upstream.extras import MemRefTransposeOp
from ....dialects.upstream.shapes import element_of, shape_of
from ....hardware.dtypes import DTYPES
from ..algebra.build import all_of, apply, bitcast, constant, convert, in_range, select
from ..algebra.integers import at_least_zero, flatten, floordiv, mod, unflatten
from ..algebra.nodes import ONE, ZERO, Node, Tensor, index, known, product, total
from ..algebra.rewrite import needs_kernel
from .scalars import dtype_of, to_index
from .tracer import Memory, Recast, Slice, Tracer, Update

Value = Node | Tensor | Memory


def sliced(tracer: Tracer, op: Operation, source: Tensor, part: Slice) -> Tensor:
    return tracer.define(op, part.shape, source.element, lambda at: tracer.read(source, part.locate(at)))


def reshaped(tracer: Tracer, op: Operation, source: Tensor, shape: Sequence[Node]) -> Tensor:
    def formula(at: Sequence[Node]) -> Node:
        indices: list[Node] = []
        for old, new in _groups(source.shape, shape):
            indices += unflatten(flatten(at[new], shape[new]), source.shape[old])
        return tracer.read(source, indices)

    return source if tuple(shape) == source.shape else tracer.define(op, shape, source.element, formula)


def _groups(old: Sequence[Node], new: Sequence[Node]) -> list[tuple[slice, slice]]:
    """Runs of axes on the two sides of a reshape that hold the same elements."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        ends = (j for j in range(cuts[-1][1], len(new)) if product(new[:j]) is product(old[:i]))
        if (j := next(ends, None)) is not None:
            cuts.append((i, j))
    cuts.append((len(old), len(new)))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairwise(cuts)]


def patched(tracer: Tracer, op: Operation, whole: Tensor, new: Tensor, part: Slice) -> Tensor:
    def formula(at: Sequence[Node]) -> Node:
        own: list[Node] = []
        hit: list[Node] = []
        for position, offset, size, step in zip(at, part.offsets, part.sizes, part.steps):
            distance = position - offset
            if (known(step) or 0) < 0:
                distance, step = distance * -1, step * -1
            own.append(floordiv(distance, step))
            hit += [apply("eq", mod(distance, step), ZERO), in_range([distance], [size * step])]
        inside = all_of(hit)
        return select(
            inside, tracer.read(new, [own[axis] for axis in part.kept], inside), tracer.read(whole, at)
        )

    tracer.require_equal(op, new.shape, part.shape, "the slice must have the shape of what goes in it")
    if not all(map(known, part.steps)):
        tracer.require(
            op, all_of(at_least_zero(x - 1) for x in part.steps if not known(x)), "steps must be positive"
        )
    values = tracer.copy(op, new)
    result = tracer.define(op, whole.shape, whole.element, formula, fresh=True)
    tracer.updates[result] = Update(whole, values, tuple(part.locate(values.indices)))
    return result


def contents(tracer: Tracer, op: Operation, value: SSAValue | Memory) -> Tensor:
    """A tensor, or what a memref holds now."""
    found = tracer.values[value] if isinstance(value, SSAValue) else value
    if isinstance(found, Memory):
        if not found.path:
            return tracer.contents[found.root]
        parent, last = contents(tracer, op, Memory(found.root, found.path[:-1])), found.path[-1]
        return sliced(tracer, op, parent, last) if isinstance(last, Slice) else last.forward(op, parent)
    assert isinstance(found, Tensor)
    return found


def overwrite(tracer: Tracer, op: Operation, target: Value, new: Tensor) -> None:
    assert isinstance(target, Memory)
    if not target.path:
        tracer.contents[target.root] = new
        return
    parent, last = Memory(target.root, target.path[:-1]), target.path[-1]
    if isinstance(last, Slice):
        overwrite(tracer, op, parent, patched(tracer, op, contents(tracer, op, parent), new, last))
    else:
        overwrite(tracer, op, parent, last.back(op, new))


def deliver(tracer: Tracer, op: Operation, outputs: Sequence[SSAValue], results: Sequence[Tensor]) -> None:
    """Finish an op that has `outs`: on tensors it has results, and on memrefs it writes."""
    tracer.values.update(zip(op.results, results))
    if not op.results:
        for output, result in zip(outputs, results):
            overwrite(tracer, op, tracer.values[output], result)


def _mixed(tracer: Tracer, op: Operation, static: Sequence[int], dynamic: Sequence[SSAValue]) -> list[Node]:
    given = (tracer.for_host(op, tracer.scalar(value), "a size or offset") for value in dynamic)
    return [next(given) if entry == DYNAMIC_INDEX else index(entry) for entry in static]


def _numbers(array: DenseArrayBase[IntegerType]) -> list[int]:
    return [int(value) for value in array.get_values()]


def _slice_of(tracer: Tracer, op: Any, whole: SSAValue, type: Attribute) -> Slice:
    given = map(tracer.scalar, op.offsets)
    offsets = [next(given) if at == DYNAMIC_INDEX else index(at) for at in _numbers(op.static_offsets)]
    sizes = _mixed(tracer, op, _numbers(op.static_sizes), op.sizes)
    steps = _mixed(tracer, op, _numbers(op.static_strides), op.strides)
    shape = contents(tracer, op, whole).shape
    reaches = [(size - 1) * step for size, step in zip(sizes, steps)]

    def require_inside(firsts: Sequence[Node]) -> None:
        lasts = [first + reach for first, reach in zip(firsts, reaches)]
        fits = all_of([in_range(firsts, shape), in_range(lasts, shape)])
        empty = apply("eq", product(sizes), ZERO)
        tracer.require(op, apply("or", empty, fits), f"the slice in {op.name} must lie inside its operand")

    require_inside(offsets)
    if any(map(needs_kernel, offsets)):
        # A kernel that finds a bad offset reports it and goes on, so the slice is also moved inside.
        earliest = list(offsets)
        for axis, (offset, reach) in enumerate(zip(offsets, reaches)):
            if needs_kernel(offset):
                earliest[axis] = apply("max", reach * -1, ZERO)
                latest = shape[axis] - 1 - apply("max", reach, ZERO)
                offsets[axis] = apply("max", apply("min", offset, latest), earliest[axis])
        require_inside(earliest)
    return Slice(offsets, sizes, steps, kept_axes(_numbers(op.static_sizes), shape_of(type)) or [])


def _seen_as(tracer: Tracer, op: Operation, step: Slice | tuple[Node, ...]) -> Value:
    source = tracer.values[op.operands[0]]
    if isinstance(source, Memory):
        view = (
            step if isinstance(step, Slice) else _reshaping(tracer, contents(tracer, op, source).shape, step)
        )
        return Memory(source.root, (*source.path, view))
    assert isinstance(source, Tensor)
    return sliced(tracer, op, source, step) if isinstance(step, Slice) else reshaped(tracer, op, source, step)


def _reshaping(tracer: Tracer, old: Sequence[Node], new: Sequence[Node]) -> Recast:
    return Recast(lambda op, x: reshaped(tracer, op, x, new), lambda op, x: reshaped(tracer, op, x, old))


def _viewed(tracer: Tracer, op: Operation, *views: Slice | Recast) -> Memory:
    source = tracer.values[op.operands[0]]
    assert isinstance(source, Memory)
    return Memory(source.root, (*source.path, *views))


def _transpose(tracer: Tracer, op: MemRefTransposeOp) -> Value:
    def permuted(order: Sequence[int], op: Operation, x: Tensor) -> Tensor:
        shape, inverse = [x.shape[axis] for axis in order], [order.index(axis) for axis in range(len(order))]
        return tracer.define(op, shape, x.element, lambda at: tracer.read(x, [at[axis] for axis in inverse]))

    back = [op.order.index(axis) for axis in range(len(op.order))]
    return _viewed(tracer, op, Recast(partial(permuted, op.order), partial(permuted, back)))


def _view(tracer: Tracer, op: memref.ViewOp) -> Value:
    """Bytes as elements of another type, least significant first."""
    element, byte = element_of(op.result.type), DTYPES["ui8"]
    shape, dtype = _mixed(tracer, op, shape_of(op.result.type), op.sizes), dtype_of(op, element)
    bits, width, count = DTYPES[f"ui{8 * dtype.bytes}"], index(dtype.bytes), product(shape)

    def joined(op: Operation, x: Tensor) -> Tensor:
        def formula(at: Sequence[Node]) -> Node:
            parts = [
                convert(convert(tracer.read(x, [at[0] * width + k]), byte), bits) for k in range(dtype.bytes)
            ]
            value = reduce(
                lambda high, low: apply("or", apply("shl", high, constant(8, bits)), low), parts[::-1]
            )
            return (bitcast if dtype.is_float else convert)(value, dtype)

        return tracer.define(op, [count], element, formula)

    def split(op: Operation, x: Tensor) -> Tensor:
        def formula(at: Sequence[Node]) -> Node:
            value = (bitcast if dtype.is_float else convert)(tracer.read(x, [floordiv(at[0], width)]), bits)
            return convert(apply("shr", value, convert(mod(at[0], width) * 8, bits)), DTYPES["i8"])

        return tracer.define(op, [count * width], i8, formula)

    first, (size,) = (
        tracer.for_host(op, tracer.scalar(op.byte_shift), "the offset"),
        contents(tracer, op, op.source).shape,
    )
    fits = all_of([at_least_zero(first), at_least_zero(size - first - count * width)])
    tracer.require(op, fits, f"the bytes in {op.name} must lie inside its operand")
    part = Slice([first], [count * width], [ONE], [0])
    return _viewed(tracer, op, part, Recast(joined, split), _reshaping(tracer, [count], shape))


def _extract_slice(tracer: Tracer, op: tensor.ExtractSliceOp | memref.SubviewOp) -> Value:
    return _seen_as(tracer, op, _slice_of(tracer, op, op.source, op.result.type))


def _insert_slice(tracer: Tracer, op: tensor.InsertSliceOp) -> Value:
    part = _slice_of(tracer, op, op.dest, op.source.type)
    return patched(tracer, op, contents(tracer, op, op.dest), contents(tracer, op, op.source), part)


def _with_static_extents(tracer: Tracer, op: Operation, shape: Sequence[Node]) -> tuple[Node, ...]:
    """A result's shape, given what its type says too."""
    written = shape_of(op.results[0].type)
    result = tuple(
        found if stated == DYNAMIC_INDEX else index(stated) for found, stated in zip(shape, written)
    )
    if result != tuple(shape):
        tracer.require_equal(op, shape, result, f"the result must be a {op.results[0].type}")
    return result


def _collapse(tracer: Tracer, op: tensor.CollapseShapeOp) -> Value:
    shape = contents(tracer, op, op.src).shape
    extents = [product(shape[axis.value.data] for axis in group) for group in op.reassociation]
    tracer.require_equal(op, [product(shape)], [product(extents)], "the number of elements must not change")
    return _seen_as(tracer, op, _with_static_extents(tracer, op, extents))


def _expand(tracer: Tracer, op: tensor.ExpandShapeOp) -> Value:
    shape = _mixed(tracer, op, _numbers(op.static_output_shape), op.operands[1:])
    extents = [product(shape[axis.value.data] for axis in group) for group in op.reassociation]
    tracer.require_equal(
        op, contents(tracer, op, op.src).shape, extents, "each group must multiply to its axis"
    )
    return _seen_as(tracer, op, tuple(shape))


def _reshape(tracer: Tracer, op: tensor.ReshapeOp) -> Value:
    sizes, rank = contents(tracer, op, op.shape), len(shape_of(op.result.type))
    shape = [tracer.for_host(op, to_index(tracer.read(sizes, [index(a)])), "a size") for a in range(rank)]
    size = contents(tracer, op, op.source).size
    tracer.require_equal(op, [size], [product(shape)], "the number of elements must not change")
    return _seen_as(tracer, op, _with_static_extents(tracer, op, shape))


def _cast(tracer: Tracer, op: Operation) -> Value:
    _with_static_extents(tracer, op, contents(tracer, op, op.operands[0]).shape)
    return tracer.values[op.operands[0]]


def extent_of(tracer: Tracer, op: Operation) -> Node:
    shape, axis = contents(tracer, op, op.operands[0]).shape, known(tracer.scalar(op.operands[1]))
    if axis not in range(len(shape)):
        raise refuse(op, f"{op.name} needs a constant axis below {len(shape)}")
    return shape[axis]


def _filled(tracer: Tracer, op: Operation, value: Node | None, sizes: Sequence[SSAValue]) -> Tensor:
    type = op.results[0].type
    value = value or constant(0, dtype_of(op, element_of(type)))
    return tracer.define(op, _mixed(tracer, op, shape_of(type), sizes), element_of(type), lambda _: value)


def _allocate(tracer: Tracer, op: memref.AllocOp) -> Value:
    tracer.contents[op.memref] = _filled(tracer, op, None, op.dynamic_sizes)
    return Memory(op.memref)


def _constant(tracer: Tracer, op: Operation, values: Attribute | None) -> Tensor:
    if not isinstance(values, DenseIntOrFPElementsAttr):
        raise refuse(op, f"{op.name} needs dense elements")
    dtype = dtype_of(op, values.get_element_type())
    if not len(values) or values.is_splat():
        return _filled(
            tracer, op, constant(first_element(values).value.data, dtype) if len(values) else None, ()
        )
    result = tracer.memory(op, [index(extent) for extent in values.get_shape()], values.get_element_type())
    tracer.plan.constants[result] = values
    return result


def _global(tracer: Tracer, op: memref.GetGlobalOp) -> Value:
    definition = SymbolTable.lookup_symbol(op, op.name_)
    if not isinstance(definition, memref.GlobalOp) or definition.constant is None:
        raise refuse(op, "only constant globals are supported; pass this memref as an argument")
    tracer.contents[op.memref] = _constant(tracer, op, definition.initial_value)
    return Memory(op.memref)


def _from_elements(tracer: Tracer, op: tensor.FromElementsOp) -> Value:
    shape = [index(extent) for extent in shape_of(op.result.type)]

    def pick(position: Node, first: int, end: int) -> Node:
        if end - first == 1:
            return tracer.scalar(op.elements[first])
        middle = (first + end) // 2
        return select(
            at_least_zero(position - middle), pick(position, middle, end), pick(position, first, middle)
        )

    return tracer.define(
        op, shape, element_of(op.result.type), lambda at: pick(flatten(at, shape), 0, len(op.elements))
    )


def _concat(tracer: Tracer, op: tensor.ConcatOp) -> Value:
    parts, axis = [contents(tracer, op, value) for value in op.inputs], op.dim.value.data
    shape = list(parts[0].shape)
    for part in parts:
        shape[axis] = part.shape[axis]
        tracer.require_equal(op, part.shape, shape, "the parts may differ only along the joined axis")
    shape[axis] = total(part.shape[axis] for part in parts)

    def pick(at: Sequence[Node], first: int, end: int) -> Node:
        middle = (first + end) // 2
        own = at[axis] - total(part.shape[axis] for part in parts[:middle])
        if end - first > 1:
            return select(at_least_zero(own), pick(at, middle, end), pick(at, first, middle))
        guard = in_range([own], [parts[first].shape[axis]])
        return tracer.read(parts[first], [*at[:axis], own, *at[axis + 1 :]], guard)

    return tracer.define(
        op, _with_static_extents(tracer, op, shape), parts[0].element, lambda at: pick(at, 0, len(parts))
    )


def pad(tracer: Tracer, op: tensor.PadOp, padding: Callable[[Sequence[Node]], Node]) -> Tensor:
    source = contents(tracer, op, op.source)
    low, high = (
        _mixed(tracer, op, _numbers(op.static_low), op.low),
        _mixed(tracer, op, _numbers(op.static_high), op.high),
    )

    def formula(at: Sequence[Node]) -> Node:
        own = [position - before for position, before in zip(at, low)]
        inside = in_range(own, source.shape)
        return select(inside, tracer.read(source, own, inside), padding(at))

    shape = _with_static_extents(tracer, op, [total(parts) for parts in zip(low, source.shape, high)])
    return tracer.define(op, shape, source.element, formula)


def _insert(tracer: Tracer, op: Operation) -> Tensor:
    value, target, *indices = op.operands
    whole, at = contents(tracer, op, target), [tracer.scalar(x) for x in indices]
    new = tracer.define(op, (), whole.element, lambda _: tracer.scalar(value))
    tracer.require(op, in_range(at, whole.shape), f"an index of {op.name} is out of range")
    return patched(tracer, op, whole, new, Slice(at, [ONE] * len(at), [ONE] * len(at), ()))


def _copy(tracer: Tracer, op: Operation) -> None:
    source, old = (contents(tracer, op, value) for value in op.operands)
    tracer.require_equal(op, source.shape, old.shape, "both sides must agree")
    deliver(tracer, op, op.operands[1:], [source])


def _choose(tracer: Tracer, op: arith.SelectOp) -> Value:
    if any(isinstance(tracer.values[value], Memory) for value in op.operands):
        raise refuse(op, "arith.select cannot choose between memrefs; use scf.if around their uses")
    return either(tracer, op, tracer.scalar(op.cond), *(contents(tracer, op, x) for x in (op.lhs, op.rhs)))


def either(tracer: Tracer, op: Operation, condition: Node, a: Tensor, b: Tensor) -> Tensor:
    tracer.require_equal(op, a.shape, b.shape, "both choices must have one shape")
    return tracer.define(
        op, a.shape, a.element, lambda at: select(condition, tracer.read(a, at), tracer.read(b, at))
    )


RULES: dict[str, Callable[[Tracer, Any], Value | None]] = {
    "arith.constant": lambda tracer, op: _constant(tracer, op, op.value),
    "arith.select": _choose,
    "bufferization.materialize_in_destination": _copy,
    "bufferization.to_tensor": lambda tracer, op: contents(tracer, op, op.memref),
    "memref.alloc": _allocate,
    "memref.alloca": _allocate,
    "memref.assume_alignment": lambda tracer, op: tracer.values[op.memref],
    "memref.cast": _cast,
    "memref.collapse_shape": _collapse,
    "memref.copy": _copy,
    "memref.dealloc": lambda tracer, op: None,
    "memref.expand_shape": _expand,
    "memref.get_global": _global,
    "memref.reshape": _reshape,
    "memref.store": lambda tracer, op: deliver(tracer, op, [op.memref], [_insert(tracer, op)]),
    "memref.subview": _extract_slice,
    "memref.transpose": _transpose,
    "memref.view": _view,
    "tensor.cast": _cast,
    "tensor.collapse_shape": _collapse,
    "tensor.concat": _concat,
    "tensor.empty": lambda tracer, op: _filled(tracer, op, None, op.dynamic_sizes),
    "tensor.expand_shape": _expand,
    "tensor.extract_slice": _extract_slice,
    "tensor.from_elements": _from_elements,
    "tensor.insert": _insert,
    "tensor.insert_slice": _insert_slice,
    "tensor.reshape": _reshape,
    "tensor.splat": lambda tracer, op: _filled(tracer, op, tracer.scalar(op.input), op.dynamicSizes),
}
"""For each op, its result."""
