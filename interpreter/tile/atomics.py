"""Rules for the ops through which blocks communicate in global memory: atomics and waits."""

from collections.abc import Callable, Generator

import numpy as np

from ...dialects import host, tile
from ...dialects.builder import constant_of
from ...passes.analysis.ordering import ordering_ops
from .. import dependences, elements
from ..checker import UPDATE, Spin, Task, Wait
from ..elements import Values
from ..routine import Function, Rules, site_of
from .block import BlockFrame
from .memory import ACCESSES, named, require_writable, stretched, units_of

GLOBAL = Rules(ACCESSES)


def _update(op: tile.AtomicOp | tile.AtomicCasOp, function: str, change: Callable[..., Values]) -> Function:
    """`change` takes the old values and the op's operands after its mask."""
    site, shape = site_of(op), tile.shape_of(op.result.type)
    observes, acquires = dependences.observes(op), dependences.acquires(op)
    is_signal = function == "add" and not (shape or observes or tile.dtype_of(op.result.type).is_float)

    def update(
        block: BlockFrame, view: np.ndarray, indices: list[Values], mask: Values, *given: Values
    ) -> Values:
        view, index, mask = named(op, shape, view, indices, mask)
        require_writable(op, view)
        operands = [stretched(x, shape)[mask] for x in given]
        memory, actor, place = block.memory, block.actor(op), units_of(view, index)
        if (access := memory.note(actor, UPDATE, site, place, (), function, observes)) and memory.acquires:
            released = actor.release() if op.releases else memory.number(access)
            if is_signal:
                memory.signal(int(place.addresses[0]), int(operands[0][0]), released, bool(op.system))
            elif (found := memory.meet(place.addresses, released)) and acquires:
                actor.acquire(found)
        before, result = np.empty_like(operands[0]), np.zeros(shape, view.dtype)
        for chosen in elements.rounds_of(place.addresses):
            where = tuple(x[chosen] for x in index)
            before[chosen] = view[where]
            view[where] = change(before[chosen], *[x[chosen] for x in operands])
        result[mask] = before
        return result[()]

    return update


def _takes_turns(op: tile.AtomicOp) -> bool:
    """Whether the op takes a ticket in a launch whose blocks synchronise.

    Other blocks must run first. One block would otherwise take every ticket, and hide any missing wait.
    """
    launch = op.parent_op()
    while launch and not isinstance(launch, host.LaunchOp):
        launch = launch.parent_op()
    is_ticket = op.function.data == "add" and dependences.observes(op) and constant_of(op.value)
    return bool(launch and is_ticket and not (op.acquires or op.releases) and ordering_ops(launch))


@GLOBAL.of(tile.AtomicOp)
def _atomic(op: tile.AtomicOp) -> Function:
    name, dtype = op.function.data, elements.numpy_dtype_of(op.value.type)
    update = _update(op, name, (lambda _, new: new) if name == "exchange" else elements.function(name, dtype))
    if not _takes_turns(op):
        return update

    def take_ticket(block: BlockFrame, *operands: Values) -> Generator[Wait, None, Values]:
        yield Spin(polls=False).wait(block.who, site_of(op))
        return update(block, *operands)

    return take_ticket


@GLOBAL.of(tile.AtomicCasOp)
def _compare_and_swap(op: tile.AtomicCasOp) -> Function:
    bits = f"u{tile.dtype_of(op.result.type).bytes}"
    return _update(
        op, "exchange", lambda old, expected, new: np.where(old.view(bits) == expected.view(bits), new, old)
    )


@GLOBAL.of(tile.WaitOp)
def _wait(op: tile.WaitOp) -> Function:
    site = site_of(op)

    def wait(block: BlockFrame, view: np.ndarray, indices: list[Values], mask: Values, count: Values) -> Task:
        view, index, _ = named(op, (), view, indices, mask)
        if not index[0].size:
            return
        at = tuple(int(x[0]) for x in index)
        if view[at] < count:
            yield Wait(
                block.who,
                site,
                lambda: view[at] >= count,
                lambda: f"waits for a counter to reach {count}, and it stands at {view[at]}",
                "check the count, and that every block that it counts signals before that block itself waits",
                on_others=True,
            )
        block.poll(op, site, units_of(view, index), int(view[at]) - int(count), bool(op.system))

    return wait
