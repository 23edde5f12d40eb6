"""Atomics, strong loads, and the fences that order them.

A happens-before edge between blocks needs a release and an acquire, both at GPU scope or wider. A relaxed
write passes on what its warp's last fence released, and the next fence acquires what a relaxed read finds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..checker import POLL, RecordedAccess, Units
from ..elements import rounds_of
from .decoding import F32, TYPES, U32, U64, Operands, semantics, unsigned
from .floats import canonical, flush
from .integers import BINARY
from .state import Action, Lanes, WarpState

_SCOPE = r"(cta|cluster|gpu|sys)"
_ORDER = rf"(?:\.(relaxed|acquire|release|acq_rel))?(?:\.{_SCOPE})?"
_NARROW = ("cta", "cluster")


def _synchronise(
    state: WarpState,
    order: str,
    scope: str,
    addresses: np.ndarray,
    reads: bool,
    writes: Sequence[RecordedAccess] = (),
) -> None:
    """Add the happens-before edges of a strong access that has just been recorded."""
    memory = state.block.cluster.launch.memory
    if not memory.acquires or scope in _NARROW:
        return
    if order in ("release", "acq_rel"):
        released = state.actor.release()
    else:
        released = state.fenced | sum(map(memory.number, writes)) if writes else 0
    found = memory.meet(addresses, released, system=scope == "sys")
    if order in ("acquire", "acq_rel"):
        state.actor.acquire(found)
    elif reads:
        state.observed |= found


@semantics(rf"fence\.(?:sc|acq_rel)\.{_SCOPE}")
def _fence(operands: Operands, scope: str) -> Action:
    def run(state: WarpState, lanes: Lanes) -> None:
        if scope not in _NARROW:
            state.actor.acquire(state.observed)
            state.fenced = state.actor.release()

    return run


@semantics(rf"ld\.(relaxed|acquire)\.{_SCOPE}\.global\.([bsu](?:8|16|32|64))")
def _load(operands: Operands, order: str, scope: str, kind: str) -> Action:
    dtype, site = TYPES[kind], operands.site
    held = operands.width(0, dtype)
    target, address = operands.target(0, held), operands.address(1, U64)

    def run(state: WarpState, lanes: Lanes) -> None:
        addresses = address(state, lanes)
        data = state.memory.read(state.actor, addresses, dtype.itemsize, site, kind=POLL)
        state.scatter(target, data.view(dtype)[:, 0].astype(held), lanes)
        _synchronise(state, order, scope, np.unique(addresses), reads=True)

    return run


def _change(name: str, dtype: np.dtype) -> Callable[..., np.ndarray]:
    if name == "exch":
        return lambda old, new: new
    if name == "cas":
        return lambda old, expected, new: np.where(old == expected, new, old)
    if dtype == F32:  # In global memory, this one flushes subnormals.
        return lambda old, value: canonical(flush(flush(old) + flush(value)))
    if dtype.kind not in "iu":
        return lambda old, value: canonical(old + value)
    return BINARY[name]


@semantics(rf"(atom|red){_ORDER}\.global\.(add|min|max|and|or|xor)()\.([bsu](?:32|64))()")
@semantics(rf"(atom|red){_ORDER}\.global\.(add)(?:\.noftz)?()\.(f16|bf16|f32|f64)()")
@semantics(rf"(atom){_ORDER}\.global\.(exch|cas)()\.(b32|b64)()")
@semantics(rf"(red){_ORDER}\.global\.(add)\.v([24])\.(f32)()")
@semantics(rf"(red){_ORDER}\.global\.(add)\.noftz(?:\.v([24]))?\.(f16|bf16)(x2)")
def _atomic(
    operands: Operands, form: str, order: str, scope: str, name: str, vector: str, kind: str, pairs: str
) -> Action:
    """Lanes that share an address update it in order, lowest first."""
    dtype, site, first, count = TYPES[kind], operands.site, int(form == "atom"), int(vector or 1)
    held = U32 if pairs else unsigned(dtype)
    target = operands.target(0, dtype) if first else None
    address, change = operands.address(first, U64), _change(name, dtype)
    sources = [operands.vector(first + 1 + index, held, count) for index in range(1 + (name == "cas"))]
    function = "exchange" if name == "exch" else name

    def run(state: WarpState, lanes: Lanes) -> None:
        addresses, places = np.unique(address(state, lanes), return_inverse=True)
        values = [
            np.stack([state.registers[x].view(held) for x in xs], 1)[lanes].view(dtype) for xs in sources
        ]
        olds = np.empty_like(values[0])

        def update_in_order(data: np.ndarray) -> np.ndarray:
            words = data.view(dtype)
            for chosen in rounds_of(places):
                olds[chosen] = words[places[chosen]]
                words[places[chosen]] = change(olds[chosen], *[value[chosen] for value in values])
            return data

        place = Units(addresses, count * held.itemsize)
        accesses = state.memory.update(
            state.actor, place, update_in_order, site, function, observes=bool(first)
        )
        _synchronise(state, order, scope, addresses, bool(first), accesses)
        if target is not None:
            state.scatter(target, olds[:, 0], lanes)

    return run


@semantics(r"red\.shared\.add\.u32")
def _add_in_shared(operands: Operands) -> Action:
    address, value, site = operands.address(0, U32), operands.reader(1, U32), operands.site

    def run(state: WarpState, lanes: Lanes) -> None:
        shared, offsets = state.block.shared, address(state, lanes) - state.shared_base
        shared.note_update(state.warp, offsets, U32.itemsize, site)
        np.add.at(shared.data.view(U32), offsets // U32.itemsize, value(state)[lanes])

    return run
