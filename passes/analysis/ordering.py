"""Which ops order a block's memory accesses against those of other blocks, and what may move past them."""

from collections.abc import Iterable

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, tile
from ...dialects.builder import constant_of
from ...dialects.schedule import LoopSchedule
from .flow import controls, definer, dependencies, flows, is_inside, is_own_loop, ops_of
from .memory import roots, written_roots

COMBINING_STORES = (tile.StoreOp, tile.CopyFromSharedOp, async_copy.StoreOp)
_STEPS = ("add", "sub", "mul", "div", "floordiv", "shl", "shr")
_Load = tile.LoadOp | tile.GatherOp


def ordering_ops(top: Operation) -> list[tile.AtomicAccess]:
    """The atomics and waits in `top` that acquire or release."""
    return [op for op in ops_of(top) if isinstance(op, tile.AtomicAccess) and (op.acquires or op.releases)]


def waiting_ops(kernel: Operation) -> list[Operation]:
    """The waits and spin loops, which end only when another block has done something."""
    return [op for op in ops_of(kernel) if isinstance(op, tile.WaitOp) or LoopSchedule.spins.is_set(op)]


def _path_from_root(op: Operation) -> list[Operation]:
    parent = op.parent_op()
    return [*_path_from_root(parent), op] if parent else [op]


def _kernel_of(op: Operation) -> Operation:
    """The kernel around an op. While the frontend is still building that kernel, this is the outermost op."""
    around = _path_from_root(op)
    return next((x for x in around if isinstance(x, tile.GridOp | host.LaunchOp)), around[0])


def _compare_positions(a: Operation, b: Operation) -> tuple[list[Operation], bool]:
    """The common ancestors of two ops, and whether `a` runs first when one pass through them runs both."""
    first, second = _path_from_root(a), _path_from_root(b)
    common = [x for x, y in zip(first[:-1], second[:-1]) if x is y]
    x, y = first[len(common)], second[len(common)]
    if x.parent is y.parent:
        return common, x is not y and x.is_before_in_block(y)
    return common, isinstance(common[-1], scf.WhileOp) and x.parent_region() is common[-1].before_region


def comes_before(a: Operation, b: Operation) -> bool:
    """Whether `a` can run before `b` within one iteration of the loops around both."""
    return _compare_positions(a, b)[1]


def may_precede(a: Operation, b: Operation) -> bool:
    """Whether `a` can run before `b` within one work tile, possibly in an earlier iteration of a loop."""
    common, earlier = _compare_positions(a, b)
    inside = common[common.index(_kernel_of(a)) :]
    return earlier or any(map(is_own_loop, inside))


def _combiner(op: Operation) -> str | None:
    if isinstance(op, tile.AtomicOp):
        return None if op.result.first_use or op.function.data == "exchange" else op.function.data
    return op.combine.data if isinstance(op, COMBINING_STORES) and op.combine else None


def commute(a: Operation, b: Operation) -> bool:
    """Whether two writes combine values with the same function, so that their order cannot be observed."""
    return _combiner(a) is not None and _combiner(a) == _combiner(b)


def _tested_by(loop: scf.WhileOp) -> set[SSAValue]:
    return dependencies(controls(loop))


def _computed_from(values: Iterable[SSAValue], loop: scf.WhileOp) -> set[SSAValue]:
    """The backward slice of some values within a loop, without control dependences."""
    found, pending = set[SSAValue](), list(values)
    while pending:
        if (x := pending.pop()) not in found and is_inside(x, loop):
            found.add(x)
            op = definer(x)
            assigned = (source for flow in flows(op) if x in flow.targets for source in flow.sources)
            pending += assigned if op.regions else op.operands
    return found


def _advances(value: SSAValue, loop: scf.WhileOp) -> bool:
    """Whether a value is computed from its own previous value, like a counter or a linked-list pointer."""
    op = definer(value)
    steps = isinstance(op, _Load) or tile.function_of(op) in _STEPS
    return steps and value in _computed_from(op.operands, loop)


def _polled_by(loop: scf.WhileOp) -> list[_Load]:
    """The plain loads with which a loop polls memory that another block or kernel may write.

    An array that this kernel does not write counts as polled only if nothing else could change the loop's
    test. So a loop that counts up to a loaded bound, or that searches an array, polls nothing.
    """
    tested = _tested_by(loop)

    def arrays_behind(values: Iterable[SSAValue]) -> set[SSAValue]:
        return {root for x in values if isinstance(x.owner, _Load) for root in roots(x.owner.view)}

    inside = [x for x in tested if is_inside(x, loop)]
    watched = arrays_behind(inside) & written_roots(_kernel_of(loop))
    for test in (x for x in inside if tile.element_of(x.type) == i1):
        sources = _computed_from([test], loop)
        if arrays_behind(sources) and not any(_advances(x, loop) for x in sources):
            watched |= arrays_behind(sources)
    return [op for x in tested if isinstance(op := x.owner, _Load) and roots(op.view) & watched]


def polling_loads(kernel: Operation) -> list[_Load]:
    """The plain loads on which a kernel's `while` loops spin, in program order."""
    ops = ops_of(kernel)
    polled = {load for op in ops if isinstance(op, scf.WhileOp) for load in _polled_by(op)}
    return [op for op in ops if isinstance(op, _Load) and op in polled]


def spins(loop: scf.WhileOp) -> bool:
    """Whether a loop repeats an atomic until it returns some value.

    A loop that takes tickets from a counter is doing work, and does not count as spinning.
    """

    def takes_a_ticket(op: Operation) -> bool:
        return isinstance(op, tile.AtomicOp) and op.function.data == "add" and bool(constant_of(op.value))

    sources = (x.owner for x in _tested_by(loop) if is_inside(x, loop))
    return any(isinstance(op, tile.AtomicAccess) and not takes_a_ticket(op) for op in sources)
