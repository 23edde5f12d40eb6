"""Runs a module of any level on NumPy arrays.

`graph` has an interpreter of its own. From `tile` down, `plan` runs the host plan, and each kernel that it
meets goes to `tile`, `asynchronous` or `ptx`. The last two run under the `checker`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..dialects.levels import entry_of, level_of


def run(
    module: ModuleOp,
    arguments: Sequence[Any],
    *,
    entry: str | None = None,
    only_blocks: Iterable[int] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Any]:
    """The results of a verified module's entry function. Arrays that it writes change in place.

    `only_blocks` limits each kernel to those blocks and the rest of their clusters; at the `tile` level, to
    those points of the grid. `progress` is told how many blocks of a kernel are done, and out of how many.
    """
    # Imported here so that the checker and the tables of this package load without every level.
    if level_of(module) == "graph":
        from .graph import run_graph

        return run_graph(module, arguments, entry)
    from .plan import run_plan

    with np.errstate(all="ignore"):
        return run_plan(entry_of(module, entry), arguments, only_blocks, progress)
