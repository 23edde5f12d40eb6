"""`tm_tensor.scatter`. Updates to the same element are applied in order, and the rest in parallel."""

from typing import Any

import numpy as np

from ...dialects.upstream import tm_tensor
from ..elements import rounds_of
from .machine import Machine, failure, means
from .shaped import checked_indices, writable


@means("tm_tensor.scatter")
def _scatter(
    machine: Machine, op: tm_tensor.ScatterOp, updates: Any, indices: Any, original: Any
) -> list[Any]:
    if misfit := op.misfit(updates.shape, indices.shape, original.shape):
        raise failure(op, f"{op.name}: {misfit}")
    target = writable(op, op.original, original)
    if op.skips_outside:
        window = np.array([*[1] * (target.ndim + 1 - updates.ndim), *updates.shape[1:]], int)
        latest = (np.array(target.shape, int) - window)[list(op.dimension_map)]
        fitting = ((indices >= 0) & (indices <= latest)).all(axis=1)
        updates, indices = updates[fitting], indices[fitting]
    if updates.size == 0:
        return [target]
    row, *window = np.indices(updates.shape, sparse=True)
    places = [np.zeros((), np.int64)] * (target.ndim - len(window)) + window
    for column, axis in enumerate(op.dimension_map):
        places[axis] = places[axis] + indices[row, column].astype(np.int64)
    places = checked_indices(machine, op, target.shape, places)
    flat = np.broadcast_to(np.ravel_multi_index(places, target.shape) if places else 0, updates.shape).ravel()
    first, *later = rounds_of(flat)
    if later and op.unique_indices:
        place = tuple(map(int, np.unravel_index(flat[later[0][0]], target.shape)))
        raise failure(op, f"{op.name}: its indices are said to be unique, but two updates meet at {place}")
    values = updates.flatten()
    for chosen in (first, *later):
        (target.flat[flat[chosen]],) = machine.run(op.body.block, [values[chosen], target.flat[flat[chosen]]])
    return [target]
