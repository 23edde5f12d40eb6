"""Runs a `host.launch`."""

from collections.abc import Callable, Iterable

import numpy as np
from xdsl.ir import Operation

from ...dialects import channel, host, mma, tile
from ...dialects.warp import RoleOp
from ..checker import (
    CheckedBlock,
    CheckedCluster,
    CheckedLaunch,
    GlobalMemory,
    PartyRun,
    Site,
    Task,
    Wait,
    run_in_each_order,
)
from ..dependences import Dependences
from ..routine import Frame, Function, Routine, site_of
from ..tensor_map import TensorMap
from ..tile import SharedPlan
from .checked import CHECKED, CheckedRole, watching_registers
from .role import Role
from .synchronisation import require_no_ping_pong
from .unfinished import UNFINISHED


def _left_to_the_compiler(op: Operation) -> bool:
    return isinstance(op, channel.CreateOp) or (isinstance(op, tile.AllocOp) and bool(op.managed))


class AsyncKernel:
    """A decoded launch. All of a block's warps run the body together until they split into roles."""

    def __init__(self, op: host.LaunchOp) -> None:
        self._op = op
        self._plan = SharedPlan(op, op.shared.data if op.shared else None)
        finished = self._plan.placed and not any(map(_left_to_the_compiler, op.walk()))
        has_mmas = any(isinstance(inner, mma.WgmmaOp) for inner in op.walk())
        rules = (watching_registers if has_mmas else CHECKED) if finished else UNFINISHED
        self._frame = CheckedRole if finished else Role
        dependences = Dependences(op)
        self._written = dependences.written if finished else set()
        self._acquires = finished and dependences.acquires
        roles = [inner for inner in op.body.ops if isinstance(inner, RoleOp)]
        self._roles = {role: Routine(role.body.block, rules, dependences.loops) for role in roles}

        def up_to_roles(inner: Operation) -> Function:
            return (lambda _: None) if isinstance(inner, RoleOp) else rules(inner)

        self._body = Routine(op.body.block, up_to_roles, dependences.loops)

    def launch(
        self,
        plan: Frame,
        blocks: int,
        only_blocks: Iterable[int] | None,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        captured = {
            x: plan[x].array if isinstance(plan[x], TensorMap) else plan[x] for x in self._body.captured
        }
        arrays = {value: array for value, array in captured.items() if isinstance(array, np.ndarray)}
        written = [array for value, array in arrays.items() if value in self._written]

        def start(cluster: CheckedCluster) -> PartyRun:
            return cluster.run(task for block in cluster.blocks for task in self._tasks(plan, blocks, block))

        def run(memory: GlobalMemory, backwards: bool) -> None:
            CheckedLaunch(
                warps=self._op.warps.data,
                cluster_size=self._op.cluster_size,
                fallback=self._op.fallback and self._op.fallback.data,
                shared_bytes=self._plan.size,
                buffers=self._plan.buffers,
                memory=memory,
            ).run(start, blocks, only_blocks, progress, backwards)

        run_in_each_order(run, arrays.values(), written, self._acquires, blocks)

    def _tasks(self, plan: Frame, blocks: int, block: CheckedBlock) -> list[Task]:
        everyone, prologue_done = self._frame(self._plan, blocks, block, block.warps), False
        end = Site("the end of the kernel", site_of(self._op).where)

        def prologue() -> Task:
            nonlocal prologue_done
            yield from self._body.run(everyone, plan)
            yield from require_no_ping_pong(everyone, end)
            prologue_done = True
            block.exit(block.warps[sum(role.warps.data for role in self._roles) :])

        def run_role(op: RoleOp) -> Task:
            site, warps = site_of(op), block.warps[op.first_warp :][: op.warps.data]
            yield Wait([], site, lambda: prologue_done, str, "")
            for warp in warps:
                warp.role = op.label.data
            if op.registers:
                yield from block.registers.set_budget(warps, site, op.registers.data)
            running = warps[:1] if op.single else warps
            block.exit(warps[len(running) :])
            role = self._frame(self._plan, blocks, block, running, bool(op.single))
            yield from self._roles[op].run(role, everyone)
            yield from require_no_ping_pong(role, end)
            block.exit(running)

        return [prologue(), *map(run_role, self._roles)]
