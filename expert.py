"""The `async` level in Python: explicit shared-memory tiles, warp roles, barriers, copies and MMAs.

These work inside a `@wl.kernel`, beside the rest of the language. See docs/expert.md.
"""

from .frontend.language.launches import barriers, launch, processors, rank, role, sync
from .frontend.language.shared import commit, fence, fetch, load, mma, shared, store, wait

__all__ = [
    "barriers",
    "commit",
    "fence",
    "fetch",
    "launch",
    "load",
    "mma",
    "processors",
    "rank",
    "role",
    "shared",
    "store",
    "sync",
    "wait",
]
