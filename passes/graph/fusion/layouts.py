"""Choose the order of the axes in memory for the tensors that kernels pass to one another.

A convolution wants its channels contiguous: TMA then loads whole rows of them at any shift of the image. So
the axes that it uses as channels are followed through all the kernels before and after it, and move to the
end of each tensor that is neither an argument nor a result. Other tensors keep the order that was written.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial

from ..algebra.convolutions import as_convolution
from ..algebra.integers import estimate
from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import ONE, Axis, Node, Read, Reduce, Tensor, axes_among, axes_of
from ..algebra.rewrite import element, find, transform
from ..algebra.windows import innermost_first
from ..plan import Kernel, Plan, blocks_in, blocks_of, place_in

_LEAST_CHANNELS = 8  # Fewer do not fill a vector, so pixels are better last.


def _wanted_last(kernel: Kernel) -> set[Axis]:
    """The channels of convolutions, and those of any other window that slides over a channels-last tensor."""
    convolutions = filter(None, map(as_convolution, matmuls_in(kernel.values)))
    axes = {axis for x in convolutions if x.slides for axis in (x.channels, x.filters)}
    for node in find(Reduce, kernel.values):
        for *outer, last in (x.indices for x in find(Read, [node.body]) if len(x.indices) > 2):
            slides = any(at.axes & node.axes and not at.axes.isdisjoint(node.bound) for at in outer[1:])
            axes |= {last} if slides and isinstance(last, Axis) and last in node.axes else set()
    return axes


def _slides_along_rows(kernel: Kernel, moved: Set[Tensor]) -> bool:
    """Whether it pools or filters a tensor that stays channels-first, and so should write one too."""
    windows = () if matmuls_in(kernel.values) else find(Reduce, kernel.values)
    reads = ((node, x) for node in windows for x in find(Read, [node.body]) if x.tensor not in moved)
    lasts = ((node, x.indices[-1].axes) for node, x in reads if len(x.indices) > 2)
    return any(axes & node.axes and not axes.isdisjoint(node.bound) for node, axes in lasts)


def _channels(kernels: Sequence[Kernel]) -> dict[Tensor, list[int]]:
    """The axes of each stored tensor that hold channels."""
    found: dict[Tensor, list[int]] = {}
    wanted = [_wanted_last(kernel) for kernel in kernels]
    waiting = [number for number, axes in enumerate(wanted) if axes]
    while waiting:
        kernel, axes = kernels[number := waiting.pop(0)], wanted[number]
        accesses = [x for x in kernel.accesses if x.tensor.body is not None and len(x.indices) > 2]
        axes.update(axis for x in accesses for k in found.get(x.tensor, ()) for axis in x.indices[k].axes)
        for x in filter(None, map(as_convolution, matmuls_in(kernel.values))):
            axes |= set() if axes.isdisjoint((x.channels, x.filters)) else {x.channels, x.filters}
        for tensor, indices in ((x.tensor, x.indices) for x in accesses):
            if tensor not in found and (own := [k for k, at in enumerate(indices) if at.axes & axes]):
                found[tensor] = own
                waiting += (k for k, x in enumerate(kernels) if tensor in x.inputs or tensor in x.outputs)
    return found


def _permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    shape = tuple(tensor.shape[k] for k in order)
    at = dict(zip(order, axes_of(shape)))
    return replace(tensor, shape=shape, body=element(tensor, [at[k] for k in range(len(order))]))


def rewritten(kernel: Kernel, tensors: Set[Tensor], rule: Callable[[Node], Node]) -> Kernel:
    """The kernel with a rule applied to whatever reads or writes some tensors."""
    if tensors.isdisjoint(kernel.inputs | kernel.outputs):
        return kernel
    change = partial(transform, rule=rule, enter=lambda node: not node.tensors.isdisjoint(tensors))
    return replace(kernel, stores=kernel.changed_stores(change))


def _moved(kernel: Kernel, moves: Mapping[Tensor, tuple[Tensor, list[int]]]) -> Kernel:
    def rule(node: Node) -> Node:
        if not isinstance(node, Read) or node.tensor not in moves:
            return node
        tensor, order = moves[node.tensor]
        return place_in(tensor, [node.indices[k] for k in order], node.guard)

    moved = rewritten(kernel, moves.keys(), rule)
    order = innermost_first(moved.stores[0].place)[::-1] if kernel.stores[0].place.tensor in moves else []
    axes = axes_among([*(x for x in kernel.axes if x not in order), *(x for x in order if x in kernel.axes)])
    fused = tuple(moves[x][0] if x in moves else x for x in kernel.fused)
    return replace(moved, axes=axes, fused=fused)


def renamed(kernel: Kernel, old: Tensor, new: Tensor) -> Kernel:
    """The kernel with one tensor in place of another."""

    def rule(node: Node) -> Node:
        is_old = isinstance(node, Read) and node.tensor is old
        return place_in(new, node.operands[1:], node.operands[0]) if is_old else node

    return rewritten(kernel, {old}, rule)


def _write_results_directly(plan: Plan, moved: set[Tensor]) -> None:
    """A channels-last result needs no copy of a tensor that now lies as it does."""
    for copy in [x for x in plan.block.steps if isinstance(x, Kernel) and len(x.stores) == 1]:
        ((place, source, _),) = copy.stores
        if not (isinstance(source, Read) and source.tensor in moved and place.tensor.body):
            continue
        old, new = source.tensor, place.tensor
        is_alike = (old.shape, old.element, source.operands) == (new.shape, new.element, place.operands)
        if is_alike and new in plan.results:
            moved.remove(old)
            steps = (x for x in plan.block.steps if not (isinstance(x, Kernel) and new in x.outputs))
            plan.block.steps = [renamed(x, old, new) if isinstance(x, Kernel) else x for x in steps]


def choose_layouts(plan: Plan) -> None:
    moves: dict[Tensor, tuple[Tensor, list[int]]] = {}
    kernels = [step for block in blocks_in(plan.block) for step in block.steps if isinstance(step, Kernel)]
    for tensor, channels in _channels(kernels).items():
        order = [*(k for k in range(len(tensor.shape)) if k not in channels), *channels]
        long = [k for k in order if tensor.shape[k] is not ONE]
        is_wide = estimate(tensor.shape[channels[-1]]) >= _LEAST_CHANNELS
        if is_wide and long[-1] != max(long) and tensor not in plan.results:
            moves[tensor] = _permuted(tensor, order), order
    for kernel in kernels if moves else ():
        if _slides_along_rows(kernel, moves.keys()):
            moves = {tensor: move for tensor, move in moves.items() if tensor not in kernel.outputs}
    for block in blocks_in(plan.block) if moves else ():
        block.steps = [_moved(x, moves) if isinstance(x, Kernel) else x for x in block.steps]
    if moves and not any(map(blocks_of, plan.block.steps)):
        _write_results_directly(plan, {tensor for tensor, _ in moves.values()})
