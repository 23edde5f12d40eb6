"""The orders in which a launch's blocks start.

Without acquires, checking one order covers all of them. With acquires, a happens-before edge may be an
accident of the order. For example, a block that happens to take a lock last is ordered after all the others,
so it can read their data after unlocking without a report. A small launch that acquires is therefore run a
second time, backwards, only to look for races.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stdout
from contextvars import ContextVar
from io import StringIO
from typing import NamedTuple

import numpy as np

from ...errors import CheckError, RaceError
from .global_memory import GlobalMemory

MOST_BLOCKS_RUN_TWICE = 64


class DeferredLaunch(NamedTuple):
    run: Callable[[GlobalMemory, bool], None]
    arrays: Collection[np.ndarray]
    written: Sequence[np.ndarray]


DEFERRED: ContextVar[list[DeferredLaunch] | None] = ContextVar("deferred", default=None)
"""Inside `concurrent_ranks`, the launches that are to run together."""


def run_in_each_order(
    run: Callable[[GlobalMemory, bool], None],
    arrays: Collection[np.ndarray],
    written: Sequence[np.ndarray],
    acquires: bool,
    blocks: int,
) -> None:
    """Call `run(memory, backwards)` for each order. The arrays end as the forward run leaves them."""
    if (deferred := DEFERRED.get()) is not None:
        return deferred.append(DeferredLaunch(run, arrays, written))
    if not (acquires and 1 < blocks <= MOST_BLOCKS_RUN_TWICE):
        run(GlobalMemory(arrays, written, acquires), False)
        return
    changing = [array for array in written if array.flags.writeable]
    before = [array.copy() for array in changing]
    run(GlobalMemory(arrays, written, acquires), False)
    after = [array.copy() for array in changing]
    try:
        _restore(changing, before)
        with redirect_stdout(StringIO()):
            run(GlobalMemory(arrays, written, acquires), True)
    except RaceError:
        raise
    except CheckError:
        pass  # The kernel may count on its blocks starting in order.
    finally:
        _restore(changing, after)


def _restore(arrays: Sequence[np.ndarray], copies: Sequence[np.ndarray]) -> None:
    for array, copy in zip(arrays, copies):
        array[...] = copy
