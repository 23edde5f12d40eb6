"""Describes what the compiler chose for a launch, and why, from the scheduler's record and from the IR."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from ..dialects import async_copy, host, tile, warp
from ..dialects.builder import integer_of
from ..dialects.location import where
from ..dialects.schedule import REMARKS
from ..hardware import cost, tile_selection
from ..hardware.architectures import Architecture
from ..passes.analysis.k_loop import k_loop_of, problem_of
from ..passes.graph.algebra.nodes import known
from ..passes.graph.naming import label_of
from ..passes.graph.plan import Part, launches_in
from ..passes.graph.scheduling.decisions import Decision
from ..passes.graph.scheduling.steps import Schedule
from ..passes.tile.specialise import GENERAL
from .markup import quantity

SHOWN_TILES = 6  # How many alternative tiles are shown beside the chosen one.


class TileEstimate(NamedTuple):
    tile: str
    split: int
    seconds: float
    limit: str
    chosen: bool


def _parts(schedule: Schedule) -> list[Part]:
    return [part for launch in launches_in(x.step for x in schedule.steps) for part in launch.parts]


def decision_for(grid: tile.GridOp | None, decisions: Sequence[Decision]) -> Decision | None:
    """Find the decision behind a grid: among those at its source location, the best match in name and
    extents.
    """
    if grid is None:
        return None
    label, extents = grid.label.data.removesuffix(GENERAL), list(map(integer_of, grid.extents))

    def agreement(decision: Decision) -> tuple[bool, bool]:
        grids = ([known(axis.extent) for axis in tiling.grid] for _, tiling in _parts(decision.chosen))
        return label_of([decision.kernel]) == label, extents in grids

    return max((x for x in decisions if where(x.kernel.op) == where(grid)), key=agreement, default=None)


def fused(decision: Decision) -> list[dict[str, str]]:
    """List the graph's ops that the kernel computes, each with the arithmetic in its body."""
    tensors = sorted(decision.kernel.fused, key=lambda tensor: tensor.number)
    return [_described(op) for op in dict.fromkeys(tensor.op for tensor in tensors)]


def candidates(decision: Decision) -> list[dict[str, Any]]:
    """List the chosen schedule and its runners-up, with the times by which the scheduler ranked them."""
    return [
        {
            "schedule": "; then ".join(map(_tiling, _parts(schedule))),
            "seconds": schedule.seconds - schedule.doubt,
            "margin_seconds": schedule.doubt,
            "chosen": schedule is decision.chosen,
        }
        for schedule in decision.candidates()
    ]


def _tiling(part: Part) -> str:
    kernel, tiling = part
    axes = [axis for axis in dict.fromkeys([*kernel.axes, *tiling.sizes]) if tiling.size(axis) > 1]
    sizes, extents = (
        "x".join(map(str, x)) for x in (map(tiling.size, axes), (known(x.extent) or "?" for x in axes))
    )
    words = [
        f"{'matmul ' * tiling.matmuls}tiles of {sizes} over {extents}" if axes else "one element per block"
    ]
    if tiling.patch:
        rows = len(kernel.stores) // len(kernel.outputs)
        words = [f"a patch of {rows}x{tiling.elements(axes[1:])} in each thread"]
    words += [f"in pieces of {split.length}" for split in kernel.splits]
    words += [f"{name} {value}" for name, value in tiling.overrides.items() if value > 1]
    return ", ".join(words + ["with look-back"] * tiling.looks_back)


def _described(op: Operation) -> dict[str, str]:
    body = dict.fromkeys(x.name.rpartition(".")[2] for x in op.walk() if x is not op and x.results)
    return {"op": op.name + f" ({', '.join(body)})" * bool(body), "location": where(op)}


def _has(op: Operation, kind: type[Operation]) -> bool:
    return any(isinstance(x, kind) for x in op.walk())


def _operand_shapes(op: tile.MatmulOp) -> str:
    (rows, k_size), columns = tile.shape_of(op.left.type), tile.shape_of(op.right.type)[1]
    return f"{rows}x{k_size} by {k_size}x{columns}"


def schedule(launch: host.LaunchOp, grid: tile.GridOp | None) -> Iterator[str]:
    """Yield a sentence for each choice. A launch with no grid is hand-written, or is a split-K reduction."""
    if matmuls := [op for op in (grid.walk() if grid else ()) if isinstance(op, tile.MatmulOp)]:
        yield f"Each step multiplies {', then '.join(map(_operand_shapes, matmuls))}."
    roles = [op for op in launch.body.ops if isinstance(op, warp.RoleOp)]
    for role in roles:
        budget = f", {role.registers.data} registers each" if role.registers else ""
        threads = "one thread" if role.single else f"{role.warps.data} warps"
        yield f"Role `{role.label.data}`: {threads}{budget}."
    if not roles:
        yield f"All {launch.warps.data} warps run the same code; other blocks hide their latency."
    for op in launch.walk():
        if isinstance(op, tile.AllocOp) and op.slots and op.slots.data > 1:
            size = quantity(op.bytes / op.slots.data, "B")
            yield (
                f"`{op.label.data}` is a ring of {op.slots.data} slots of {size} each, so copies overlap "
                "compute."
            )
    if launch.cluster_size > 1:
        multicast = any(isinstance(op, async_copy.LoadOp) and op.multicast for op in launch.walk())
        why = "share loads by multicast, which saves traffic from L2" if multicast else "share one work tile"
        yield f"Clusters of {launch.cluster_size} blocks {why}."
    if launch.fallback:
        yield f"Where no such cluster fits, the GPU falls back to clusters of {launch.fallback.data}."


def tile_estimates(grid: tile.GridOp | None, target: Architecture) -> list[TileEstimate]:
    """For a matmul of fixed extents, return the scheduler's estimates for the fastest tiles and the chosen
    one.
    """
    loop = k_loop_of(grid) if grid else None
    if not (grid and loop and (found := problem_of(grid, loop))):
        return []
    problem, chosen = found
    rows = []
    for candidate in dict.fromkeys([chosen, *tile_selection.tiles(problem, target)]):
        choice = tile_selection.best(problem, target, [candidate])
        if candidate == chosen and grid.split:
            choice = choice._replace(split=grid.split.data)
        seconds, limit = cost.estimate(problem, choice, target)
        rows.append(
            TileEstimate("x".join(map(str, candidate)), choice.split, seconds, limit, candidate == chosen)
        )
    return [x for n, x in enumerate(sorted(rows, key=lambda x: x.seconds)) if n < SHOWN_TILES or x.chosen]


def remarks(launch: host.LaunchOp, grid: tile.GridOp | None) -> Iterator[str]:
    """Yield a remark for each fast path that the launch does not take."""
    if launch.label.data.endswith(GENERAL) and isinstance(launch.parent_op(), scf.IfOp):
        yield (
            "these arrays take the general variant: the fast one needs stride 1 along one axis, "
            "and addresses, rows and strides in multiples of 16 bytes; pad or copy them"
        )
    has_mmas = any(op.dialect_name() == "mma" for op in launch.walk())
    if grid and _has(grid, tile.MatmulOp) and not has_mmas:
        yield "its matmuls are not on the tensor cores; use narrower operands, or allow `tf32` for f32"
    if isinstance(noted := launch.attributes.get(REMARKS), StringAttr):
        yield from noted.data.split("\n")
