"""The expert's control over a launch: its warps, their roles, and what orders them.

The ops of the `async` level have the exact rules. The compiler still chooses register layouts and places
buffers, but it adds no barrier for the author's memory: the checker says where one is missing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, mbarrier, warp
from ...dialects.builder import INDEX
from . import shapes
from .control import enclosed
from .dtypes import i32
from .tiles import Tile, as_index, cast, kind_of
from .trace import Axis, Mistake, builder, current


def current_launch() -> host.LaunchOp:
    if (found := current().launch) is None:
        raise Mistake(
            "this belongs inside `with expert.launch(...)`, and not in a wl.grid or in the host plan"
        )
    return found


def emit(op: Operation) -> None:
    current_launch()
    builder().insert(op)


def count(value: Any, what: str, least: int = 1) -> int:
    if (number := shapes.fixed(value, what)) < least:
        raise Mistake(f"{what} is {number}; give a whole number of at least {least}")
    return number


def small(value: Any, what: str) -> SSAValue:
    """A slot, a parity or a block's rank, as an i32."""
    if not (kind := kind_of(value)).dtype.is_integer or kind.shape:
        raise Mistake(f"{what} must be an integer, not {kind}")
    return cast(value, i32).value


def slot_of(value: Any, slots: int) -> SSAValue:
    if isinstance(value, int) and not 0 <= value < slots:
        raise Mistake(f"there is no slot {value} among {slots}; they count from 0")
    return small(value, "a slot")


def processors() -> Tile:
    """How many multiprocessors the GPU has. Ask before the launch."""
    if current().axes is not None:
        raise Mistake("only the host knows the multiprocessors; ask before the launch")
    return Tile(builder().value(host.ProcessorsOp()))


@contextmanager
def launch(blocks: Any, warps: int, cluster: int = 1) -> Iterator[None]:
    """A kernel whose every warp runs the body. `wl.program_id(0)` is the block's number."""
    if current().axes is not None:
        raise Mistake("a launch cannot stand inside a grid or another launch; move it out")
    sizes = count(warps, "warps"), count(cluster, "cluster")
    op = builder().insert(host.LaunchOp(current().name, as_index(blocks, "the number of blocks"), *sizes))
    inner = builder().at_end(op.body.block)
    block, total = (inner.convert(inner.value(kind()), INDEX) for kind in (warp.BlockOp, warp.BlocksOp))
    with enclosed(op.body.block, "launch", axes=[Axis(block, total, inner.constant(1))], launch=op):
        yield


@contextmanager
def role(name: str, warps: int, registers: int | None = None, single: bool = False) -> Iterator[None]:
    """Code for the block's next `warps` warps. Roles end a launch, and run side by side.

    `registers` is each thread's budget. Only one thread runs a `single` role.
    """
    budget = None if registers is None else count(registers, "registers")
    emit(op := warp.RoleOp(str(name), count(warps, "warps"), budget, bool(single)))
    with enclosed(op.body.block, "role"):
        yield


def rank() -> Tile:
    """This block's number in its cluster."""
    emit(op := warp.RankOp())
    return Tile(builder().convert(op.result, INDEX))


def sync(scope: str = "role") -> None:
    """Wait for all the threads of this "warp", of the "role" (outside one, the block) or of the "cluster"."""
    if scope not in ("warp", "role", "cluster"):
        raise Mistake(f'there is no scope {scope!r}; choose from "warp", "role" and "cluster"')
    for op in [warp.ClusterArriveOp(), warp.ClusterWaitOp()] if scope == "cluster" else [warp.SyncOp(scope)]:
        emit(op)


@dataclass(frozen=True, eq=False)
class Barrier:
    """One mbarrier. A phase ends when its arrivals have come, and the bytes that it expects have landed."""

    row: SSAValue
    slot: SSAValue

    def wait(self, parity: Any) -> None:
        """Wait until the latest phase of this parity has ended. A new barrier lets parity 1 pass."""
        emit(mbarrier.WaitOp(self.row, self.slot, small(parity, "a parity")))

    def arrive(
        self, per: str = "role", expect: int | None = None, peer: Any = None, everywhere: bool = False
    ) -> None:
        """Arrive once per "role", "warp" or "thread": here, at one `peer`, or in all the cluster's blocks.

        With `expect`, the phase also waits for so many more bytes.
        """
        size = None if expect is None else count(expect, "expect")
        target = None if peer is None else small(peer, "a peer")
        emit(mbarrier.ArriveOp(self.row, self.slot, str(per), size, target, bool(everywhere)))

    def arrive_after_fetches(self) -> None:
        """Every thread arrives, once the pieces that it has started with `fetch` have landed."""
        emit(async_copy.ArriveOp(self.row, self.slot))


@dataclass(frozen=True, eq=False)
class Barriers:
    row: SSAValue
    slots: int

    def __getitem__(self, slot: Any) -> Barrier:
        return Barrier(self.row, slot_of(slot, self.slots))


def barriers(name: str, slots: int, arrivals: int) -> Barriers:
    """A row of mbarriers, each waiting for so many arrivals in a phase. `sync` before using them."""
    emit(row := mbarrier.AllocOp(str(name), count(slots, "slots")))
    emit(mbarrier.InitOp(row.result, count(arrivals, "arrivals")))
    if current_launch().cluster_size > 1:
        emit(mbarrier.FenceOp())
    return Barriers(row.result, row.slots.data)
