"""Work that is better done once, in a kernel of its own, than where a formula has it."""

from collections.abc import Iterator, Sequence

from xdsl.ir import Operation

from ..algebra.build import all_of, element_type, neutral, read, select, unwidened
from ..algebra.integers import at_least_zero, floordiv, points
from ..algebra.nodes import Axis, Node, Read, Reduce, Tensor, Times, axes_of, axis, in_order, index, known
from ..algebra.rewrite import find, guarded, has_loop, reduce, replace, substitute, transform
from ..algebra.windows import innermost_first
from ..plan import Kernel
from .rules import FEW_ROWS, LONG_ROW, missing, swept_axes

_MAX_REUSE = (
    512  # Rows or columns that an operand may serve and still be computed by each block that wants it.
)
_PIECE = 2**15  # Elements of a long reduction that one block takes.


class Stage:
    """Makes kernels that store parts of formulas. A part that is asked for twice is stored once."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.numbers = numbers
        self.new: list[Kernel] = []
        self._stored: dict[Node, Node] = {}

    def store(self, node: Node, axes: Sequence[Axis], op: Operation) -> Node:
        """A read that gives the same as `node`, whose free axes are these."""
        if node not in self._stored:
            tensor = self.memory(node, axes, op)
            (tensor.body,) = substitute([node], dict(zip(axes, axes_of(tensor.shape))))
            self.new.append(Kernel.storing(tensor))
            self._stored[node] = read(tensor, axes)
        return self._stored[node]

    def memory(self, node: Node, axes: Sequence[Axis], op: Operation) -> Tensor:
        shape = tuple(axis.extent for axis in axes)
        return Tensor(next(self.numbers), shape, element_type(node.format), node.format, op)


def _overlaps(operand: Node, bound: Sequence[Axis]) -> bool:
    """Whether it slides a window, as a convolution does: stored, it would be many times its source."""
    indices = [at for access in find(Read, [operand]) for at in access.indices if not at.tensors]
    return any(
        not at.axes.isdisjoint(bound) and not at.axes <= set(bound) and _is_sum_of_units(at) for at in indices
    )


def _is_sum_of_units(at: Node) -> bool:
    """Whether two of its axes can reach one element; a reshape's never do."""
    steps = sorted(((abs(factor), atoms) for atoms, factor in at.terms.items() if atoms), key=lambda x: x[0])
    reach = 1
    for step, (atom, *others) in steps:
        if others or not isinstance(atom, Axis) or step < reach:
            return True
        reach = step * points([atom])
    return False


def stage_operands(kernel: Kernel, stage: Stage) -> Kernel:
    """Store a computed operand that many blocks want. Each then gets it by TMA, and does only products."""
    stored: dict[Node, Node] = {}
    for node in find(Reduce, kernel.values):
        for side in node.body.operands if isinstance(node.body, Times) else ():
            source = side if side.format.bytes == 2 else unwidened(side)
            if (
                isinstance(source, Read)
                or not source.tensors
                or has_loop(source)
                or _overlaps(source, node.bound)
            ):
                continue
            if points(missing(kernel, source)) > _MAX_REUSE:
                largest = max(find(Read, [source]), key=lambda access: points(access.axes))
                order = list(dict.fromkeys([*innermost_first(largest), *reversed(in_order(source.axes))]))
                stored[source] = stage.store(source, order[::-1], kernel.op)
    return kernel.with_values(replace(kernel.values, stored)) if stored else kernel


def spread_reductions(kernel: Kernel, stage: Stage) -> Kernel:
    """Reduce a few long rows in pieces, so that every multiprocessor gets some."""
    if points(kernel.axes) >= FEW_ROWS or swept_axes(kernel):
        return kernel

    def rule(node: Node) -> Node:
        if not isinstance(node, Reduce) or not node.axes <= set(kernel.axes):
            return node
        unknown = not kernel.axes and any(known(x.extent) is None for x in node.bound)
        if points(node.bound) <= LONG_ROW and not unknown:
            return node
        outer, *inner = node.bound
        length = index(max(1, _PIECE // points(inner)))
        piece, within = axis("piece", floordiv(outer.extent + length - 1, length)), axis("within", length)
        position = piece * length + within
        exists = all_of([at_least_zero(outer.extent - position - 1)])
        term = guarded(substitute([node.body], {outer: position})[0], exists)
        partial = reduce(
            node.combiner, [within, *inner], select(exists, term, neutral(node.combiner, node.format))
        )
        return reduce(node.combiner, [piece], stage.store(partial, in_order(partial.axes), kernel.op))

    return kernel.with_values(transform(kernel.values, rule, has_loop))
