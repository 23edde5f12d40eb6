"""The happens-before checker that the `async` and `ptx` interpreters share.

An interpreter makes a `Launch`, and for each `Cluster` of it runs generators that stand for its warps. They
reach shared memory, global memory and barriers only through the objects here, which raise a `CheckError` as
soon as two things that need an order lack one. `clocks` explains why one run speaks for every interleaving.
"""

from .clocks import Event, Queue, Warp
from .cluster import Block, Cluster, Launch
from .global_memory import address_of
from .lane_races import LaneOrder
from .launch_control import claim_cluster
from .mbarrier import MBarrier
from .reports import Site, describe, report, touched_in_flight
from .scheduler import Task, Wait
from .shadow import Shadow
from .shared_memory import Buffer
from .tensor_memory import pair_of
from .tma import tma_load, tma_store

__all__ = [
    "Block",
    "Buffer",
    "Cluster",
    "Event",
    "LaneOrder",
    "Launch",
    "MBarrier",
    "Queue",
    "Shadow",
    "Site",
    "Task",
    "Wait",
    "Warp",
    "address_of",
    "claim_cluster",
    "describe",
    "pair_of",
    "report",
    "tma_load",
    "tma_store",
    "touched_in_flight",
]
