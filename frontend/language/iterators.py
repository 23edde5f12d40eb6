"""Iterators in a kernel. They advance while it is translated, so they cannot follow run-time control flow."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from xdsl.ir import Block
from xdsl.rewriter import Rewriter

from ...dialects import tile
from ...passes.analysis.effects import has_effects
from .trace import UnlocatedError, Unrepeatable, builder, current


class Guarded:
    """An iterator that refuses to advance in a region which began after it was made."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source, self.blocks = source, current().blocks

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (blocks := current().blocks) != self.blocks[: len(blocks)]:
            raise Unrepeatable(
                "an iterator cannot advance inside a grid, a run-time loop or a run-time branch that began "
                "after it was made; make a list of its items first"
            )
        return next(self._source)


def eagerly(items: Iterable[Any], may_have_stopped: Callable[[], bool]) -> Iterator[Any]:
    """Yield items to a consumer that takes them all here, although at run time it may stop early.

    That is refused if making such an item writes memory.
    """
    source, end = iter(items), object()
    while True:
        with current().inside(block := Block(), blocks=current().blocks):
            item = next(source, end)
        if may_have_stopped() and any(
            has_effects(x) and not isinstance(x, tile.AssertOp) for x in block.walk()
        ):
            raise UnlocatedError(
                "a kernel takes all of an iterator's items, even after a run-time value would have stopped "
                "Python, and this one writes memory; write a `for` loop that does the writing in its body"
            )
        Rewriter.inline_block(block, builder().point)
        if item is end:
            return
        yield item
