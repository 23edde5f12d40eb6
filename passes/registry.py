"""Every pass that rewrites IR, for the tools that call them by name."""

from xdsl.passes import ModulePass

from . import graph
from .asynchronous.allocate_shared import AllocateShared
from .asynchronous.allocate_tensor_memory import AllocateTensorMemory
from .asynchronous.alternate import Alternate
from .asynchronous.claim_points import ClaimPoints
from .asynchronous.defer_stores import DeferStores
from .asynchronous.group_copies import GroupCopies
from .asynchronous.insert_channels import InsertChannels
from .asynchronous.insert_fences import InsertFences
from .asynchronous.issue_in_role import IssueInRole
from .asynchronous.issue_products import IssueProducts
from .asynchronous.lower_channels import LowerChannels
from .asynchronous.offload_products import OffloadProducts
from .asynchronous.pipeline import Pipeline
from .asynchronous.pool_constants import PoolConstants
from .asynchronous.schedule import Schedule
from .asynchronous.split_loops import SplitLoops
from .asynchronous.split_roles import SplitRoles
from .asynchronous.stage_stores import StageStores
from .tile.assign_layouts import AssignLayouts
from .tile.configure import Configure
from .tile.defer_sums import DeferSums
from .tile.expand import Expand
from .tile.expand_sparse import ExpandSparse
from .tile.fold_exponentials import FoldExponentials
from .tile.guard_masks import GuardMasks
from .tile.load_ahead import LoadAhead
from .tile.narrow_loops import NarrowLoops
from .tile.pad_products import PadProducts
from .tile.persist import Persist
from .tile.promote_sums import PromoteSums
from .tile.simplify import Simplify
from .tile.specialise import Specialise
from .tile.split_rows import SplitRows
from .tile.split_sums import SplitSums
from .tile.stage_exchanges import StageExchanges
from .tile.stage_operands import StageOperands
from .tile.swap_operands import SwapOperands

TILE_TO_ASYNC: tuple[type[ModulePass], ...] = (
    Simplify,
    NarrowLoops,
    FoldExponentials,
    GuardMasks,
    SplitSums,
    SwapOperands,
    PadProducts,
    PromoteSums,
    ExpandSparse,
    Specialise,
    Persist,
    SplitRows,
    LoadAhead,
    Expand,
    StageOperands,
    AssignLayouts,
    DeferSums,
    StageExchanges,
    StageStores,
    Schedule,
    InsertChannels,
    GroupCopies,
    OffloadProducts,
    SplitRoles,
    Pipeline,
    SplitLoops,
    DeferStores,
    IssueInRole,
    IssueProducts,
    LowerChannels,
    Alternate,
    ClaimPoints,
    AllocateTensorMemory,
    AllocateShared,
    InsertFences,
    PoolConstants,
)
"""In the order in which they run. Each acts only on what is left for it, so any stage can be fed back in."""

PASSES: tuple[type[ModulePass], ...] = (*graph.PASSES, Configure, *TILE_TO_ASYNC)
