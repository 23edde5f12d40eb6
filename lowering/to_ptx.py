"""From the `async` level to `ptx`: each `host.launch` becomes a `ptx.kernel` and a `ptx.launch`.

One forward walk turns ops on whole tiles into the instructions of one thread. It folds and reuses values as
it goes, so that no pass has to visit the thousands of `ptx` ops afterwards. It makes no decision that the
`async` level can express, so it allocates no memory and inserts no barrier. The rest follows from the
layouts.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ..dialects import async_copy, host, internals, mbarrier, mma, ptx, tile, warp
from ..dialects.builder import Builder
from ..dialects.definition import number_or
from ..dialects.levels import architecture_of, is_exact, wants_many_blocks
from ..dialects.location import refuse
from ..dialects.ptx.instructions import feature_of
from ..dialects.ptx.ops import ADDRESS_BYTES
from ..hardware.architectures import LANES, MAX_LARGE_PARAMETERS, MAX_WARPS
from ..passes.analysis.flow import LOOPS, is_tile, ops_of
from ..passes.rewriting import all_of
from .kernel import (
    barriers,
    compute,
    control,
    copies,
    failures,
    indexed,
    mma_sync,
    reductions,
    reports,
    roles,
    shared,
    sparse,
    tensor_cores,
    tensor_memory,
    windows,
)
from .kernel.parameters import Parameters, captured_by
from .kernel.walk import KernelWalk, Rules
from .printer import KernelText, kernel_text
from .statements import Body, to_ops, within

RULES: Rules = {
    op: rule
    for family in (
        compute,
        reductions,
        control,
        roles,
        windows,
        indexed,
        shared,
        copies,
        barriers,
        sparse,
        tensor_cores,
        tensor_memory,
        mma_sync,
        reports,
    )
    for op, rule in family.RULES.items()
}

MAX_ELEMENTS = 2048  # The most elements of one tile per thread, several times what its registers hold.
MAX_PARAMETER_BYTES = 4096

_FEATURES = dict.fromkeys(tensor_cores.RULES, "wgmma") | dict.fromkeys(tensor_memory.RULES, "tcgen05")
_GLOBAL_ACCESSES = (tile.WindowOp, tile.IndexedOp, async_copy.BoxOp, tile.AssertOp, tile.PrintOp, warp.RoleOp)


@dataclass(frozen=True)
class AsyncToPtx(ModulePass):
    """Outline each launch as a kernel of PTX instructions. Duplicate kernels are kept only once.

    With `watchdog`, a wait on an mbarrier that lasts about two seconds stops the kernel with an error. A
    failed assertion or an out-of-bounds index also stops it, or without `trap` only stops the block's writes.
    """

    name = "async-to-ptx"

    watchdog: bool = False
    trap: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel, body in self.outline(op).items():
            kernel.body.detach_block(0)
            kernel.body.add_block(to_ops(body))

    def outline(self, module: ModuleOp) -> dict[ptx.KernelOp, Body]:
        """Do the same, but leave the new kernels empty and return their bodies, which can be printed."""
        if grids := all_of(tile.GridOp, module):
            raise refuse(grids[0], "tile.grid has no warps or layouts yet; run lower-to-async first")
        names = KernelNames(x.sym_name.data for x in module.ops if isinstance(x, func.FuncOp | ptx.KernelOp))
        bodies, alike = dict[ptx.KernelOp, Body](), defaultdict[Hashable, list[ptx.KernelOp]](list)

        @cache
        def text_of(head: ptx.KernelOp, body: Body) -> KernelText:
            return kernel_text(head, body)

        for launch in all_of(host.LaunchOp, module):
            builder, stem = Builder.before(launch), stem_of(launch.label.data)
            kernel, body, arguments = _lower_launch(launch, builder, self.watchdog, self.trap)
            others = alike[len(body.statements), *kernel.properties.items()]
            first = next((x for x in others if text_of(x, bodies[x]) == text_of(x, body)), kernel)
            if first is kernel:
                kernel.sym_name, bodies[kernel] = StringAttr(names.unused(stem)), body
                module.body.block.add_op(kernel)
                others.append(kernel)
            builder.insert(ptx.LaunchOp(first.kernel_name, launch.blocks, arguments))
            Rewriter.erase_op(launch)
        return bodies


def stem_of(label: str) -> str:
    """A PTX identifier that cannot clash with an instruction, a keyword or one of the printer's symbols."""
    return re.sub("[^A-Za-z0-9]+", "_", f"{label}_kernel").lstrip("_0123456789")


