"""The interpreter of the `async` level: a generator for each role, and a vector clock for each warp.

The warps of a role run an op together, on whole tiles, as at the `tile` level. Layouts are used only to find
which warp accesses which bytes (see `footprints`), which is what the race checker needs.

A launch is *finished* once its shared memory is allocated and no buffer or channel is left for the compiler
to manage. A finished launch runs by the rules in `checked`. An unfinished one runs by those in `unfinished`,
which compute its values but do not check for races.
"""

from .kernel import AsyncKernel

__all__ = ["AsyncKernel"]
