"""Restate updates of an argument's views as updates of the argument, so that they too are made in place.

On tensors, a write through a view takes three steps: make the view, update it, and put it back with the
inverse reshape or transpose, or with `tensor.insert_slice`. Here each tensor on that way is followed as a
view of some version of the argument. If the way ends in the argument's own layout, those versions replace it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..algebra.build import read
from ..algebra.integers import flatten, linear
from ..algebra.nodes import TRUE, ZERO, Axis, Node, Read, Tensor, axes_among, known
from ..algebra.rewrite import substitute
from .tracer import Tracer, Update


class _ViewStep(NamedTuple):
    """A tensor's elements are those of `version` at `indices`, and no two are the same one."""

    version: Tensor
    indices: tuple[Node, ...]
    span: Node = ZERO
    """The size of the view through which the version was made, which this one lies in."""


def _source(tensor: Tensor) -> Read | None:
    """The formula of a tensor that is a reshape, a transpose or a slice of another."""
    body = tensor.body
    if not isinstance(body, Read) or body.guard is not TRUE or any(at.tensors for at in body.indices):
        return None
    if flatten(body.indices, body.tensor.shape) is flatten(tensor.indices, tensor.shape):
        return body
    steps = [form[0] for form in map(linear, body.indices) if form and len(form[0]) == 1]
    placed = {axis for own in steps for axis, step in own.items() if known(step)}
    return body if placed.issuperset(axes_among(tensor.indices)) else None


def _located(view: _ViewStep, tensor: Tensor, indices: Sequence[Node]) -> tuple[Node, ...]:
    values = {axis: at for axis, at in zip(tensor.indices, indices) if isinstance(axis, Axis)}
    return tuple(substitute(view.indices, values))


def update_through_views(tracer: Tracer) -> None:
    block, counts = tracer.plan.block, Counter(write.target for write in tracer.writes)
    views = {
        x: _ViewStep(x, x.indices) for x, count in counts.items() if count == 1 and x.strides is not None
    }
    updates, made = dict(tracer.updates), dict[Tensor, Tensor]()
    for step in (step for step in block.steps if isinstance(step, Tensor) and ZERO not in step.shape):
        if (update := tracer.updates.get(step)) is None:
            if step.body and step.body.tensors <= views.keys() and (source := _source(step)):
                view = views[source.tensor]
                views[step] = view._replace(indices=_located(view, source.tensor, source.indices))
        elif (base := views.get(update.base)) is not None:
            indices, part = _located(base, update.base, update.indices), views.get(update.values)
            inner = updates.get(part.version) if part and step.body else None
            if part and inner and (inner.base, *part[1:]) == (base.version, indices, update.values.size):
                version = part.version  # The slice goes back where it came from, with its update.
            elif update.base is base.version:
                version = step
            else:
                made[step] = version = tracer.memory(step.op, base.version.shape, step.element)
                updates[version] = Update(base.version, update.values, indices, update.guard, update.combiner)
            views[step] = _ViewStep(version, base.indices, step.size)

    kept: set[Tensor] = set()
    for position, write in enumerate(tracer.writes):
        view, chain = views.get(write.new), list[Tensor]()
        if write.block is block and view and view.indices == write.target.indices:
            chain.append(view.version)
            while chain[-1] in updates:
                chain.append(updates[chain[-1]].base)
            if chain.pop() is write.target and chain:
                tracer.writes[position] = write._replace(new=view.version)
                kept.update(chain)
    for step, view in views.items():
        if step in tracer.updates and view.version in kept and view.version is not step:
            step.body = read(view.version, view.indices)
            del tracer.updates[step]
    made = {step: version for step, version in made.items() if version in kept}
    tracer.updates |= {version: updates[version] for version in made.values()}
    block.steps = [
        x for step in block.steps for x in (made.get(step) if isinstance(step, Tensor) else None, step) if x
    ]
