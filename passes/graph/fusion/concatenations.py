"""Let the kernels that compute the parts of a concatenation write straight into it.

A fused concatenation is `c >= 64 ? b[c - 64] : a[c]`. If `a` and `b` lie side by side in one array, that is a
plain read, which TMA can load. If elementwise work is all that reads the array, each part's kernel does its
share of that work, and the array is never stored. This is for the results of matmuls, which cannot be
computed where they are read. The phases of a transposed convolution are such parts, which the reader
interleaves and may crop.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace as with_fields
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from ....hardware.architectures import VECTOR_BYTES
from ..algebra import nodes
from ..algebra.build import all_of, conjuncts, in_range, read, select
from ..algebra.integers import at_least_zero, exact_quotient, floordiv, linear, recombine
from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import (
    ONE,
    TRUE,
    ZERO,
    Axis,
    Node,
    Read,
    Tensor,
    axes_of,
    index,
    is_call,
    known,
    total,
    with_item,
)
from ..algebra.rewrite import can_fail, has_loop, reads_of, replace, substitute, walk
from ..algebra.windows import innermost_first
from ..plan import Kernel, Plan, blocks_in, inputs_of, place_in
from .axes import flattened
from .layouts import rewritten


class _Seam(NamedTuple):
    """Two reads that would be one, at `position` along an axis, if their tensors lay side by side."""

    first: Read
    second: Read
    axis: int
    position: Node


def _seams_of(node: Node) -> Iterator[_Seam]:
    """There are several if the parts have several axes of extent 1. The last axis comes first."""
    if not is_call(node, "select"):
        return
    test, second, first = node.operands
    if not (
        is_call(test, "ge")
        and test.operands[1] is ZERO
        and isinstance(first, Read)
        and isinstance(second, Read)
    ):
        return
    a, b, beyond = first.tensor, second.tensor, test.operands[0]
    for axis in reversed(range(len(a.shape)) if len(a.shape) == len(b.shape) and a is not b else ()):
        at = with_item(first.indices, axis, position := beyond + a.shape[axis])
        same = place_in(a, at, first.guard) is first and with_item(a.shape, axis, b.shape[axis]) == b.shape
        if same and place_in(b, with_item(at, axis, beyond), second.guard) is second:
            yield _Seam(first, second, axis, position)


def _is_in_order(seam: _Seam, reader: Kernel) -> bool:
    """Whether the axis before the seam's is also the one before it in what the reader stores."""
    order, previous = innermost_first(reader.stores[0].place), seam.first.indices[: seam.axis][-1:]
    pairs = [*zip(order, order), *pairwise(order)]
    return any(inner in seam.position.axes and outer in at.axes for inner, outer in pairs for at in previous)


def _seams(plan: Plan) -> Iterator[_Seam]:
    """The seams between tensors of the plan's outermost block whose rows would stay aligned if joined."""
    kernels = [step for step in plan.block.steps if isinstance(step, Kernel)]
    movable = {
        x for kernel in kernels for x in kernel.outputs if x.body is not None and x not in plan.results
    }
    products = {x for kernel in kernels if matmuls_in(kernel.values) for x in kernel.outputs}
    for reader in kernels:
        for node in walk(reader.values, lambda node: "select" in node.kinds):
            seam = max(_seams_of(node), key=partial(_is_in_order, reader=reader), default=None)
            if seam and (parts := {seam.first.tensor, seam.second.tensor}) <= movable:
                run = index(
                    VECTOR_BYTES // node.dtype.bytes if seam.axis == len(seam.first.indices) - 1 else 1
                )
                # A kernel's loads cannot run ahead in an array that it also writes.
                chained = any(parts & kernel.inputs and parts & kernel.outputs for kernel in kernels)
                if parts & products and not chained and all(exact_quotient(x.shape[-1], run) for x in parts):
                    yield seam


