"""Runs a module of any level on NumPy arrays.

`graph` has an interpreter of its own. From `tile` down, `plan` runs the host plan, and each kernel that it
meets goes to `tile`, `asynchronous` or `ptx`. The last two run under the `checker`. A function in the
`loops` dialect is a host plan too, whose formulas go to `loops`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..dialects.levels import entry_of, level_of, uses_loops
from ..errors import ArgumentError


def run(
    module: ModuleOp,
    arguments: Sequence[Any],
    *,
    entry: str | None = None,
    only_blocks: Iterable[int] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Any]:
    """The results of a verified module's entry function. Arrays that it writes change in place.

    `only_blocks` limits each kernel to those blocks and the rest of their clusters, or at the `tile` level to
    those work tiles. `progress` is called with the number of blocks that are done, and their total.
    """
    # Imported here so that the checker and the tables of this package load without every level.
    if uses_loops(module):
        from . import loops  # noqa: F401 (it adds its ops to those of the host plan)
    elif level_of(module) == "graph":
        from .graph import run_graph

        return run_graph(module, arguments, entry)
    from .checker.orders import DEFERRED
    from .plan import run_plan

    queued = len(DEFERRED.get() or ())
    with np.errstate(all="ignore"):
        results = run_plan(entry_of(module, entry), arguments, only_blocks, progress)
    if len(DEFERRED.get() or ()) > queued + 1:
        raise ArgumentError("each of several concurrent ranks must be one kernel; run the others separately")
    return results
