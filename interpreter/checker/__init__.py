"""The happens-before checker that the `async` and `ptx` interpreters share.

An interpreter creates a `CheckedLaunch`, and for each of its `CheckedCluster`s runs generators that model the
warps. They access shared memory, global memory and barriers only through the objects here, which raise a
`CheckError` as soon as two conflicting operations are unordered. `clocks` explains why one run covers every
interleaving. The `tile` level has no warps, and uses only `GlobalMemory` and the scheduler.
"""

from .actors import POLL, READ, UPDATE, WRITE, Actor, Knowledge, RecordedAccess, Warps, WorkTile
from .clocks import Event, Queue, WarpClock
from .cluster import CheckedBlock, CheckedCluster, CheckedLaunch
from .global_memory import GlobalMemory
from .history import Units
from .lane_races import LaneOrder
from .mbarrier import MBarrier
from .orders import run_in_each_order
from .regions import address_of
from .reports import Site, describe, report, touched_in_flight
from .scheduler import PartyRun, Spin, Task, Wait, run_parties, run_tasks
from .shadow import Shadow
from .shared_memory import SharedBuffer
from .tma import tma_load, tma_store

__all__ = [
    "POLL",
    "READ",
    "UPDATE",
    "WRITE",
    "Actor",
    "CheckedBlock",
    "CheckedCluster",
    "CheckedLaunch",
    "Event",
    "GlobalMemory",
    "Knowledge",
    "LaneOrder",
    "MBarrier",
    "PartyRun",
    "Queue",
    "RecordedAccess",
    "Shadow",
    "SharedBuffer",
    "Site",
    "Spin",
    "Task",
    "Units",
    "Wait",
    "WarpClock",
    "Warps",
    "WorkTile",
    "address_of",
    "describe",
    "report",
    "run_in_each_order",
    "run_parties",
    "run_tasks",
    "tma_load",
    "tma_store",
    "touched_in_flight",
]