class KernelNames:
    """Tells kernels of the same stem apart, by a number after each but the first."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._counts = set(taken), Counter[str]()

    def unused(self, stem: str) -> str:
        number = self._counts[stem]
        self._counts[stem] += 1
        name = f"{stem}_{number}" if number else stem
        return self.unused(stem) if name in self._taken else name

    @staticmethod
    def stem(name: str) -> str:
        return re.sub(r"_\d+$", "", name)


def _lower_launch(
    launch: host.LaunchOp, builder: Builder, watchdog: bool, trap: bool
) -> tuple[ptx.KernelOp, Body, Sequence[SSAValue]]:
    """Return an empty kernel that has no name yet, its body, and its arguments."""
    everything = internals.walk(launch)
    kinds = set(map(type, everything))
    _check_features(launch, everything)
    _check_layouts(everything)
    target = architecture_of(launch)
    walk = KernelWalk(RULES, target, launch.warps.data, exact=is_exact(launch), watchdog=watchdog, trap=trap)
    walk.emit.location = launch.location
    parameters = Parameters(walk)
    parameters.take_captured(launch)
    allocations = (op for op in everything if isinstance(op, tile.AllocOp | mbarrier.AllocOp))
    buffers = [ptx.NamedRange(op.label.data, op.offset.data, op.bytes) for op in allocations if op.offset]
    if not trap and failures.can_fail(launch):
        offset = -(-_shared_bytes(launch, buffers) // failures.FLAG_BYTES) * failures.FLAG_BYTES
        buffers.append(ptx.NamedRange("failed", offset, failures.FLAG_BYTES))
        failures.WriteSuppression(walk, launch, offset)
    for value in list(walk.values):
        if isinstance(value.type, async_copy.MapType):
            walk.emit.do("prefetch.tensormap", walk.place(value).word(64), guard=walk.threads.first())

    # Set-up that touches no global memory may overlap the end of the kernel before this one.
    ops = list(launch.body.block.ops)
    waiting = (*_GLOBAL_ACCESSES, tile.LaunchNextOp)
    set_up = list(takewhile(lambda op: not any(isinstance(x, waiting) for x in op.walk()), ops))
    walk.lower(set_up)
    if "dependent launch" in target.features and tile.AwaitPreviousOp not in kinds:
        # Only `tile.launch_next` gives a `launch_dependents`, because the blocks of most kernels would start
        # early and crowd onto the idle multiprocessors.
        walk.emit.do("griddepcontrol.wait")
    walk.lower(ops[len(set_up) :])

    body = walk.emit.finish()
    _check_instructions(body, launch)
    sizes, arguments, tables = parameters.number(builder, body)
    limit = MAX_LARGE_PARAMETERS if tables else MAX_PARAMETER_BYTES
    if sum(sizes) + ADDRESS_BYTES > limit:  # An error word may come last.
        raise refuse(launch, f"the kernel's arguments take over {limit} bytes; give it fewer arrays")
    own_roles = [op for op in ops if isinstance(op, warp.RoleOp)]
    kernel = ptx.KernelOp(
        "unnamed",
        Block(),
        parameters=sizes,
        threads=launch.warps.data * LANES,
        cluster=launch.cluster_size,
        fallback=launch.fallback and launch.fallback.data,
        shared_bytes=_shared_bytes(launch, buffers),
        # Role budgets divide up a whole multiprocessor's registers, so ptxas must give the block all of them.
        # It must not spill accumulators to fit one more block either. Other targets than Hopper always need
        # the hint, as ptxas would otherwise spill any value there.
        resident=launch.resident_blocks
        if launch.resident
        or _needs_its_registers(launch)
        or mma.SyncOp in kinds
        or "wgmma" not in target.features
        or any(role.registers for role in own_roles)
        else None,
        messages=walk.messages,
        buffers=buffers,
        tables=tables,
        roles=[ptx.NamedRange(role.label.data, role.first_warp, role.warps.data) for role in own_roles],
    )
    kernel.location = launch.location
    return kernel, body, arguments


def _check_features(launch: host.LaunchOp, ops: Sequence[Operation]) -> None:
    target = architecture_of(launch)
    if launch.cluster_size > 1 and (lack := target.lacks("clusters")):
        raise refuse(launch, f"this kernel has a cluster of {launch.cluster_size} blocks, but {lack}")
    if launch.fallback and (lack := target.lacks("fallback clusters")):
        raise refuse(launch, f"this kernel has two sizes of cluster, but {lack}")
    for op in ops:
        needed = "tcgen05" if "pair" in op.properties else _FEATURES.get(type(op))
        if needed and (lack := target.lacks(needed)):
            raise refuse(op, f"{op.name} cannot be used: {lack}")


def _check_instructions(body: Body, launch: host.LaunchOp) -> None:
    target, latest = architecture_of(launch), {x.form.opcode: x for x in within(body.statements)}
    # Go backwards, because the instructions that prepare another have no source line of their own.
    for opcode, statement in reversed(latest.items()):
        if (needed := feature_of(opcode)) and (lack := target.lacks(needed)):
            culprit = next((op for op in launch.walk() if op.location == statement.location), launch)
            raise refuse(culprit, f"this operation needs {needed}, but {lack}")


def _check_layouts(ops: Sequence[Operation]) -> None:
    for op in ops:
        for result in op.results:
            if not isinstance(type := result.type, tile.RegType):
                continue
            if type.layout is None:
                raise refuse(op, f"{type} has no layout; run lower-to-async first")
            if (count := type.layout.elements) > MAX_ELEMENTS:
                raise refuse(op, f"each thread would hold {count} elements of this tile; make it smaller")
            role = warp.role_of(op)
            if isinstance(role, warp.RoleOp) and role.single:
                raise refuse(op, "a `single` role holds no tile in registers; remove `single`")
            if type.layout.warps != role.warps.data:
                raise refuse(
                    op, f"this layout is for {type.layout.warps} warps, and {role.warps.data} run the op"
                )
        if isinstance(op, warp.RoleOp) and any(isinstance(x.type, tile.RegType) for x in captured_by(op)):
            raise refuse(op, "a role cannot use a register tile from outside; send it through shared memory")


def _needs_its_registers(launch: host.LaunchOp) -> bool:
    """Whether ptxas would harm a kernel by saving registers for more blocks, as it does unless told not to.

    In a loop it would wait for each load before it issues the next. In a large block it would spill.
    """
    loops = (op for op in ops_of(launch) if isinstance(op, LOOPS))
    loads = (op for loop in loops for op in loop.walk() if isinstance(op, tile.LoadOp | tile.GatherOp))
    streams = any(is_tile(op.result) for op in loads) and not wants_many_blocks(launch)
    return launch.warps.data >= MAX_WARPS or streams


def _shared_bytes(launch: host.LaunchOp, buffers: Sequence[ptx.NamedRange]) -> int:
    needed = max([number_or(launch.shared, 0), *(start + size for _, start, size in buffers)])
    if needed > (limit := architecture_of(launch).shared_bytes):
        raise refuse(launch, f"the kernel needs {needed} bytes of shared memory, and a block has {limit}")
    return needed
