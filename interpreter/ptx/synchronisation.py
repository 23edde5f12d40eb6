"""Barriers, mbarriers and fences, and the instructions by which the lanes of a warp exchange values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from ...hardware.architectures import LANES
from ..checker import MBarrier, Site, Task
from .decoding import PRED, U32, Operands, semantics
from .memory import cluster_place
from .state import LANE_NUMBERS, Action, Lanes, WarpState

_LANE_BITS = 1 << LANE_NUMBERS
_TRUE = np.ones(LANES, bool)
_SCOPE = r"(?:\.(?:release|acquire))?(?:\.(?:cta|cluster))?"


def _members(operands: Operands, position: int) -> Callable[[WarpState, Lanes], None]:
    """A check that the lanes which run a `.sync` instruction are those that its mask names."""
    mask, site = operands.reader(position, U32), operands.site
    whole = operands.words[position] in ("-1", "0xffffffff")

    def check(state: WarpState, lanes: Lanes) -> None:
        if whole:
            state.require_whole_warp(lanes, site)
        elif (
            state.uniform(mask(state), lanes, site) & _LANE_BITS[state.alive].sum() != _LANE_BITS[lanes].sum()
        ):
            headline = f"lanes {LANE_NUMBERS[lanes].tolist()} reach an instruction whose mask names others"
            raise state.error(site, headline, "name exactly the lanes that run it")

    return check


@semantics(r"shfl\.sync\.(idx|bfly|up|down)\.b32")
def _shuffle(operands: Operands, mode: str) -> Action:
    target, value, offset = operands.target(0, U32), operands.reader(1, U32), operands.reader(2, U32)
    control, check = operands.integer(3), _members(operands, 4)
    segment = control >> 8 & 31
    first = LANE_NUMBERS & segment
    limit = first | control & 31 & ~segment
    source_of: Callable[[np.ndarray], np.ndarray] = {
        "idx": lambda b: first | b & (31 & ~segment),
        "bfly": lambda b: LANE_NUMBERS ^ b,
        "up": lambda b: LANE_NUMBERS - b,
        "down": lambda b: LANE_NUMBERS + b,
    }[mode]

    def run(state: WarpState, lanes: Lanes) -> None:
        check(state, lanes)
        source = source_of(offset(state) & 31)
        source = np.where(source >= limit if mode == "up" else source <= limit, source, LANE_NUMBERS)
        state.set(target, value(state).take(source), lanes)

    return run


@semantics(r"vote\.sync\.(all|any)\.pred")
@semantics(r"vote\.sync\.(ballot)\.b32")
def _vote(operands: Operands, mode: str) -> Action:
    dtype = U32 if mode == "ballot" else PRED
    target, votes, check = operands.target(0, dtype), operands.reader(1, PRED), _members(operands, 2)

    def run(state: WarpState, lanes: Lanes) -> None:
        check(state, lanes)
        cast = votes(state)[lanes]
        outcome = (
            _LANE_BITS[lanes][cast].sum() if mode == "ballot" else cast.all() if mode == "all" else cast.any()
        )
        state.set(target, np.full(LANES, outcome, dtype), lanes)

    return run


@semantics(r"elect\.sync")
def _elect(operands: Operands) -> Action:
    leader_name, _, elected_name = operands.names(0)[0].partition("|")
    leader, elected = (
        operands.slot(leader_name, U32, write=True),
        operands.slot(elected_name, PRED, write=True),
    )
    check = _members(operands, 1)

    def run(state: WarpState, lanes: Lanes) -> None:
        check(state, lanes)
        lowest = LANE_NUMBERS[lanes][0]
        state.set(leader, np.full(LANES, lowest, U32), lanes)
        state.set(elected, lowest == LANE_NUMBERS, lanes)

    return run


@semantics(r"bar\.warp\.sync")
def _gather_warp(operands: Operands) -> Action:
    check = _members(operands, 0)

    def run(state: WarpState, lanes: Lanes) -> None:
        check(state, lanes)
        state.gather()

    return run


@semantics(r"(?:bar|barrier)\.(sync|arrive)(?:\.aligned)?")
def _named_barrier(operands: Operands, verb: str) -> Action:
    number, site = operands.reader(0, U32), operands.site
    count = operands.reader(1, U32) if len(operands.words) > 1 or verb == "arrive" else None

    def run(state: WarpState, lanes: Lanes) -> Task:
        state.require_whole_warp(lanes, site)
        barrier = state.block.named_barrier(state.warp, site, state.uniform(number(state), lanes, site))
        arrived = barrier.arrive(
            [state.warp], site, state.uniform(count(state), lanes, site) if count else None
        )
        if verb == "sync":
            yield from arrived.wait([state.warp], site)
            state.gather()

    return run


@semantics(r"barrier\.cluster\.(arrive)(?:\.release|(\.relaxed))?(?:\.aligned)?")
@semantics(r"barrier\.cluster\.(wait)(?:\.acquire)?()(?:\.aligned)?")
def _cluster_barrier(operands: Operands, verb: str, relaxed: str) -> Action:
    site = operands.site

    def run(state: WarpState, lanes: Lanes) -> Task:
        state.require_whole_warp(lanes, site)
        if verb == "arrive":
            state.block.cluster.barrier.arrive([state.warp], site, bool(relaxed))
        else:
            yield from state.block.cluster.barrier.wait([state.warp], site)
            state.gather()

    return run


def _mbarrier(state: WarpState, address: int, space: str, site: Site) -> MBarrier:
    block, offset = (
        cluster_place(state, address, site)
        if space == "cluster"
        else (state.block, address - state.shared_base)
    )
    return block.mbarrier(state.warp, site, offset)


@semantics(r"mbarrier\.init\.shared(?:::cta)?\.b64")
def _initialise(operands: Operands) -> Action:
    address, count, site = operands.address(0, U32), operands.reader(1, U32), operands.site

    def run(state: WarpState, lanes: Lanes) -> None:
        for at, arrivals in zip(address(state, lanes).tolist(), count(state)[lanes].tolist()):
            state.block.init_mbarrier(state.warp, site, at - state.shared_base, arrivals)

    return run


@semantics(rf"mbarrier\.arrive(\.expect_tx)?{_SCOPE}\.shared(?:::(cta|cluster))?\.b64")
def _arrive(operands: Operands, expect: str, space: str) -> Action:
    """The last operand is bytes with `.expect_tx`, and otherwise an optional count."""
    if operands.names(0) != ("_",):
        raise operands.refuse("the simulator gives no state token; write `_`, and wait by parity")
    address, site = operands.address(1, U32), operands.site
    amount = operands.reader(2, U32) if expect or len(operands.words) > 2 else None

    def run(state: WarpState, lanes: Lanes) -> None:
        addresses = address(state, lanes)
        for at, arrivals in Counter(addresses.tolist()).items():
            total = int(amount(state)[lanes][addresses == at].sum()) if amount else arrivals
            count, size = (arrivals, total) if expect else (total, 0)
            _mbarrier(state, at, space, site).arrive(state.warp, site, count, size)
        state.withhold_from_arrival(lanes)

    return run


@semantics(r"mbarrier\.expect_tx(?:\.relaxed)?(?:\.(?:cta|cluster))?\.shared(?:::(cta|cluster))?\.b64")
def _expect(operands: Operands, space: str) -> Action:
    address, size, site = operands.address(0, U32), operands.reader(1, U32), operands.site

    def run(state: WarpState, lanes: Lanes) -> None:
        for at, amount in zip(address(state, lanes).tolist(), size(state)[lanes].tolist()):
            _mbarrier(state, at, space, site).expect(state.warp, site, amount)

    return run


@semantics(r"cp\.async\.mbarrier\.arrive(\.noinc)?\.shared(?:::cta)?\.b64")
def _arrive_after_copies(operands: Operands, counts: str) -> Action:
    address, site = operands.address(0, U32), operands.site

    def run(state: WarpState, lanes: Lanes) -> None:
        for at, arrivals in Counter(address(state, lanes).tolist()).items():
            _mbarrier(state, at, "cta", site).arrive_after_cp_async(
                state.warp, site, arrivals if counts else 0
            )

    return run


@semantics(rf"mbarrier\.(?:try|test)_wait\.parity{_SCOPE}\.shared(?:::cta)?\.b64")
def _wait(operands: Operands) -> Action:
    """The hardware may suspend a thread here until the phase ends. The simulator always does."""
    target, address, parity, site = (
        operands.target(0, PRED),
        operands.address(1, U32),
        operands.reader(2, U32),
        operands.site,
    )

    def run(state: WarpState, lanes: Lanes) -> Task:
        for at, wanted in dict.fromkeys(zip(address(state, lanes).tolist(), parity(state)[lanes].tolist())):
            yield from _mbarrier(state, at, "cta", site).wait([state.warp], site, wanted & 1)
        state.gather()
        state.set(target, _TRUE, lanes)

    return run


@semantics(r"fence\.proxy\.async(?:\.(shared)::(?:cta|cluster)|\.(global))?")
def _proxy_fence(operands: Operands, *named: str) -> Action:
    spaces = named if any(named) else ("shared", "global")
    return lambda state, lanes: state.warp.proxy_fence(spaces)


@semantics(r"fence\.mbarrier_init\.release\.cluster")
def _init_fence(operands: Operands) -> Action:
    return lambda state, lanes: state.warp.init_fence()


@semantics(r"griddepcontrol\.wait")
def _await_earlier_kernel(operands: Operands) -> Action:
    return lambda state, lanes: state.warp.await_earlier_kernel()


@semantics(r"griddepcontrol\.launch_dependents")
def _launch_dependents(operands: Operands) -> Action:
    """Kernels run one after another here."""
    return lambda state, lanes: None


@semantics(r"pmevent")
def _profiler_event(operands: Operands) -> Action:
    """No profiler listens here."""
    operands.integer(0)
    return lambda state, lanes: None


@semantics(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32")
def _set_register_budget(operands: Operands, direction: str) -> Action:
    count, site = operands.integer(0), operands.site

    def run(state: WarpState, lanes: Lanes) -> Task:
        state.require_whole_warp(lanes, site)
        state.follow_warpgroup(site)
        yield from state.block.registers.set_budget([state.warp], site, count, direction == "inc")

    return run


@semantics(r"trap")
def _trap(operands: Operands) -> Action:
    def run(state: WarpState, lanes: Lanes) -> None:
        raise state.error(operands.site, "the kernel traps", "look at the condition that leads here")

    return run
