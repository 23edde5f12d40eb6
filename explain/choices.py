"""What the compiler chose for a launch, and why: read off the IR on either side of the choice."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation

from ..dialects import async_copy, host, tile, warp
from ..dialects.levels import entry_of, is_exact
from ..dialects.location import where
from ..dialects.registry import context
from ..hardware import choosing, cost
from ..hardware.architectures import Architecture
from ..passes.analysis.sums import problem_of, summing_loop
from ..passes.graph.inline import Inline
from ..passes.graph.plan import Block, Kernel, blocks_of
from ..passes.graph.to_tile import fused_plan
from ..passes.graph.unnest import Unnest
from ..passes.marks import REMARKS
from ..passes.tile.specialise import GENERAL
from .markup import quantity
from .subject import Subject

RIVALS = 6  # Tiles shown beside the chosen one.


class Rival(NamedTuple):
    tile: str
    split: int
    seconds: float
    limit: str
    chosen: bool


def fusions(subject: Subject) -> dict[str, list[dict[str, str]]]:
    """By a kernel's location, the ops of the graph that it computes, each with the arithmetic in its body."""
    if subject.start != "graph":
        return {}
    graph = subject.at("graph").clone()
    Inline(subject.name).apply(context(), graph)
    Unnest().apply(context(), graph)
    plan = fused_plan(entry_of(graph), is_exact(subject.at("tile")))
    ops: defaultdict[str, set[Operation]] = defaultdict(set)
    for kernel in _kernels(plan.block):
        ops[where(kernel.op)].update(tensor.op for tensor in kernel.fused)
    return {place: [_described(op) for op in graph.walk() if op in own] for place, own in ops.items()}


def _kernels(block: Block) -> Iterator[Kernel]:
    for step in block.steps:
        if isinstance(step, Kernel):
            yield step
        for inner in blocks_of(step):
            yield from _kernels(inner)


def _described(op: Operation) -> dict[str, str]:
    body = dict.fromkeys(x.name.rpartition(".")[2] for x in op.walk() if x is not op and x.results)
    return {"op": op.name + f" ({', '.join(body)})" * bool(body), "location": where(op)}


def grid_of(launch: host.LaunchOp, tiled: ModuleOp) -> tile.GridOp | None:
    label = launch.label.data.removesuffix(GENERAL)
    grids = (op for op in tiled.walk() if isinstance(op, tile.GridOp))
    return next((op for op in grids if where(op) == where(launch) and op.label.data == label), None)


def _has(op: Operation, kind: type[Operation]) -> bool:
    return any(isinstance(x, kind) for x in op.walk())


def _factors(op: tile.MatmulOp) -> str:
    (rows, depth), columns = tile.shape_of(op.left.type), tile.shape_of(op.right.type)[1]
    return f"{rows}x{depth} by {depth}x{columns}"


def schedule(launch: host.LaunchOp, grid: tile.GridOp | None) -> Iterator[str]:
    """A sentence for each choice. A launch without a grid is its author's, or adds up a split sum."""
    if products := [op for op in (grid.walk() if grid else ()) if isinstance(op, tile.MatmulOp)]:
        yield f"Each step multiplies {', then '.join(map(_factors, products))}."
    roles = [op for op in launch.body.ops if isinstance(op, warp.RoleOp)]
    for role in roles:
        budget = f", {role.registers.data} registers each" if role.registers else ""
        threads = "one thread" if role.single else f"{role.warps.data} warps"
        yield f"Role `{role.label.data}`: {threads}{budget}."
    if not roles:
        yield f"All {launch.warps.data} warps run one program; other blocks hide its waits."
    for op in launch.walk():
        if isinstance(op, tile.AllocOp) and op.slots and op.slots.data > 1:
            size = quantity(op.bytes / op.slots.data, "B")
            yield f"`{op.label.data}` is a ring of {op.slots.data} slots of {size}: copies overlap the work."
    if launch.cluster_size > 1:
        multicast = any(isinstance(op, async_copy.LoadOp) and op.multicast for op in launch.walk())
        why = (
            "share loads by multicast, which saves traffic from L2" if multicast else "share one point's work"
        )
        yield f"Clusters of {launch.cluster_size} blocks {why}."
    if launch.fallback:
        yield f"Where no such cluster fits, the card falls back to clusters of {launch.fallback.data}."


def rivals(grid: tile.GridOp | None, target: Architecture) -> list[Rival]:
    """The scheduler's estimates for a product of fixed extents: the quickest tiles, and the one in use."""
    loop = summing_loop(grid) if grid else None
    if not (grid and loop and (found := problem_of(grid, loop))):
        return []
    problem, chosen = found
    rows = []
    for candidate in dict.fromkeys([chosen, *choosing.tiles(problem, target)]):
        choice = choosing.best(problem, target, [candidate])
        if candidate == chosen and grid.split:
            choice = choice._replace(split=grid.split.data)
        seconds, limit = cost.estimate(problem, choice, target)
        rows.append(Rival("x".join(map(str, candidate)), choice.split, seconds, limit, candidate == chosen))
    return [x for n, x in enumerate(sorted(rows, key=lambda x: x.seconds)) if n < RIVALS or x.chosen]


def remarks(launch: host.LaunchOp, grid: tile.GridOp | None, uses_tensor_cores: bool) -> Iterator[str]:
    """The fast paths that the launch does not take."""
    if launch.label.data.endswith(GENERAL) and isinstance(launch.parent_op(), scf.IfOp):
        yield (
            "these arrays take the general variant: the fast one needs stride 1 along one axis, "
            "and addresses, rows and strides in multiples of 16 bytes; pad or copy them"
        )
    if grid and _has(grid, tile.MatmulOp) and not uses_tensor_cores:
        yield "its products are not on the tensor cores; use narrower operands, or allow `tf32` for f32"
    if isinstance(noted := launch.attributes.get(REMARKS), StringAttr):
        yield from noted.data.split("\n")
