"""Prefetch into registers the loads of a loop that do not go through a ring buffer.

The operands of matmuls without tensor cores, and the scales of fp8 matmuls, are loaded one iteration early:

    for k { x = load(k); matmul(x) }    becomes    x = load(0); for k { y = load(k + 1); matmul(x); x = y }

The next iteration's tiles are then in flight while this iteration's are multiplied. The kernel must not write
their arrays. The extra load in the last iteration is harmless, because a window may lie out of bounds and
nothing reads the result.

A loop of matmuls that stores, such as a recurrence over chunks, gets its scalars and vectors in the same way.
So does one whose vectors are short.

A loop with no matmul may do so little in an iteration that many must be in flight. It is unrolled, and each
group of iterations starts with the loads of the next group. They may depend on one another, and may be
gathers too, which are skipped past the loop's end.

In an `ordered` launch a loop's matrices come through a ring buffer, and vectors that are too long to hold in
shared memory are loaded one iteration early. The last iteration loads its own again, since other blocks may
still be writing what lies beyond.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile
from ...dialects.builder import Builder, integer_of
from ...dialects.levels import architecture_of
from ...dialects.location import where
from ...dialects.schedule import LaunchSchedule, LoopSchedule, add_remark
from ...hardware.architectures import WARPGROUP
from ...hardware.mma_dtypes import is_fp8
from ..analysis.effects import has_effects, is_pure
from ..analysis.flow import (
    LOOPS,
    control_dependences,
    dependencies,
    elementwise_chain,
    is_inside,
    is_tile,
    ops_of,
    steps_of,
    terminator,
)
from ..analysis.matmuls import on_tensor_cores, registers_of
from ..analysis.memory import roots, written_roots
from ..analysis.ordering import ordering_ops
from ..analysis.wide import may_be_wide
from ..rewriting import (
    LaunchPass,
    add_carried_values,
    all_of,
    backward_slice,
    body_of,
    clone,
    remove_dead_code,
    replace,
)
from .hold_vectors import hold_vectors, start_loads_early

Values = Sequence[SSAValue]

# A loop runs ahead unasked only if an iteration is this small. A larger one has enough loads in flight.
_SMALL_LOAD_REGISTERS, _SMALL_BODY = 4, 32
_USUAL_REGISTERS, _USUAL_GROUP = 32, 16  # For the loads of one group.
_MAX_GROUP = 32
_SHORT_VECTORS = 64  # A thread holds a quarter of a row that is broadcast over an accumulator.


def _loads_to_prefetch(matmul: tile.MatmulOp) -> Sequence[tile.LoadOp | tile.GatherOp]:
    """The loads of a matmul's operands if it has no tensor cores, or of its scales if it multiplies fp8.

    Only scalars and columns count as scales.
    """

    def loads_behind(values: Sequence[SSAValue]) -> list[tile.LoadOp | tile.GatherOp]:
        ops = backward_slice(
            values, lambda op: op.parent is matmul.parent and not isinstance(op, tile.MatmulOp)
        )
        return [op for op in ops if isinstance(op, tile.LoadOp | tile.GatherOp)]

    if not on_tensor_cores(matmul):
        return [
            op
            for op in loads_behind(matmul.operands[:2])
            if isinstance(op, tile.LoadOp) and is_tile(op.result)
        ]
    if not is_fp8(tile.dtype_of(matmul.left.type)):
        return []
    scales = loads_behind(elementwise_chain(matmul)[-1].results)
    return [op for op in scales if tile.shape_of(op.result.type)[1:] in ((), (1,))]


def address_slice(
    load: tile.LoadOp | tile.GatherOp, loop: scf.ForOp, in_range: bool = False
) -> list[Operation] | None:
    """The load and the ops that compute its address, if they need nothing from the loop but its counter.

    The loop may make the load's view only if the load will stay `in_range` of the loop's iterations.
    """
    ops = [*backward_slice(load.operands, lambda op: is_pure(op) and op.parent is load.parent), load]
    known = {loop.body.block.args[0], *(result for op in ops for result in op.results)}
    free = all(x in known or not is_inside(x, loop) for op in ops for x in op.operands)
    return ops if free and (in_range or not is_inside(load.view, loop)) else None


def rotate(
    loop: scf.ForOp, address_slices: list[list[Operation]], before: Operation, in_range: bool = False
) -> None:
    """Do these loads one iteration early. With `in_range`, never those of an iteration past the end."""
    counter, loads = loop.body.block.args[0], [own[-1].results[0] for own in address_slices]

    def load_at(builder: Builder, place: SSAValue) -> list[SSAValue]:
        values: dict[SSAValue, SSAValue] = {counter: place}
        clone(dict.fromkeys(op for own in address_slices for op in own), builder, values)
        return [values[load] for load in loads]

    builder = Builder.before(before)
    place = builder.add(counter, loop.step)
    if in_range:
        place = builder.apply("select", builder.apply("lt", place, loop.ub), place, counter)
    following = load_at(builder, place)

    def use_carried(_: object, carried: Sequence[SSAValue]) -> list[SSAValue]:
        for load, value in zip(loads, carried):
            load.replace_all_uses_with(value)
        return following

    builder = Builder.before(loop)
    if not in_range or integer_of(runs := builder.apply("lt", loop.lb, loop.ub)):
        first = load_at(builder, loop.lb)
    else:
        first = builder.branch(
            runs, partial(load_at, place=loop.lb), lambda inner: [inner.constant(0, x.type) for x in loads]
        )
    add_carried_values(loop, first, use_carried)


def _rotate_vectors(loop: scf.ForOp) -> bool:
    """Load early the vectors of a loop that only reads memory, and that streams a matrix."""
    loads = [op for op in loop.body.ops if isinstance(op, tile.LoadOp) and is_tile(op.result)]
    if len(steps_of(loop) or ()) < 2:
        return False
    if any(map(has_effects, ops_of(loop))) or all(len(op.extents) == 1 for op in loads):
        return False
    slices = [own for op in loads if len(op.extents) == 1 and (own := address_slice(op, loop))]
    if slices:
        rotate(loop, slices, loads[0], in_range=True)
    return bool(slices)


def _rotate_gates(loop: scf.ForOp, written: frozenset[SSAValue]) -> bool:
    """Load early the scalars and vectors of a loop of matmuls, if the loop stores or its vectors are short.

    ptxas moves no load up across a store or a wait, so each iteration would otherwise wait for them.
    """
    if not any(map(on_tensor_cores, loop.body.ops)):
        return False
    loads = [op for op in ops_of(loop) if isinstance(op, tile.LoadOp | tile.GatherOp)]
    # A producer role computes the addresses of copies for itself, and cannot carry tiles.
    inputs = [x for op in loads for x in (*op.operands, *control_dependences(op, loop))]
    addresses = dependencies(inputs, lambda x: not is_inside(x, loop))
    small = (op for op in loads if op.parent is loop.body.block and len(tile.shape_of(op.result.type)) < 2)
    free = (op for op in small if op.result not in addresses and not roots(op.view) & written)
    slices = [own for op in free if (own := address_slice(op, loop, in_range=True))]
    stores = any(isinstance(op, tile.StoreOp) and not op.combine for op in loop.body.ops)
    elements = sum(sum(tile.shape_of(own[-1].results[0].type)) for own in slices)
    if pays := bool(slices) and (stores or 0 < elements <= _SHORT_VECTORS):
        rotate(loop, slices, next(iter(loop.body.ops)), in_range=True)
    return pays


def _known_early(loop: scf.ForOp, written: frozenset[SSAValue]) -> list[Operation]:
    """The ops of a loop's body that need only its counter, and memory that the kernel never writes."""
    ops, known = list[Operation](), set[SSAValue](loop.body.block.args[:1])
    for op in body_of(loop.body.block):
        reads = isinstance(op, tile.LoadOp | tile.GatherOp) and not roots(op.view) & written
        if (reads or is_pure(op)) and all(x in known or not is_inside(x, loop) for x in op.operands):
            ops.append(op)
            known.update(op.results)
    return ops


