"""Runs a `host.launch`, cluster after cluster."""

from collections.abc import Callable, Iterable

import numpy as np
from xdsl.ir import Operation

from ...dialects import channel, host, mma, tile
from ...dialects.warp import RoleOp
from ..checker import Block, Launch, Site, Task, Wait
from ..routine import Frame, Function, Routine
from ..tensor_map import TensorMap
from ..tile import SharedPlan
from .checked import CHECKED, CheckedRole, watching_registers
from .role import Role, site_of
from .synchronisation import require_no_turn
from .unfinished import UNFINISHED


def _left_to_the_compiler(op: Operation) -> bool:
    return isinstance(op, channel.CreateOp) or (isinstance(op, tile.AllocOp) and bool(op.managed))


class Kernel:
    """A decoded launch. All of a block's warps run its body up to the roles, and there they part."""

    def __init__(self, op: host.LaunchOp) -> None:
        self._op = op
        self._plan = SharedPlan(op, op.shared.data if op.shared else None)
        finished = self._plan.placed and not any(map(_left_to_the_compiler, op.walk()))
        has_products = any(isinstance(inner, mma.WgmmaOp) for inner in op.walk())
        rules = (watching_registers if has_products else CHECKED) if finished else UNFINISHED
        self._frame = CheckedRole if finished else Role
        roles = [inner for inner in op.body.ops if isinstance(inner, RoleOp)]
        self._roles = {role: Routine(role.body.block, rules) for role in roles}

        def up_to_roles(inner: Operation) -> Function:
            return (lambda _: None) if isinstance(inner, RoleOp) else rules(inner)

        self._body = Routine(op.body.block, up_to_roles)

    def launch(
        self,
        plan: Frame,
        blocks: int,
        only_blocks: Iterable[int] | None,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        captured = [plan[value] for value in self._body.captured]
        arrays = [x.array if isinstance(x, TensorMap) else x for x in captured]
        launch = Launch(
            warps=self._op.warps.data,
            cluster_size=self._op.cluster_size,
            fallback=self._op.fallback and self._op.fallback.data,
            shared_bytes=self._plan.size,
            buffers=self._plan.buffers,
            arrays=[array for array in arrays if isinstance(array, np.ndarray)],
        )
        for cluster in launch.clusters(blocks, only_blocks, progress):
            cluster.run(task for block in cluster.blocks for task in self._tasks(plan, blocks, block))

    def _tasks(self, plan: Frame, blocks: int, block: Block) -> list[Task]:
        everyone, parted = self._frame(self._plan, blocks, block.warps), False
        end = Site("the end of the kernel", site_of(self._op).where)

        def together() -> Task:
            nonlocal parted
            yield from self._body.run(everyone, plan)
            yield from require_no_turn(everyone, end)
            parted = True
            block.exit(block.warps[sum(role.warps.data for role in self._roles) :])

        def apart(op: RoleOp) -> Task:
            site, warps = site_of(op), block.warps[op.first_warp :][: op.warps.data]
            yield Wait([], site, lambda: parted, str, "")
            for warp in warps:
                warp.role = op.label.data
            if op.registers:
                yield from block.registers.set_budget(warps, site, op.registers.data)
            running = warps[:1] if op.single else warps
            block.exit(warps[len(running) :])
            role = self._frame(self._plan, blocks, running, bool(op.single))
            yield from self._roles[op].run(role, everyone)
            yield from require_no_turn(role, end)
            block.exit(running)

        return [together(), *map(apart, self._roles)]
