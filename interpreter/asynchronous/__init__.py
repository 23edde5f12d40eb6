"""The `async` level: a generator for each role of each block, and a clock for each warp.

The warps of a role run an op together, on whole tiles, as at the `tile` level. Layouts say only which warp
touches which bytes (`footprints`), and that is what the checker is told.

A launch is *finished* once its shared memory is placed and no buffer or channel is left for the compiler to
manage. Only then is it `checked`. Before that it runs for its values, by the rules in `unfinished`.
"""

from .kernel import Kernel

__all__ = ["Kernel"]