def _group_size(loop: scf.ForOp, loads: list[Operation], launch: host.LaunchOp) -> int:
    """How many iterations to load at once, or 0 to leave the loop alone.

    Unless `stages` asks for it, only a loop that stores is worth it: ptxas moves no load up across a store.
    """
    warps, ops = launch.warps.data, ops_of(loop)
    registers = sum(registers_of(op.results[0], warps) for op in loads)
    room = architecture_of(launch).registers_per_thread(warps) // 4  # Two groups take half of them.
    if launch.stages:
        size = min(launch.stages.data - 1, _MAX_GROUP, room // registers)
        if size < launch.stages.data - 1:
            add_remark(launch, f"the loop at {where(loop)} has only {size + 1} stages, to fit in registers")
        return size
    is_small = registers <= _SMALL_LOAD_REGISTERS and sum(bool(op.operands) for op in ops) <= _SMALL_BODY
    if not (is_small and any(isinstance(op, tile.StoreOp | tile.ScatterOp) for op in ops)):
        return 0
    # A large block that reduces waits mostly at barriers, and needs other blocks beside it more than loads.
    reduces = warps > WARPGROUP and any(isinstance(op, tile.REDUCTIONS) for op in ops)
    return min(min(room, _USUAL_REGISTERS) // registers, 1 if reduces else _USUAL_GROUP)


def _is_harmless(op: Operation) -> bool:
    """Whether an op may run for an iteration past the loop's end. A window may lie out of bounds."""
    is_plain = tile.function_of(op) in ("add", "sub", "mul", "convert")
    return is_plain or not op.operands or isinstance(op, tile.LoadOp)


def _unroll(loop: scf.ForOp, loads: list[Operation], size: int) -> None:
    block, builder = loop.body.block, Builder.before(loop)
    (counter, *variables), results = block.args, [op.results[0] for op in loads]
    early = backward_slice(results, lambda op: op.parent is block)
    can_fail = not all(map(_is_harmless, early))

    def steps_from(builder: Builder, first: SSAValue) -> Iterator[tuple[SSAValue, SSAValue]]:
        """The counter of each iteration of a group, and whether that iteration exists."""
        for number in range(size):
            place = builder.add(first, builder.mul(loop.step, number))
            yield place, builder.apply("lt", place, loop.ub)

    def run(
        builder: Builder, ops: list[Operation], values: dict[SSAValue, SSAValue], wanted: Values
    ) -> Values:
        clone(ops, builder, values)
        return [values.get(x, x) for x in wanted]

    def nothing(builder: Builder, steps: int = 1) -> list[SSAValue]:
        return [builder.constant(0, x.type) for x in results] * steps

    def load_group(builder: Builder, first: SSAValue) -> Values:
        """The first iteration's branch holds those of the others, so that they reuse its addresses."""

        def load_each(inner: Builder) -> list[SSAValue]:
            loaded: list[SSAValue] = []
            for place, exists in steps_from(inner, first):
                load = partial(run, ops=early, values={counter: place}, wanted=results)
                is_guarded = can_fail and place is not first
                loaded += inner.branch(exists, load, nothing) if is_guarded else load(inner)
            return loaded

        return builder.branch(builder.apply("lt", first, loop.ub), load_each, partial(nothing, steps=size))

    def run_steps(builder: Builder, first: SSAValue, carried: Values, is_last: bool) -> Values:
        """Only the group after the last whole one tests whether each of its iterations exists."""
        state, loaded = carried[: len(variables)], iter(carried[len(variables) :])
        rest = [op for op in body_of(block) if op not in loads]
        for place, exists in islice(steps_from(builder, first), size - is_last):
            values = dict[SSAValue, SSAValue](
                zip([counter, *variables, *results], [place, *state, *islice(loaded, len(loads))])
            )
            step = partial(run, ops=rest, values=values, wanted=terminator(block).operands)
            state = builder.branch(exists, step, lambda _, old=state: old) if is_last else step(builder)
        return state

    def run_group(builder: Builder, first: SSAValue, carried: Values) -> Values:
        following = load_group(builder, builder.add(first, span))
        return [*run_steps(builder, first, carried, is_last=False), *following]

    span, stop = builder.mul(loop.step, size), builder.sub(loop.ub, builder.mul(loop.step, size - 1))
    ends = builder.loop(loop.lb, stop, span, [*loop.iter_args, *load_group(builder, loop.lb)], run_group)
    groups = builder.ceil_div(builder.apply("max", builder.sub(stop, loop.lb), 0), span)
    replace(loop, *run_steps(builder, builder.add(loop.lb, builder.mul(groups, span)), ends, is_last=True))


def _run_ahead(loop: scf.ForOp, launch: host.LaunchOp, written: frozenset[SSAValue]) -> bool:
    """Unroll an innermost loop that uses no shared memory, if that pays."""
    if any(isinstance(op, (*LOOPS, tile.SharedAccessOp, tile.CopyOp)) for op in ops_of(loop)[1:]):
        return False
    loads = [op for op in _known_early(loop, written) if not is_pure(op)]
    if not loads or not (size := _group_size(loop, loads, launch)):
        return False
    trips = size if (steps := steps_of(loop)) is None else len(steps)
    _unroll(loop, loads, max(min(size, trips), 1))
    return True


@dataclass(frozen=True)
class LoadAhead(LaunchPass):
    """Prefetch for matmuls without tensor cores, for fp8 scales, and in loops with no matmul."""

    name = "tile-load-ahead"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not LaunchSchedule.managed.is_set(launch):
            return
        written, rotated = written_roots(launch), False
        is_plain = not all_of(tile.MatmulOp, launch)
        for loop in all_of(scf.ForOp, launch):
            if LoopSchedule.work_tiles.is_set(loop) or ordering_ops(loop):
                continue
            if may_be_wide(loop.step):  # The counters of later iterations could overflow.
                continue
            if LaunchSchedule.ordered.is_set(launch) and not all_of(tile.MatmulOp, loop):
                rotated |= hold_vectors(loop) or _rotate_vectors(loop)
                continue
            if is_plain:
                rotated |= _run_ahead(loop, launch, written)
                continue
            if _rotate_gates(loop, written):
                rotated = True
                continue
            matmuls = [op for op in loop.body.ops if isinstance(op, tile.MatmulOp)]
            loads = dict.fromkeys(
                load for op in matmuls for load in _loads_to_prefetch(op) if not roots(load.view) & written
            )
            address_slices = [own for load in loads if (own := address_slice(load, loop))]
            if address_slices:
                can_fail = any(isinstance(own[-1], tile.GatherOp) for own in address_slices)
                rotate(loop, address_slices, matmuls[0], in_range=can_fail)
                rotated = True
        if rotated:
            remove_dead_code(launch)
        if LaunchSchedule.ordered.is_set(launch):
            start_loads_early(launch)
