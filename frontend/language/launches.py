"""`warploom.expert`'s control over a launch: its warps, their roles, and their synchronisation.

The ops of the `async` level define the exact rules. The compiler still chooses register layouts and places
buffers, but it adds no barriers around the author's shared memory. The checker reports any that is missing.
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
from .trace import GridAxis, UnlocatedError, builder, current


def current_launch() -> host.LaunchOp:
    if (found := current().launch) is None:
        raise UnlocatedError(
            "this can be used only inside `with expert.launch(...)`, and not in a wl.grid or in the host plan"
        )
    return found


def emit(op: Operation) -> None:
    current_launch()
    builder().insert(op)


def count(value: Any, what: str, least: int = 1) -> int:
    if (number := shapes.fixed(value, what)) < least:
        raise UnlocatedError(f"{what} is {number}; give a whole number of at least {least}")
    return number


def small(value: Any, what: str) -> SSAValue:
    """Convert a slot, a parity or a block's rank to an i32."""
    if not (kind := kind_of(value)).dtype.is_integer or kind.shape:
        raise UnlocatedError(f"{what} must be an integer, not {kind}")
    return cast(value, i32).value


def slot_of(value: Any, slots: int) -> SSAValue:
    if isinstance(value, int) and not 0 <= value < slots:
        raise UnlocatedError(f"there is no slot {value} among {slots}; they count from 0")
    return small(value, "a slot")


def processors() -> Tile:
    """Return the number of streaming multiprocessors (SMs) of the GPU. Call this before the launch."""
    if current().axes is not None:
        raise UnlocatedError("only the host knows the number of SMs; call this before the launch")
    return Tile(builder().value(host.ProcessorsOp()))


@contextmanager
def launch(blocks: Any, warps: int, cluster: int = 1) -> Iterator[None]:
    """Launch a kernel in which every warp runs the `with` body. `wl.program_id(0)` is the block's index."""
    if current().axes is not None:
        raise UnlocatedError("a launch cannot be inside a grid or another launch; move it out")
    sizes = count(warps, "warps"), count(cluster, "cluster")
    op = builder().insert(host.LaunchOp(current().name, as_index(blocks, "the number of blocks"), *sizes))
    inner = builder().at_end(op.body.block)
    block, total = (inner.convert(inner.value(kind()), INDEX) for kind in (warp.BlockOp, warp.BlocksOp))
    with enclosed(op.body.block, "launch", axes=[GridAxis(block, total, inner.constant(1))], launch=op):
        yield


@contextmanager
def role(name: str, warps: int, registers: int | None = None, single: bool = False) -> Iterator[None]:
    """Run the `with` body on the block's next `warps` warps. This is warp specialisation.

    Roles must come last in a launch, and they run concurrently. `registers` is the register budget of each
    thread. With `single=True`, only one thread runs the body.
    """
    budget = None if registers is None else count(registers, "registers")
    emit(op := warp.RoleOp(str(name), count(warps, "warps"), budget, bool(single)))
    with enclosed(op.body.block, "role"):
        yield


def rank() -> Tile:
    """Return this block's index within its cluster."""
    emit(op := warp.RankOp())
    return Tile(builder().convert(op.result, INDEX))


def sync(scope: str = "role") -> None:
    """Synchronise all the threads of the "warp", the "role" or the "cluster".

    Outside a role, "role" means the whole block.
    """
    if scope not in ("warp", "role", "cluster"):
        raise UnlocatedError(f'there is no scope {scope!r}; choose from "warp", "role" and "cluster"')
    for op in [warp.ClusterArriveOp(), warp.ClusterWaitOp()] if scope == "cluster" else [warp.SyncOp(scope)]:
        emit(op)


@dataclass(frozen=True, eq=False)
class Barrier:
    """One mbarrier.

    A phase completes when all its arrivals have occurred and all its expected bytes are written.
    """

    row: SSAValue
    slot: SSAValue

    def wait(self, parity: Any) -> None:
        """Wait until the latest phase of this parity has completed.

        On a new barrier, parity 1 passes at once.
        """
        emit(mbarrier.WaitOp(self.row, self.slot, small(parity, "a parity")))

    def arrive(
        self, per: str = "role", expect: int | None = None, peer: Any = None, everywhere: bool = False
    ) -> None:
        """Arrive on the barrier once per "role", "warp" or "thread".

        The arrival goes to this block's barrier, to that of the block `peer`, or with `everywhere=True` to
        that of every block in the cluster. With `expect`, the phase also waits for that many more bytes.
        """
        size = None if expect is None else count(expect, "expect")
        target = None if peer is None else small(peer, "a peer")
        emit(mbarrier.ArriveOp(self.row, self.slot, str(per), size, target, bool(everywhere)))

    def arrive_after_fetches(self) -> None:
        """Make every thread arrive once the copies that it has started with `fetch` are complete."""
        emit(async_copy.ArriveOp(self.row, self.slot))


@dataclass(frozen=True, eq=False)
class Barriers:
    row: SSAValue
    slots: int

    def __getitem__(self, slot: Any) -> Barrier:
        return Barrier(self.row, slot_of(slot, self.slots))


def barriers(name: str, slots: int, arrivals: int) -> Barriers:
    """Allocate an array of `slots` mbarriers, each of which expects `arrivals` arrivals per phase.

    Call `sync` before using them.
    """
    emit(row := mbarrier.AllocOp(str(name), count(slots, "slots")))
    emit(mbarrier.InitOp(row.result, count(arrivals, "arrivals")))
    if current_launch().cluster_size > 1:
        emit(mbarrier.FenceOp())
    return Barriers(row.result, row.slots.data)
