"""`setmaxnreg`: the warps of a block trade registers through a pool that starts empty."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import CheckError
from ...hardware.architectures import ARCHITECTURES, DEFAULT_ARCHITECTURE
from .clocks import WarpClock
from .reports import Site, describe, report
from .scheduler import Task, Wait

BUDGETS = range(24, 257, 8)  # What setmaxnreg accepts.


def register_share(warps: int) -> int:
    """The most registers that each thread can have, with this many warps on a multiprocessor."""
    most = ARCHITECTURES[DEFAULT_ARCHITECTURE].registers_per_thread(warps)
    return most + -most % BUDGETS.step


class RegisterPool:
    def __init__(self, warps: int, at_launch: int) -> None:
        self._at_launch = at_launch
        self.budgets = [at_launch] * warps

    def set_budget(
        self, warps: Sequence[WarpClock], site: Site, count: int, increase: bool | None = None
    ) -> Task:
        """Give each thread of `warps` `count` registers, waiting until the pool has them.

        `increase` is the direction that the instruction declares, if it declares one.
        """
        for position, warp in enumerate(warps):
            held = self.budgets[warp.index]
            if count not in BUDGETS or (
                increase is not None and count != held and increase != (count > held)
            ):
                raise CheckError(
                    report(
                        f"a register budget cannot go from {held} to {count} this way",
                        describe(warp, site),
                        fix="use a multiple of 8 from 24 to 256, with .inc to raise it and .dec to lower it",
                    )
                )
            if count - held > self._spare():
                yield self._sleep(warps[position:], site, count, count - held)
            self.budgets[warp.index] = count

    def _spare(self) -> int:
        return self._at_launch * len(self.budgets) - sum(self.budgets)

    def _sleep(self, warps: Sequence[WarpClock], site: Site, count: int, more: int) -> Wait:
        return Wait(
            warps,
            site,
            lambda: more <= self._spare(),
            lambda: (
                f"its register budget of {count} cannot be met: it needs {more} more per thread, and "
                f"{self._spare()} are spare"
            ),
            f"lower the register budgets until they average at most {self._at_launch} over the block's warps",
        )
