"""The interpreter of the `tile` level.

Scalars are NumPy scalars, register tiles are arrays that nothing changes in place, and views are strided
arrays. A shared tile is its byte offset in the block's shared memory.
"""

from .atomics import GLOBAL
from .block import BlockFrame, SharedPlan
from .compute import COMPUTE, SCALARS
from .grid import GRID, DecodedGrid
from .memory import VIEWS
from .shared import SHARED

__all__ = [
    "COMPUTE",
    "GLOBAL",
    "GRID",
    "SCALARS",
    "SHARED",
    "VIEWS",
    "BlockFrame",
    "DecodedGrid",
    "SharedPlan",
]
