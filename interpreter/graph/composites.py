"""The ops that stand for several loop nests: softmax, scan and attention."""

import math
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from ...dialects.upstream import linalg, tm_tensor
from ..elements import widened
from .machine import Machine, failure, means
from .shaped import writable


def _deliver(op: Operation, destination: SSAValue, array: np.ndarray, value: np.ndarray) -> np.ndarray:
    if array.shape != value.shape:
        raise failure(
            op, f"{op.name}: mismatched shapes: it gives {value.shape}, but `outs` has {array.shape}"
        )
    target = writable(op, destination, array)
    target[...] = value
    return target


def _softmax(x: np.ndarray, axis: int) -> np.ndarray:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


@means("linalg.softmax")
def _linalg_softmax(machine: Machine, op: linalg.SoftmaxOp, x: Any, output: Any) -> list[Any]:
    return [_deliver(op, op.output, output, _softmax(widened(x), op.dimension))]


@means("tm_tensor.scan")
def _scan(machine: Machine, op: tm_tensor.ScanOp, x: Any, output: Any, initial: Any) -> list[Any]:
    elements = np.moveaxis(x, op.dimension, 0)
    running = np.empty_like(elements)
    last = initial
    for step in range(len(elements)):
        if step:
            (last,) = machine.run(op.body.block, [last, elements[step if op.inclusive else step - 1]])
        elif op.inclusive:
            last = elements[0]
        running[step] = last
    return [
        _deliver(op, op.outputs[0], output, np.moveaxis(running, 0, op.dimension)),
        _deliver(op, op.outputs[1], initial, np.broadcast_to(last, elements.shape[1:])),
    ]


@means("tm_tensor.attention")
def _attention(machine: Machine, op: tm_tensor.AttentionOp, q: Any, k: Any, v: Any, *rest: Any) -> list[Any]:
    *masks, output = rest
    if misfit := op.misfit([array.shape for array in (q, k, v, *rest)]):
        raise failure(op, f"{op.name}: {misfit}")
    scores = widened(q) @ widened(k).swapaxes(-1, -2) / math.sqrt(max(q.shape[-1], 1))
    for mask in masks:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + widened(mask)
    weights = np.where(np.isneginf(scores).all(-1, keepdims=True), 0, _softmax(scores, -1))
    return [_deliver(op, op.outputs[0], output, weights @ widened(v))]
