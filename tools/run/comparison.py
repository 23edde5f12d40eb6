"""Compares a result with its reference.

Levels round at different points, so floats may differ by a few roundings of the program's narrowest
type. Both the whole array's error and the worst element's are bounded: one wrong element among
millions would hide in the first.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...dialects import tile
from ...dialects.upstream import shapes
from ...hardware.formats import FORMATS
from ...interpreter.elements import dtype_for, is_float

ROUNDINGS = 4  # The error allowed, in units of the narrowest float's last place.
WIDE_TOLERANCES = {"f32": 1e-4, "f64": 1e-10}  # Here the order of long sums matters more than one rounding.
ELEMENT_SLACK = (
    16  # How many times the tolerance one element may be off, against its size or the typical one.
)


def default_tolerance(module: ModuleOp, tf32: bool) -> float:
    types = {value.type for op in module.walk() for value in (*op.operands, *op.results)}
    names = {str(tile.element_of(shapes.element_of(type))) for type in types}
    if tf32:
        names.add("f16")  # It has as many digits.
    floats = [format for name, format in FORMATS.items() if name in names and format.is_float]
    last_places = {format.name: float(ml_dtypes.finfo(dtype_for(format)).eps) for format in floats}
    return max(
        (WIDE_TOLERANCES.get(name, ROUNDINGS * place) for name, place in last_places.items()), default=0.0
    )


class Verdict(NamedTuple):
    agrees: bool
    text: str
    compared: int | None = None
    """How many elements, if not all."""


def compare(
    result: np.ndarray, reference: np.ndarray, tolerance: float, chosen: np.ndarray | None = None
) -> Verdict:
    """Compare the `chosen` elements, or all of them. Integers, NaNs and infinities must be equal."""
    if (result.shape, result.dtype) != (reference.shape, reference.dtype):
        return Verdict(False, f"should be {reference.dtype}{list(reference.shape)}")
    chosen = np.ones(result.shape, bool) if chosen is None else chosen
    if not is_float(result.dtype):
        return _unless_wrong(chosen & (result != reference), result, reference, "equal")
    with np.errstate(all="ignore"):
        actual, expected = result.astype(np.float64), reference.astype(np.float64)
        same = ~chosen | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        errors = np.where(same, 0, np.abs(actual - expected))
        sizes = np.where(chosen & np.isfinite(expected), np.abs(expected), 0)
        norm = np.linalg.norm(sizes.ravel())
        typical = norm / np.sqrt(max(np.count_nonzero(chosen), 1))
        error = np.linalg.norm(errors.ravel()) / norm if errors.any() else 0.0
        wrong = ~(errors <= ELEMENT_SLACK * tolerance * (sizes + typical))
    text = f"relative error {error:.2g} (tolerance {tolerance:.2g})"
    return (
        _unless_wrong(wrong, result, reference, text)
        if wrong.any()
        else Verdict(bool(error <= tolerance), text)
    )


def _unless_wrong(wrong: np.ndarray, result: np.ndarray, reference: np.ndarray, text: str) -> Verdict:
    if not wrong.any():
        return Verdict(True, text)
    first = tuple(int(index) for index in np.unravel_index(np.argmax(wrong), wrong.shape))
    count = f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements are wrong"
    return Verdict(False, f"{count}; the first, at {list(first)}, is {result[first]} for {reference[first]}")
