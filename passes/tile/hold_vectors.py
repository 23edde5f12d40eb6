"""Take the latency of memory out of the loops of a merged kernel's matrix-vector products.

A merged kernel has one block on each multiprocessor, so nothing hides a load that its warps wait for. The
matrix comes through a ring buffer. The vector is computed once for a whole run of work tiles, with all its
loads in flight together, and is then held in shared memory:

    for rows { for k { sum += f(x[k]) * w[rows, k] } }

becomes

    held[0] = f(x[0]);  held[1] = f(x[1]);  ...
    for rows { for k { sum += held[k] * w[rows, k] } }

Loads of arrays that the kernel never writes, such as a norm's weights, also move up above the stage's wait.
"""

from collections import Counter
from collections.abc import Sequence
from math import prod

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import Builder
from ...dialects.schedule import LoopSchedule
from ..analysis.effects import has_effects, is_pure
from ..analysis.flow import (
    definer,
    dependencies,
    is_inside,
    is_tile,
    ops_of,
    steps_of,
    tile_bytes,
    users,
)
from ..analysis.matmuls import registers_of
from ..analysis.memory import roots, written_roots
from ..rewriting import all_of, backward_slice, body_of, clone, copy_iteration, move, replace

MAX_STEPS = 64
EARLY_REGISTERS = 96  # For the loads that start early in one block of ops.
SLOW_FUNCTIONS = ("sin", "cos", "exp", "log", "pow", "tanh")
MAX_HELD_BYTES = 2**15  # This much shared memory costs the ring buffer two stages.


def _size(value: SSAValue) -> int:
    return prod(tile.shape_of(value.type))


def _vector_ops(loop: scf.ForOp, step: int) -> list[Operation]:
    """The ops of a loop that need only its counter, and that make no more than one element for each count."""
    ops, known = list[Operation](), set[SSAValue](loop.body.block.args[:1])
    for op in body_of(loop.body.block):
        small = all(_size(x) <= step for x in op.results) and not op.regions
        available = all(x in known or not is_inside(x, loop) for x in op.operands)
        if small and available and (is_pure(op) or isinstance(op, tile.LoadOp)):
            ops.append(op)
            known.update(op.results)
    return ops


def _hoist(load: tile.LoadOp, is_constant: bool) -> None:
    """Start a load as early as its block allows. It passes only the ops that cannot affect it."""
    address = backward_slice(load.operands, lambda op: is_pure(op) and op.parent is load.parent)
    inputs = {definer(x) for op in (*address, load) for x in op.operands}.difference(address)

    def may_affect(op: Operation) -> bool:
        if isinstance(op, tile.AssertOp):  # A window may lie out of bounds, but a view may not.
            return is_inside(load.view, warp.launch_of(load)) and not isinstance(load.view.owner, tile.PickOp)
        passes = (tile.WriteOp, tile.AllocOp, *(tile.WaitOp, tile.StoreOp) * is_constant)
        return has_effects(op) and not isinstance(op, passes)

    first: Operation = load
    while (op := first.prev_op) and op not in inputs and not any(map(may_affect, ops_of(op))):
        first = op
    if first is not load:
        builder, values = Builder.before(first), dict[SSAValue, SSAValue]()
        clone(address, builder, values)
        load.operands = [values.get(x, x) for x in load.operands]
        move([load], builder)


def _compute_before(wait: tile.WaitOp) -> None:
    """Move above a wait the functions, such as a cosine, of values that are known by then."""
    known, op = list[Operation](), wait
    while op := op.next_op:
        inputs = map(definer, op.operands)
        if is_pure(op) and all(
            x in known or x.parent is not wait.parent or x.is_before_in_block(wait) for x in inputs
        ):
            known.append(op)
    slow = (x for op in known if tile.function_of(op) in SLOW_FUNCTIONS for x in op.results)
    move(backward_slice(slow, known.__contains__), Builder.before(wait))


def _for_each_step(
    builder: Builder, loop: scf.ForOp, ops: Sequence[Operation], steps: range
) -> list[dict[SSAValue, SSAValue]]:
    """Copy some of a loop's ops for each of its steps, and return each step's values."""
    counter = loop.body.block.args[0]
    found: list[dict[SSAValue, SSAValue]] = [{counter: builder.constant(k, counter.type)} for k in steps]
    for values in found:
        clone(ops, builder, values)
    return found


