"""Let the kernels that compute the parts of a concatenation write straight into it.

A fused concatenation is `c >= 64 ? b[c - 64] : a[c]`. If `a` and `b` lie side by side in one array, that is a
plain read, which TMA can load. If elementwise work is all that reads the array, each part's kernel does its
share of that work, and the array is never stored. This is for the results of matmuls, which cannot be
computed where they are read.
"""

from collections.abc import Iterator
from dataclasses import replace as with_fields
from functools import partial
from typing import NamedTuple

from ....hardware.architectures import VECTOR_BYTES
from ..algebra.build import all_of, conjuncts, in_range, read, select
from ..algebra.integers import at_least_zero, exact_quotient
from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import TRUE, ZERO, Axis, Node, Read, Tensor, axes_of, index, is_call
from ..algebra.rewrite import can_fail, has_loop, reads_of, replace, substitute, walk
from ..plan import Kernel, Plan, Store, blocks_in, inputs_of, place_in
from .layouts import rewritten


class _Seam(NamedTuple):
    """Two reads that would be one, at `position` along an axis, if their tensors lay side by side."""

    first: Read
    second: Read
    axis: int
    position: Node


def _with(values: tuple[Node, ...], axis: int, value: Node) -> tuple[Node, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def _seam(node: Node) -> _Seam | None:
    if not is_call(node, "select"):
        return None
    test, second, first = node.operands
    if not (
        is_call(test, "ge")
        and test.operands[1] is ZERO
        and isinstance(first, Read)
        and isinstance(second, Read)
    ):
        return None
    a, b, beyond = first.tensor, second.tensor, test.operands[0]
    for axis in reversed(range(len(a.shape)) if len(a.shape) == len(b.shape) and a is not b else ()):
        at = _with(first.indices, axis, position := beyond + a.shape[axis])
        same = place_in(a, at, first.guard) is first and _with(a.shape, axis, b.shape[axis]) == b.shape
        if same and place_in(b, _with(at, axis, beyond), second.guard) is second:
            return _Seam(first, second, axis, position)
    return None


def _seams(plan: Plan) -> Iterator[_Seam]:
    """Those between tensors that the plan's outermost block computes, and whose rows would stay aligned."""
    kernels = [step for step in plan.block.steps if isinstance(step, Kernel)]
    movable = {
        x for kernel in kernels for x in kernel.outputs if x.body is not None and x not in plan.results
    }
    products = {x for kernel in kernels if matmuls_in(kernel.values) for x in kernel.outputs}
    for node in walk((x for kernel in kernels for x in kernel.values), lambda node: "select" in node.kinds):
        if (seam := _seam(node)) and (parts := {seam.first.tensor, seam.second.tensor}) <= movable:
            run = index(VECTOR_BYTES // node.dtype.bytes)
            # A kernel's loads cannot run ahead in an array that it also writes.
            chained = any(parts & kernel.inputs and parts & kernel.outputs for kernel in kernels)
            if parts & products and not chained and all(exact_quotient(x.shape[-1], run) for x in parts):
                yield seam


def _join(plan: Plan, seam: _Seam) -> Tensor:
    a, b, axis = seam.first.tensor, seam.second.tensor, seam.axis
    at = axes_of(shape := _with(a.shape, axis, a.shape[axis] + b.shape[axis]))
    beyond = at[axis] - a.shape[axis]
    body = select(at_least_zero(beyond), read(b, _with(at, axis, beyond)), read(a, at))
    both = Tensor(next(plan.numbers), shape, a.element, a.dtype, a.op, body)

    def as_one(first: Read, second: Read, position: Node) -> Node:
        indices, shared = _with(first.indices, axis, position), set(conjuncts(second.guard))
        kept = [x for x in conjuncts(first.guard) if x in shared]
        return read(both, indices, all_of([*kept, in_range(indices, shape)]))

    def joined(node: Node) -> Node:
        found = _seam(node)
        is_this = found and (found.first.tensor, found.second.tensor, found.axis) == (a, b, axis)
        return as_one(found.first, found.second, found.position) if found and is_this else node

    def moved(node: Node) -> Node:
        if not isinstance(node, Read) or node.tensor not in (a, b):
            return node
        start = ZERO if node.tensor is a else a.shape[axis]
        return place_in(both, _with(node.indices, axis, node.indices[axis] + start), node.guard)

    for block in blocks_in(plan.block):
        for rule in joined, moved:
            block.steps = [rewritten(x, {a, b}, rule) if isinstance(x, Kernel) else x for x in block.steps]
    return both


def _continued(reader: Kernel, access: Read, writer: Kernel) -> Kernel:
    """The writer, going on to do the reader's work on the elements that it has computed."""
    ((place, value, _),) = writer.stores
    at = {axis: own for axis, own in zip(access.indices, place.indices) if isinstance(axis, Axis)}
    nodes = substitute([node for store in reader.stores for node in store[:2]], at)
    new = iter(replace(nodes, {place: value}))
    stores = tuple(Store(next(new), next(new)) for _ in reader.stores)  # pyright: ignore
    return with_fields(writer, stores=stores, fused=(*reader.fused, *writer.fused))


def _dissolve(plan: Plan, whole: Tensor) -> None:
    """Put the only reader of a concatenation into its writers, if it takes each element once."""
    steps = plan.block.steps
    readers = [step for step in steps if whole in inputs_of(step)]
    writers = [step for step in steps if isinstance(step, Kernel) and whole in step.outputs]
    if len(readers) != 1 or not isinstance(reader := readers[0], Kernel) or not writers:
        return
    (access, *others), end = reads_of(whole, reader.values), steps.index(reader)
    covers = [at for at in access.indices if at is not ZERO]
    if (
        others
        or access.guard is not TRUE
        or len(covers) != len(reader.axes)
        or set(covers) != set(reader.axes)
    ):
        return
    if any(isinstance(at, Axis) and at.extent is not size for at, size in zip(access.indices, whole.shape)):
        return
    is_simple = not any(has_loop(x) or can_fail(x) for x in reader.values) and all(
        store.place.axes == set(reader.axes) and not store.combiner for store in reader.stores
    )
    between = steps[steps.index(writers[0]) : end + 1]
    undisturbed = all(isinstance(step, Kernel) and not step.writes_in_place for step in between)
    is_whole = all(at is not ZERO or size is index(1) for at, size in zip(access.indices, whole.shape))
    if is_simple and undisturbed and is_whole and all(len(x.stores) == 1 for x in writers):
        steps[end : end + 1] = map(partial(_continued, reader, access), writers)
        plan.block.steps = [step for step in steps if step not in writers]


def write_into_concatenations(plan: Plan) -> None:
    joined: list[Tensor] = []
    while seam := next(_seams(plan), None):
        joined.append(_join(plan, seam))
    for whole in joined:
        _dissolve(plan, whole)
