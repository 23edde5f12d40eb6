"""Bounds the number of kernels that a matmul compiles when its height keeps changing, as it does in a server.

The first few heights for one N and K get the cost model's very best configuration. Once those take half the
allowance, the rest goes to the ones that best complete them for any height. Later heights choose among all of
these, from a table.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterable

from ..hardware import cost, tile_selection
from ..hardware.architectures import Architecture
from ..hardware.cost import MatmulConfig, MatmulProblem
from ..runtime.memo import Recent

MAX_KERNELS = 12
MAX_HEIGHTS = 16  # After this many, even asking the cost model for each takes too long.
SAMPLES = (8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384)
# A height takes the choice of the next one here. Above the last, waves are too many for the height to matter.
TABLE = (*range(8, 128, 8), *range(128, 1024, 32), *range(1024, 4096, 64), *range(4096, 16385, 128))


def _kernels(choices: Iterable[MatmulConfig]) -> int:
    return sum(1 + (choice.split > 1) for choice in set(choices))


class Heights:
    """The configurations of the matmuls that differ from one problem only in their rows."""

    def __init__(
        self, problem: MatmulProblem, target: Architecture, warps: int | None, stages: int | None
    ) -> None:
        self._problem, self._target, self._overrides = problem, target, (warps, stages)
        self._exact: dict[int, MatmulConfig] = {}
        self._table: list[MatmulConfig] = []
        self._lock = threading.Lock()

    def choice(self, rows: int) -> MatmulConfig:
        """A height always gets the answer that it got before."""
        if not self._table and rows not in self._exact:
            with self._lock:
                if not self._table:
                    self._learn(rows)
        return self._exact.get(rows) or self._table[min(bisect_left(TABLE, rows), len(TABLE) - 1)]

    def _best(self, rows: int) -> MatmulConfig:
        problem, target = self._problem._replace(rows=rows), self._target
        return tile_selection.best(problem, target, tile_selection.tiles(problem, target, *self._overrides))

    def _learn(self, rows: int) -> None:
        best = self._best(rows)
        if len(self._exact) < MAX_HEIGHTS and _kernels([*self._exact.values(), best]) <= MAX_KERNELS // 2:
            self._exact[rows] = best
            return
        problem, target, known = self._problem, self._target, [*dict.fromkeys(self._exact.values())]
        winners = {problem._replace(rows=x): self._best(x) for x in SAMPLES}
        among = tile_selection.shortlist(winners, target, known, lambda x: _kernels(x) <= MAX_KERNELS)
        self._table = [
            min(among, key=lambda choice: cost.seconds(sample, choice, target))
            for sample in (problem._replace(rows=x) for x in TABLE)
        ]


_FAMILIES = Recent[Heights]()


def choice_for(
    problem: MatmulProblem, target: Architecture, warps: int | None, stages: int | None
) -> MatmulConfig:
    key = problem[1:], target.name, warps, stages
    family = _FAMILIES.get(key) or _FAMILIES.keep(key, Heights(problem, target, warps, stages))
    return family.choice(problem.rows)
