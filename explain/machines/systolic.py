"""A tile program's products on a systolic array. Everything else in the program is taken to be free."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...dialects import tile
from ...dialects.levels import entry_of
from ...dialects.location import where
from ...errors import ArgumentError
from ...interpreter import elements
from ...interpreter.plan import GRID, HOST, Plan, grid_function
from ...interpreter.routine import Frame, Function, Routine, Rules
from ..arithmetic import executions
from ..markup import quantity
from ..report import Report
from ..subject import Subject
from .array import STATIONARY, SystolicArray
from .tables import model_report

MAX_STEPPED = 1 << 29  # Cycles times cells. Beyond it, stepping the whole program would take minutes.


@dataclass(frozen=True)
class Systolic:
    rows: int = 32
    columns: int = 32
    stationary: str = "weight"

    def __post_init__(self) -> None:
        if self.stationary not in STATIONARY:
            raise ArgumentError(f"stationary is {self.stationary!r}; choose from {', '.join(STATIONARY)}")

    def __call__(self, subject: Subject) -> Report:
        array, cells = SystolicArray(self.rows, self.columns, self.stationary), self.rows * self.columns
        products: list[dict[str, Any]] = []
        for op, count in executions(subject).items():
            if isinstance(op, tile.MatmulOp):
                (m, k), n = tile.shape_of(op.left.type), tile.shape_of(op.result.type)[1]
                cost, runs = array.cost(m, n, k), round(count.runs)
                operand, result = (tile.format_of(x.type).bytes for x in (op.left, op.result))
                products.append(
                    {
                        "product": where(op),
                        "tile": f"{m}x{n}x{k}",
                        "runs": runs,
                        "folds": runs * cost.folds,
                        "cycles": runs * cost.cycles,
                        "utilisation": count.flops / 2 / (runs * cost.cycles * cells),
                        "bytes read": runs * (cost.left_reads + cost.right_reads) * operand,
                        "bytes written": runs * cost.result_writes * result,
                    }
                )
        cycles = sum(row["cycles"] for row in products)
        busy = sum(row["utilisation"] * row["cycles"] for row in products) / max(cycles, 1)
        traffic = sum(row["bytes read"] + row["bytes written"] for row in products)
        difference = _difference(subject, array) if 0 < cycles * cells <= MAX_STEPPED else None
        if difference is not None:
            evidence = f"Stepped cycle by cycle on random inputs, its relative error is {difference:.1e}."
        else:
            evidence = (
                "Too large to step: the figures are the closed form." if products else "It has no product."
            )
        lines = [
            f"{cycles:,} cycles at {busy:.1%} utilisation, with {quantity(traffic, 'B')} of buffer traffic.",
            evidence,
        ]
        data = {"cycles": cycles, "utilisation": busy, "buffer_bytes": traffic, "difference": difference}
        machine = f"a {self.rows}x{self.columns} {self.stationary}-stationary systolic array"
        return model_report(subject, self, machine, lines, data, {"products": products})


def _run(subject: Subject, kernel_rules: Rules) -> list[np.ndarray]:
    """The results and arguments after a run on seeded floats. Integers stay 0: they may be indices."""
    rules, rng = Rules(HOST), np.random.default_rng(0)
    rules.of(tile.GridOp)(lambda op: grid_function(op, kernel_rules))
    arguments = [
        (rng.standard_normal(x.shape) / 4).astype(x.dtype)
        if x.ndim and elements.is_float(x.dtype)
        else x.copy()
        for x in subject.arguments
    ]
    body, plan = entry_of(subject.at("tile"), subject.name).body.block, Plan(None, None)
    assert body.last_op is not None
    with np.errstate(all="ignore"):
        Routine(body, rules).run_through(plan, arguments=arguments)
    return [
        np.asarray(x, np.float64) for x in (*(plan[value] for value in body.last_op.operands), *arguments)
    ]


def _difference(subject: Subject, array: SystolicArray) -> float:
    """The largest relative difference between the program's arrays with our products and with the array's."""
    rules = Rules(GRID)

    @rules.of(tile.MatmulOp)
    def stepped(op: tile.MatmulOp) -> Function:
        dtype = elements.dtype_of(op.result.type)

        def product(_: Frame, left: np.ndarray, right: np.ndarray, sums: np.ndarray | None) -> np.ndarray:
            result = array.multiply(left.astype(dtype), right.astype(dtype))[0]
            return result if sums is None else sums + result

        return product

    def relative(actual: np.ndarray, expected: np.ndarray) -> float:
        actual, expected = (np.nan_to_num(x, posinf=0, neginf=0) for x in (actual, expected))
        return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))

    return max(map(relative, _run(subject, rules), _run(subject, GRID)), default=0.0)
