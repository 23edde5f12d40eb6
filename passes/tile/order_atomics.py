"""Give each atomic the weakest memory order that no program can tell apart from acquire-release.

An atomic whose result is unused observes nothing, so it need not acquire. It need not release if the kernel
never reads its array, because only later kernels can then see it. Nor need it release if no access that it
could publish comes before it. Histograms and scatter-adds therefore stay relaxed, and need no barrier and no
fence.

Before that, the pass turns the plain loads on which a loop spins into atomic loads, so that they see new
values and all the threads of a block agree on them.
"""

from dataclasses import dataclass
from functools import partial, reduce

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import async_copy, host, tile
from ...dialects.builder import INDEX, Builder, integer_of
from ...dialects.definition import Word
from ...dialects.schedule import LoopSchedule
from ..analysis.flow import LOOPS, ancestors, is_inside, is_tile, ops_of
from ..analysis.memory import GLOBAL_WRITES, accessed_view, roots, written_roots
from ..analysis.ordering import may_precede, polling_loads, spins
from ..rewriting import all_of, replace

_ORDERS = {
    (False, False): "relaxed",
    (True, False): "acquire",
    (False, True): "release",
    (True, True): "acq_rel",
}


def _elements_of(builder: Builder, load: tile.LoadOp) -> tuple[list[SSAValue], SSAValue | None]:
    """Express a load's window as the indices and the mask of a gather."""
    indices = list(load.at)
    for position, axis in enumerate(load.axes.data):
        steps = builder.convert(builder.value(tile.IotaOp(load.extents, position)), INDEX)
        indices[axis] = builder.add(steps, indices[axis])
    tests = [builder.apply("ge", x, 0) for x in indices]
    tests += [builder.apply("lt", x, builder.dim(load.view, axis)) for axis, x in enumerate(indices)]
    return indices, reduce(partial(builder.apply, "and"), tests) if tests else None


def _make_atomic(load: tile.LoadOp | tile.GatherOp) -> None:
    builder = Builder.before(load)
    indices, mask = (
        _elements_of(builder, load) if isinstance(load, tile.LoadOp) else (load.indices, load.mask)
    )
    value = builder.value(tile.AtomicLoadOp(load.view, indices, tile.shape_of(load.result.type), mask))
    replace(load, builder.apply("select", mask, value, load.fill) if mask and load.fill else value)


def make_polling_atomic(top: Operation) -> None:
    """Make polling loads atomic. This must precede dead code elimination, which would erase their loops."""
    for load in polling_loads(top):
        _make_atomic(load)


def _is_read(op: Operation) -> bool:
    """Whether the block learns anything about the contents of global memory from this access."""
    if isinstance(op, GLOBAL_WRITES):
        return any(result.first_use for result in op.results)
    return not isinstance(op, async_copy.StoreOp)


def _stays_in_place(op: tile.AtomicAccess, kernel: Operation) -> bool:
    """Whether an atomic accesses the same single element every time that it runs within a work tile."""
    loops = [loop for loop in ancestors(op, kernel) if isinstance(loop, LOOPS)]
    moving = (x for x in (op.view, *op.indices) if integer_of(x) is None)
    return not any(is_tile(x) or any(is_inside(x, loop) for loop in loops) for x in moving)


def _weaken(kernel: Operation, atomics: list[tile.AtomicAccess]) -> None:
    arrays = {op: roots(view) for op in ops_of(kernel) if (view := accessed_view(op))}
    read, written = {root for op in filter(_is_read, arrays) for root in arrays[op]}, written_roots(kernel)
    shared = [op for op in arrays if arrays[op] & written]

    def has_something_to_publish(op: tile.AtomicAccess) -> bool:
        if isinstance(kernel, host.LaunchOp):  # Its roles may synchronise in ways that this pass cannot see.
            return True
        others = (x for x in shared if x is not op or not _stays_in_place(op, kernel))
        return any(may_precede(x, op) for x in others)

    for op in atomics:
        releases = bool(arrays[op] & read) and has_something_to_publish(op)
        op.order = Word(_ORDERS[_is_read(op), releases])


@dataclass(frozen=True)
class OrderAtomics(ModulePass):
    """Make the loads of spin loops atomic, and relax the atomics whose ordering cannot be observed."""

    name = "tile-order-atomics"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in (x for x in ops_of(op) if isinstance(x, tile.GridOp | host.LaunchOp)):
            make_polling_atomic(kernel)
            for loop in filter(spins, all_of(scf.WhileOp, kernel)):
                LoopSchedule.spins.set(loop)
            if atomics := [x for x in all_of(tile.AtomicAccess, kernel) if x.writes and x.order is None]:
                _weaken(kernel, atomics)
