"""Runs a `tile.grid`. Each of its work tiles is a block, which may wait for any other."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from math import prod

import numpy as np

from ...dialects import tile
from ...passes.analysis.ordering import polling_loads
from ..checker import GlobalMemory, PartyRun, WorkTile, run_in_each_order, run_tasks
from ..checker.shared_memory import UNWRITTEN_BYTE
from ..dependences import Dependences
from ..routine import Frame, Routine, Rules, failure
from .atomics import GLOBAL
from .block import BlockFrame, SharedPlan
from .compute import COMPUTE
from .shared import SHARED

GRID = Rules(COMPUTE, GLOBAL, SHARED)


class DecodedGrid:
    def __init__(self, op: tile.GridOp, rules: Rules) -> None:
        self._op, self._shared, self._dependences = op, SharedPlan(op), Dependences(op)
        self._body = Routine(op.body.block, rules, self._dependences.loops)
        self._polls = set(polling_loads(op) if self._dependences.loops else ())
        self._acquires = self._dependences.acquires or bool(self._polls)

    def launch(
        self,
        plan: Frame,
        extents: Sequence[int],
        steps: Sequence[int],
        only_blocks: Iterable[int] | None,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        if any(step <= 0 for step in steps):
            raise failure(self._op, f"has the steps {[int(step) for step in steps]}; they must be positive")
        counts = [len(range(0, extent, step)) for extent, step in zip(extents, steps)]
        axes = [(prod(counts[axis + 1 :]), counts[axis], int(step)) for axis, step in enumerate(steps)]
        every, blank = range(prod(counts)), np.full(self._shared.size, UNWRITTEN_BYTE, np.uint8)
        numbers = every if only_blocks is None else [number for number in only_blocks if number in every]
        captured = self._body.capture(plan)
        for pace in (op for op in self._op.body.ops if isinstance(op, tile.PaceOp)):
            plan[pace.view][...] = 0

        def run(memory: GlobalMemory, backwards: bool) -> None:
            done = count(1)

            def work_tile(number: int) -> PartyRun:
                coordinates = [np.int64(number // period % extent * step) for period, extent, step in axes]
                actor = WorkTile(memory.numbers, number, coordinates)
                block = BlockFrame(self._shared, blank.copy(), memory, actor, self._polls)
                task = self._body.start(block, captured + coordinates)
                if self._dependences.may_wait:
                    yield from run_tasks([task])
                else:
                    next(task, None)
                if progress and not backwards:
                    progress(next(done), len(numbers))

            memory.run_parties(
                map(work_tile, numbers[::-1] if backwards else numbers), len(numbers) < len(every)
            )

        views = {x: plan[x] for x in self._body.captured if isinstance(x.type, tile.ViewType)}
        written = [view for value, view in views.items() if value in self._dependences.written]
        run_in_each_order(run, views.values(), written, self._acquires, len(every))