def _join(plan: Plan, seam: _Seam) -> Tensor:
    a, b, axis = seam.first.tensor, seam.second.tensor, seam.axis
    at = axes_of(shape := with_item(a.shape, axis, a.shape[axis] + b.shape[axis]))
    beyond = at[axis] - a.shape[axis]
    body = select(at_least_zero(beyond), read(b, with_item(at, axis, beyond)), read(a, at))
    both = Tensor(next(plan.numbers), shape, a.element, a.dtype, a.op, body)

    def as_one(first: Read, second: Read, position: Node) -> Node:
        indices, shared = with_item(first.indices, axis, position), set(conjuncts(second.guard))
        kept = [x for x in conjuncts(first.guard) if x in shared]
        return read(both, indices, all_of([*kept, in_range(indices, shape)]))

    def joined(node: Node) -> Node:
        own = (x for x in _seams_of(node) if (x.first.tensor, x.second.tensor, x.axis) == (a, b, axis))
        return next((as_one(x.first, x.second, x.position) for x in own), node)

    def moved(node: Node) -> Node:
        if not isinstance(node, Read) or node.tensor not in (a, b):
            return node
        start = ZERO if node.tensor is a else a.shape[axis]
        return read(both, with_item(node.indices, axis, node.indices[axis] + start), node.guard)

    for block in blocks_in(plan.block):
        for rule in joined, moved:
            block.steps = [rewritten(x, {a, b}, rule) if isinstance(x, Kernel) else x for x in block.steps]
    return both


def _point(reader: Kernel, access: Read, indices: Sequence[Node]) -> dict[Axis, Node]:
    """The reader's point at which it reads an element, if `access` has only axes and their two digits."""

    def weight(at: Node) -> Node:
        return at.operands[1] if is_call(at, "floordiv") else ONE

    pairs = list(zip(access.indices, indices))
    return {x: recombine(total(own * weight(at) for at, own in pairs if x in at.axes)) for x in reader.axes}


def _cropped(writer: Kernel, at: Node, extent: Node) -> Kernel | None:
    """The writer without the points at which an index is past an extent."""
    if at_least_zero(extent - at - 1) is TRUE:
        return writer
    steps, start = linear(at) or ({}, ZERO)
    if len(steps) != 1:
        return None
    ((old, step),) = steps.items()
    count = floordiv(extent - start + step - 1, step)
    if not 0 < (known(count) or 0) <= (known(old.extent) or 0):
        return None
    new = nodes.axis(old.name, count)
    return writer.over([new if x is old else x for x in writer.axes], {old: new})


def _continued(reader: Kernel, access: Read, writer: Kernel | None) -> Kernel | None:
    """The writer, going on to do the reader's work on the elements that it has computed.

    None if it would have to scatter them, as a phase would in a channels-first result.
    """
    for own in reader.axes:
        writer = writer and _cropped(
            writer, _point(reader, access, writer.stores[0].place.indices)[own], own.extent
        )
    if not writer or len(writer.stores) != 1:
        return None
    place, value, _ = writer.stores[0]
    at = _point(reader, access, place.indices)
    steps, _ = linear(at[innermost_first(reader.stores[0].place)[0]]) or ({}, ZERO)
    if ONE not in steps.values() or substitute([access], at) != [place]:
        return None
    stores = reader.changed_stores(lambda nodes: replace(substitute(nodes, at), {place: value}))
    return with_fields(writer, stores=stores, fused=(*reader.fused, *writer.fused))


def _dissolve(plan: Plan, whole: Tensor) -> None:
    """Put the only reader of a concatenation into its writers, if it takes no element twice."""
    steps = plan.block.steps
    readers = [step for step in steps if whole in inputs_of(step)]
    writers = [step for step in steps if isinstance(step, Kernel) and whole in step.outputs]
    if len(readers) != 1 or not isinstance(reader := readers[0], Kernel) or not writers or not reader.axes:
        return
    (access, *others), end = reads_of(whole, reader.values), steps.index(reader)
    is_one_to_one = all(x is at for x, at in _point(reader, access, access.indices).items())
    is_simple = not any(has_loop(x) or can_fail(x) for x in reader.values) and all(
        store.place.axes == set(reader.axes) and not store.combiner for store in reader.stores
    )
    between = steps[steps.index(writers[0]) : end + 1]
    undisturbed = all(isinstance(step, Kernel) and not step.writes_in_place for step in between)
    if others or access.guard is not TRUE or not (is_one_to_one and is_simple and undisturbed):
        return
    if len(continued := [x for own in writers if (x := _continued(reader, access, own))]) == len(writers):
        steps[end : end + 1] = continued
        plan.block.steps = [step for step in steps if step not in writers]
    else:
        steps[end] = flattened(reader)  # A phase and its position are then one axis of the transposition.


def write_into_concatenations(plan: Plan) -> None:
    joined: list[Tensor] = []
    while seam := next(_seams(plan), None):
        joined.append(_join(plan, seam))
    for whole in joined:
        _dissolve(plan, whole)
