"""The list of all passes that rewrite IR, for the tools that run them by name."""

from xdsl.passes import ModulePass

from . import graph, triton
from .asynchronous.allocate_shared import AllocateShared
from .asynchronous.allocate_tensor_memory import AllocateTensorMemory
from .asynchronous.defer_stores import DeferStores
from .asynchronous.dynamic_scheduling import DynamicTileScheduling
from .asynchronous.group_copies import GroupCopies
from .asynchronous.insert_channels import InsertChannels
from .asynchronous.insert_fences import InsertFences
from .asynchronous.issue_in_role import IssueInRole
from .asynchronous.issue_mmas import IssueMmas
from .asynchronous.load_early import LoadEarly
from .asynchronous.load_indices import LoadIndicesAhead
from .asynchronous.lower_channels import LowerChannels
from .asynchronous.merge_formats import MergeFormats
from .asynchronous.offload_mmas import OffloadMmas
from .asynchronous.ping_pong import PingPong
from .asynchronous.pipeline import Pipeline
from .asynchronous.pool_constants import PoolConstants
from .asynchronous.schedule import AsyncSchedule
from .asynchronous.split_loops import SplitLoops
from .asynchronous.split_roles import SplitRoles
from .asynchronous.stage_stores import StageStores
from .tile.assign_layouts import AssignLayouts
from .tile.configure import Configure
from .tile.defer_reductions import DeferReductions
from .tile.expand import Expand
from .tile.expand_sparse import ExpandSparse
from .tile.fold_exponentials import FoldExponentials
from .tile.guard_masks import GuardMasks
from .tile.load_ahead import LoadAhead
from .tile.merging import Merge
from .tile.narrow_loops import NarrowLoops
from .tile.order_atomics import OrderAtomics
from .tile.pad_matmuls import PadMatmuls
from .tile.persist import Persist
from .tile.prefetching import LaunchEarly
from .tile.promote_accumulators import PromoteAccumulators
from .tile.simplify import Simplify
from .tile.specialise import Specialise
from .tile.split_k import SplitK
from .tile.split_rows import SplitRows
from .tile.stage_exchanges import StageExchanges
from .tile.stage_gathers import StageGathers
from .tile.stage_operands import StageOperands
from .tile.swap_operands import SwapOperands
from .windows.drop_wraps import DropWraps
from .windows.find_windows import FindWindows

TILE_TO_ASYNC: tuple[type[ModulePass], ...] = (
    OrderAtomics,
    DropWraps,
    FindWindows,
    Simplify,
    NarrowLoops,
    FoldExponentials,
    GuardMasks,
    SplitK,
    SwapOperands,
    PadMatmuls,
    PromoteAccumulators,
    ExpandSparse,
    Specialise,
    Persist,
    SplitRows,
    LoadAhead,
    Expand,
    StageOperands,
    StageGathers,
    AssignLayouts,
    DeferReductions,
    StageExchanges,
    StageStores,
    AsyncSchedule,
    InsertChannels,
    GroupCopies,
    OffloadMmas,
    SplitRoles,
    LoadIndicesAhead,
    Pipeline,
    SplitLoops,
    DeferStores,
    IssueInRole,
    IssueMmas,
    LowerChannels,
    PingPong,
    DynamicTileScheduling,
    AllocateTensorMemory,
    AllocateShared,
    InsertFences,
    LoadEarly,
    PoolConstants,
    MergeFormats,
)
"""The passes in the order in which they run.

Each acts only on work that is still left for it, so the output of any pass can be compiled again.
"""

PASSES: tuple[type[ModulePass], ...] = (
    *graph.PASSES,
    *triton.PASSES,
    Configure,
    Merge,
    LaunchEarly,
    *TILE_TO_ASYNC,
)
