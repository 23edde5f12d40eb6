"""Choosing the axes that a kernel's formulas are written in. None of this changes what is computed."""

from collections.abc import Callable, Sequence
from functools import wraps

from ....hardware.architectures import MAX_EXTENT
from ..algebra.integers import exact_quotient, floordiv, mod, points
from ..algebra.matmuls import matmuls_in
from ..algebra.memo import remembered
from ..algebra.nodes import INT, Axis, Node, Read, Reduce, Scan, Times, axis, is_call, known
from ..algebra.rewrite import find, has_loop, reduce, replace, substitute, transform, walk
from ..algebra.windows import window
from ..plan import Kernel

_DIVISIONS = frozenset(("floordiv", "mod"))
_FULL_TILE = 256  # An axis that is a multiple of this fills any tile by itself.
_SPARSE_TILE = 64  # One shorter than this leaves most of a tile empty: gathering costs less than that.


def _once(rewrite: Callable[[Kernel], Kernel]) -> Callable[[Kernel], Kernel]:
    """Remember a rewrite, which the search asks for many times. Equal kernels may differ in `fused`."""
    found = remembered(lambda kernel, _: rewrite(kernel))
    return wraps(rewrite)(lambda kernel: found(kernel, kernel.fused))


def _divides(node: Node) -> bool:
    return not node.kinds.isdisjoint(_DIVISIONS)


def _division(roots: Sequence[Node], axes: Sequence[Axis], name: str) -> tuple[Axis, list[Node]] | None:
    """An axis that is divided by a factor of its extent, and the two axes that it stands for."""
    for node in walk(roots, _divides):
        if is_call(node, *_DIVISIONS) and isinstance(old := node.operands[0], Axis) and old in axes:
            divisor = node.operands[1]
            if not (divisor.axes or divisor.tensors) and (count := exact_quotient(old.extent, divisor)):
                return old, [axis(name, count), axis(old.name, divisor)]
    return None


def _spliced(axes: Sequence[Axis], old: Axis, parts: Sequence[Node]) -> list[Node]:
    return [new for axis in axes for new in (parts if axis is old else [axis])]


def _split_bound(node: Node) -> Node:
    while isinstance(node, Reduce) and (found := _division([node.body], node.bound, "split")):
        old, (outer, inner) = found
        (body,) = substitute([node.body], {old: outer * inner.operands[0] + inner})
        node = reduce(node.combiner, _spliced(node.bound, old, [outer, inner]), body)
    return node


def split_axes(kernel: Kernel) -> Kernel:
    """Where a reshape reads `[m // S, m % S]`, run over `b` and `s` instead of `m`."""
    while any(map(_divides, kernel.values)):
        name, scanned = kernel.unused_name(), {scan.axis for scan in find(Scan, kernel.values)}
        if not (found := _division(kernel.values, [x for x in kernel.axes if x not in scanned], name)):
            return kernel.with_values(transform(kernel.values, _split_bound, _divides))
        old, (outer, inner) = found
        kernel = kernel.over(
            _spliced(kernel.axes, old, [outer, inner]), {old: outer * inner.operands[0] + inner}
        )
    return kernel


@_once
def share_rows(kernel: Kernel) -> Kernel:
    """Let the output run along a reduction's own axes, if they then have values in common.

    A softmax reads `x[i, r0]` to reduce and `x[i, j]` to write. With `j` called `r0` that is one read.
    """
    for node in sorted(find(Reduce, kernel.values), key=lambda x: -len(x.bound)):
        spare = [axis for axis in kernel.axes if axis not in node.axes]
        taken = {axis.name for axis in kernel.axes}
        fits = [axis.extent for axis in spare] == [axis.extent for axis in node.bound]
        if fits and node.axes <= set(kernel.axes) and taken.isdisjoint(axis.name for axis in node.bound):
            names = dict(zip(spare, node.bound))
            renamed = kernel.over([names.get(axis, axis) for axis in kernel.axes], names)
            if len(find(Read, renamed.values)) < len(find(Read, kernel.values)):
                return renamed
    return kernel