def _unroll(loop: scf.ForOp, steps: range) -> None:
    builder, carried = Builder.before(loop), list(loop.iter_args)
    for count in steps:
        carried = copy_iteration(builder, loop, builder.constant(count, loop.lb.type), carried)
    replace(loop, *carried)


def _outermost(loop: scf.ForOp, ops: Sequence[Operation]) -> Operation:
    """The loop over a run of work tiles, if these ops give the same values for each. Otherwise `loop`."""
    outer = loop.parent_op()
    if not isinstance(outer, scf.ForOp) or LoopSchedule.work_tiles.is_set(outer):
        return loop
    inputs = (x for op in ops for x in op.operands if not is_inside(x, loop))
    read = {root for op in ops if isinstance(op, tile.LoadOp) for root in roots(op.view)}
    return loop if any(is_inside(x, outer) for x in inputs) or read & written_roots(outer) else outer


def _hold(loop: scf.ForOp, ops: Sequence[Operation], steps: range) -> bool:
    def narrowest(value: SSAValue) -> SSAValue:
        widens = isinstance(op := value.owner, tile.ConvertOp) and tile_bytes(op.operands[0]) < tile_bytes(
            value
        )
        return op.operands[0] if widens and isinstance(op, Operation) else value

    loaded = set[SSAValue]()
    for op in ops:
        if isinstance(op, tile.LoadOp) or not loaded.isdisjoint(op.operands):
            loaded.update(op.results)
    used = (x for op in ops for x in op.results if x in loaded and any(y not in ops for y in users(x)))
    held = list(dict.fromkeys(map(narrowest, used)))
    are_rows = all(tile.shape_of(x.type) == (1, steps.step) and tile.dtype_of(x.type).is_float for x in held)
    if steps.start or not are_rows or not 0 < sum(map(tile_bytes, held)) * len(steps) <= MAX_HELD_BYTES:
        return False
    needed = backward_slice(held, ops.__contains__)
    builder = Builder.before(_outermost(loop, needed))
    copies = _for_each_step(builder, loop, needed, steps)
    for value in held:
        type = tile.SharedType([1, len(steps) * steps.step], tile.element_of(value.type))
        shared = builder.value(tile.AllocOp("vector", type, managed=True), "vector")
        for start, values in zip(steps, copies):
            builder.insert(tile.WriteOp(values[value], shared, builder.indices([0, start])))
        inner = Builder.before(definer(value))
        read = tile.ReadOp(shared, inner.indices([0, loop.body.block.args[0]]), value.type)
        value.replace_all_uses_with(inner.value(read))
    return True


def hold_vectors(loop: scf.ForOp) -> bool:
    """Unroll a loop that reads only vectors, or hold the vectors of one that streams a matrix."""
    if (steps := steps_of(loop)) is None or not 1 < len(steps) <= MAX_STEPS:
        return False
    if any(has_effects(op) or op.regions for op in loop.body.ops):
        return False
    loads = [op for op in loop.body.ops if isinstance(op, tile.LoadOp) and is_tile(op.result)]
    ops = _vector_ops(loop, steps.step)
    if not set(loads).issubset(ops):
        return _hold(loop, ops, steps)
    if loads:
        _unroll(loop, steps)
    return bool(loads)


def start_loads_early(launch: host.LaunchOp) -> None:
    """Move up the small loads, so that each stage waits for memory about once."""
    written, used = written_roots(launch), Counter[Block | None]()
    multiplied = dependencies(x for op in all_of(tile.MatmulOp, launch) for x in op.operands[:2])
    loads = all_of(tile.LoadOp, launch)
    scalars = [
        op for op in loads if not op.extents
    ]  # They come first, since they may be others' coordinates.
    for op in (*scalars, *(op for op in reversed(loads) if op.extents)):
        is_streamed = len(op.extents) > 1 and (
            op.result in multiplied or isinstance(op.parent_op(), scf.ForOp)
        )
        if not is_streamed:
            used[op.parent] += registers_of(op.result, launch.warps.data)
            if used[op.parent] <= EARLY_REGISTERS:
                _hoist(op, written.isdisjoint(roots(op.view)))
    for wait in all_of(tile.WaitOp, launch):
        _compute_before(wait)
