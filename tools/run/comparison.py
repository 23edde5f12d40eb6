"""Compares a result with its reference.

Both the whole array's error and the worst element's are bounded, because one wrong element among millions
would hide in the first.
"""

from typing import NamedTuple

import numpy as np

from ...interpreter.elements import is_float

# One element's error may be this many times the tolerance, relative to its magnitude plus the RMS magnitude.
ELEMENT_SLACK = 16


class Verdict(NamedTuple):
    agrees: bool
    text: str
    compared: int | None = None
    """The number of elements that were compared, or None for all of them."""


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
        sizes = np.where(chosen & np.isfinite(expected), np.abs(expected), 0)
        unit = sizes.max(initial=0) or 1.0  # Scaling by this keeps the squares in the norm from overflowing.
        errors, sizes = np.where(same, 0, np.abs(actual - expected)) / unit, sizes / unit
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
