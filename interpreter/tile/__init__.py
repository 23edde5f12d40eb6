"""The `tile` level. Scalars are NumPy scalars, register tiles are arrays that nothing changes in place, views
are strided arrays, and a shared tile is its byte offset in the block's shared memory."""

from .block import Block, SharedPlan
from .compute import COMPUTE, SCALARS
from .memory import GLOBAL, VIEWS
from .shared import SHARED

__all__ = ["COMPUTE", "GLOBAL", "SCALARS", "SHARED", "VIEWS", "Block", "SharedPlan"]
