"""Iterators in a kernel. They advance while it is translated, so they cannot follow run-time control flow."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from xdsl.ir import Block
from xdsl.rewriter import Rewriter

from ...dialects import tile
from ...passes.analysis.effects import has_effects
from .trace import UnlocatedError, Unrepeatable, builder, current


class Guarded:
    """An iterator that refuses to advance in a region which began after it was made."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source, self._blocks = source, current().blocks

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (blocks := current().blocks) != self._blocks[: len(blocks)]:
            raise Unrepeatable(
                "an iterator cannot advance inside a grid, a run-time loop or a run-time branch that began "
                "after it was made; make a list of its items first"
            )
        return next(self._source)


class Generated(list[Any]):
    """A generator expression. It is run at once, so that a call can see whether it holds tiles."""

    writes = False

    @classmethod
    def of(cls, items: Callable[[], list[Any]]) -> Self:
        with current().inside(block := Block(), blocks=current().blocks):
            generated = cls(items())
        generated.writes = any(has_effects(op) and not isinstance(op, tile.AssertOp) for op in block.walk())
        Rewriter.inline_block(block, builder().point)
        return generated

    def __next__(self) -> Any:
        if not lazily(self):
            raise StopIteration
        return self.pop(0)


def lazily(items: Any) -> Any:
    """Return the items to a consumer that may stop early or interleave other work.

    Refuse them if they write.
    """
    if isinstance(items, Generated) and items.writes:
        raise UnlocatedError(
            "a kernel evaluates a generator expression all at once, which would reorder or add to this "
            "one's writes; write a `for` loop, or a list comprehension"
        )
    return items
