"""Move an elementwise kernel into the epilogue of the matmul whose result it reads.

Fusion gives a matmul to its first reader, and stores it for the others. The gradient of `silu(a) * b` is such
a case: one matmul's result gives both `a`'s gradient and `b`'s, and need not be stored at all.
"""

from collections.abc import Sequence, Set

from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import Node, Read, Tensor
from ..algebra.rewrite import can_fail, find, has_loop, replace
from ..fusion.rules import matmul_nest_of
from ..plan import MAX_STORES, Kernel
from .search import DOUBT, Search
from .siblings import independent_tail
from .steps import Schedule


def _joined(first: Kernel, second: Kernel, needed: Set[Tensor | Node]) -> Kernel | None:
    """The two as one kernel, which does not store what only `second` reads."""
    if first.axes != second.axes or first.writes_in_place or second.writes_in_place:
        return None
    if any(has_loop(x) or can_fail(x) for x in second.values) or not matmuls_in(first.values):
        return None
    written: dict[Node, Node] = {store.place: store.value for store in first.stores}
    wanted = {x for x in find(Read, second.values) if x.tensor in first.outputs}
    if not wanted or not all(x in written and x.dtype == written[x].dtype for x in wanted):
        return None
    kept = tuple(x for x in first.stores if x.place not in wanted or x.place.tensor in needed)
    stores = kept + second.with_values(replace(second.values, written)).stores
    both = Kernel(first.axes, stores, first.op, first.fused + second.fused)
    nest = matmul_nest_of(both)
    return both if nest and not (nest.inner or nest.others) and len(stores) <= MAX_STORES else None


def join_epilogues(kernels: Sequence[Kernel], search: Search, needed: Set[Tensor | Node]) -> list[Kernel]:
    """`needed` has the tensors that something other than these kernels uses."""
    done: list[Kernel] = []
    for number, kernel in enumerate(kernels):
        position = len(done) - len(list(independent_tail(done, kernel))) - 1
        if position >= 0 and not done[position].outputs.isdisjoint(kernel.inputs):
            others = (*done[position + 1 :], *kernels[number + 1 :])
            used = {*needed}.union(*(x.inputs | x.outputs for x in others))
            if both := _joined(done[position], kernel, used):
                apart = Schedule.joining(map(search.best, (done[position], kernel)))
                if search.best(both).seconds * DOUBT < apart.seconds:
                    done[position] = both
                    continue
        done.append(kernel)
    return done
