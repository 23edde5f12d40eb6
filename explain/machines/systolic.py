"""Models a tile program's matmuls on a systolic array.

Everything else in the program is assumed to be free.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...dialects import tile
from ...dialects.levels import entry_of
from ...dialects.location import where
from ...errors import ArgumentError
from ...interpreter import elements
from ...interpreter.plan import GRID, HOST, HostFrame, grid_function
from ...interpreter.routine import Frame, Function, Routine, Rules
from ..arithmetic import executions
from ..markup import quantity
from ..report import Report
from ..subject import ReportSubject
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

    def __call__(self, subject: ReportSubject) -> Report:
        array, cells = SystolicArray(self.rows, self.columns, self.stationary), self.rows * self.columns
        matmuls: list[dict[str, Any]] = []
        for op, count in executions(subject).items():
            if isinstance(op, tile.MatmulOp):
                (m, k), n = tile.shape_of(op.left.type), tile.shape_of(op.result.type)[1]
                cost, runs = array.cost(m, n, k), round(count.runs)
                operand, result = (tile.dtype_of(x.type).bytes for x in (op.left, op.result))
                matmuls.append(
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
        cycles = sum(row["cycles"] for row in matmuls)
        busy = sum(row["utilisation"] * row["cycles"] for row in matmuls) / max(cycles, 1)
        traffic = sum(row["bytes read"] + row["bytes written"] for row in matmuls)
        difference = _difference(subject, array) if 0 < cycles * cells <= MAX_STEPPED else None
        if difference is not None:
            evidence = f"Stepped cycle by cycle on random inputs, its relative error is {difference:.1e}."
        else:
            evidence = (
                "Too large to step, so the figures are from a formula." if matmuls else "It has no matmul."
            )
        lines = [
            f"{cycles:,} cycles at {busy:.1%} utilisation, with {quantity(traffic, 'B')} of buffer traffic.",
            evidence,
        ]
        data = {"cycles": cycles, "utilisation": busy, "buffer_bytes": traffic, "difference": difference}
        machine = f"a {self.rows}x{self.columns} {self.stationary}-stationary systolic array"
        return model_report(subject, self, machine, lines, data, {"products": matmuls})


def _run(subject: ReportSubject, kernel_rules: Rules) -> list[np.ndarray]:
    """Run on seeded random floats, and return the results and arguments.

    Integers are 0, as they may be indices.
    """
    rules, rng = Rules(HOST), np.random.default_rng(0)
    rules.of(tile.GridOp)(lambda op: grid_function(op, kernel_rules))
    arguments = [
        (rng.standard_normal(x.shape) / 4).astype(x.dtype)
        if x.ndim and elements.is_float(x.dtype)
        else x.copy()
        for x in subject.arguments
    ]
    body, plan = entry_of(subject.at("tile"), subject.name).body.block, HostFrame(None, None)
    assert body.last_op is not None
    with np.errstate(all="ignore"):
        Routine(body, rules).run_through(plan, arguments=arguments)
    return [
        np.asarray(x, np.float64) for x in (*(plan[value] for value in body.last_op.operands), *arguments)
    ]


def _difference(subject: ReportSubject, array: SystolicArray) -> float:
    """Return the largest relative difference between the interpreter's matmuls and the systolic array's."""
    rules = Rules(GRID)

    @rules.of(tile.MatmulOp)
    def stepped(op: tile.MatmulOp) -> Function:
        dtype = elements.numpy_dtype_of(op.result.type)

        def matmul(
            _: Frame, left: np.ndarray, right: np.ndarray, accumulators: np.ndarray | None
        ) -> np.ndarray:
            result = array.multiply(left.astype(dtype), right.astype(dtype))[0]
            return result if accumulators is None else accumulators + result

        return matmul

    def relative(actual: np.ndarray, expected: np.ndarray) -> float:
        actual, expected = (np.nan_to_num(x, posinf=0, neginf=0) for x in (actual, expected))
        return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))

    return max(map(relative, _run(subject, rules), _run(subject, GRID)), default=0.0)