def as_one_axis(outer: Axis, inner: Axis) -> tuple[Axis, dict[Axis, Node]]:
    both = Axis(INT, inner.name, outer.extent * inner.extent)
    return both, {outer: floordiv(both, inner.extent), inner: mod(both, inner.extent)}


def _with_one_axis(kernel: Kernel, outer: Axis, inner: Axis) -> tuple[Kernel, Axis]:
    both, values = as_one_axis(outer, inner)
    return kernel.over([both if x is inner else x for x in kernel.axes if x is not outer], values), both


def _obstacles(roots: Sequence[Node]) -> tuple[int, int]:
    """The gathers and divisions in some formulas; and the arguments that they need to be row-major."""
    windows = [window(access, access.axes) for access in find(Read, roots)]
    outside = walk(roots, lambda node: _divides(node) and not isinstance(node, Read))
    divisions = sum(is_call(node, *_DIVISIONS) for node in outside) * (None not in windows)
    return windows.count(None) + divisions, sum(found.dense for found in windows if found)


def _is_better(old: Sequence[Node], new: Sequence[Node], outer: Axis, inner: Axis) -> bool:
    if (known(outer.extent * inner.extent) or 0) > MAX_EXTENT:
        return False
    before, after = _obstacles(old), _obstacles(new)
    if (known(inner.extent) or 1) % _FULL_TILE == 0:
        return after <= before
    return after[0] <= before[0] or max(points([outer]), points([inner])) < _SPARSE_TILE


def _merge_bound(node: Reduce) -> Node:
    if isinstance(node.body, Times) and node.body.scale:
        return node  # Its scale must stay the same throughout a tile.
    while len(node.bound) > 1:
        *others, outer, inner = node.bound
        both, values = as_one_axis(outer, inner)
        (body,) = substitute([node.body], values)
        if not _is_better([node.body], [body], outer, inner):
            break
        if not isinstance(merged := reduce(node.combiner, [*others, both], body), Reduce):
            return merged
        node = merged
    return node


@_once
def merge_axes(kernel: Kernel) -> Kernel:
    """Make one axis of a matmul's several rows, of its several columns, and of those it sums over."""
    matmuls = matmuls_in(kernel.values)
    if not matmuls:
        return kernel
    if len(matmuls) == len(find(Reduce, kernel.values)):
        outermost = [matmul.node for matmul in matmuls if matmul.node.axes <= set(kernel.axes)]
        kernel = kernel.with_values(replace(kernel.values, {node: _merge_bound(node) for node in outermost}))
    for group in (matmuls[-1].rows, matmuls[-1].columns):
        members = [axis for axis in kernel.axes if axis in group]
        while len(members) > 1:
            *members, outer, inner = members
            merged, both = _with_one_axis(kernel, outer, inner)
            if not _is_better(kernel.roots, merged.roots, outer, inner):
                break
            kernel, members = merged, [*members, both]
    return kernel


@_once
def flattened(kernel: Kernel) -> Kernel:
    """Merge neighbouring axes that every access walks as one, so that tiles need not end with each row."""

    def as_one(nodes: Sequence[Node], merged: Sequence[Node], outer: Axis, inner: Axis) -> bool:
        fits = (known(outer.extent * inner.extent) or MAX_EXTENT + 1) <= MAX_EXTENT
        return fits and _obstacles(merged)[0] <= _obstacles(nodes)[0] == 0

    def rule(node: Node) -> Node:
        while isinstance(node, Reduce) and len(node.bound) > 1:
            *others, outer, inner = node.bound
            both, values = as_one_axis(outer, inner)
            if not as_one([node.body], body := substitute([node.body], values), outer, inner):
                break
            node = reduce(node.combiner, [*others, both], *body)
        return node

    if kernel.splits or kernel.has_ordered_loops:
        return kernel
    kernel = kernel.with_values(transform(kernel.values, rule, has_loop))
    for position in reversed(range(len(kernel.axes) - 1)):
        outer, inner = kernel.axes[position : position + 2]
        merged, _ = _with_one_axis(kernel, outer, inner)
        if as_one(kernel.roots, merged.roots, outer, inner) and all(
            x.strides is None for x in kernel.outputs
        ):
            kernel = merged
    return kernel
