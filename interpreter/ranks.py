"""Runs the kernels of several GPUs at once, so that they can wait for one another.

The ranks share one history of global memory. Only a release and an acquire at system scope order the accesses
of two ranks, so a signal at the scope of one GPU is reported as a race, as it would be one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np

from .checker import GlobalMemory, PartyRun, run_parties
from .checker.orders import DEFERRED, DeferredLaunch


@contextmanager
def concurrent_ranks() -> Iterator[None]:
    """Treat each call that is interpreted inside this context as the kernel of one more GPU.

    A call only queues its kernel. They all run together, under the checker, when the context ends.
    """
    launches: list[DeferredLaunch] = []
    token = DEFERRED.set(launches)
    try:
        yield
    finally:
        DEFERRED.reset(token)
    arrays = [array for launch in launches for array in launch.arrays]
    system = GlobalMemory(arrays, [array for launch in launches for array in launch.written], acquires=True)
    parties: list[Iterator[PartyRun]] = []
    with np.errstate(all="ignore"):
        for launch in launches:
            launch.run(system.of_one_gpu(lambda own, _: parties.append(own)), False)
        run_parties(chain(*parties), partial=False)
