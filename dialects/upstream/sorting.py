"""A stable sort by any comparison, written in ops that the rest of the compiler knows.

Short runs are sorted by rank: an element's place is the number of elements in its run that precede it. Then
rounds of merging double the runs' length. Each place of a merged run finds its own element by a binary search
("merge path"), so every step is parallel over all the elements.
"""

import math
from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import i1, i32
from xdsl.ir import SSAValue

from ...hardware.architectures import MAX_EXTENT
from ..builder import Operand, integer_of
from . import tm_tensor
from .expansion import Expansion, Values, replaced

RUN = 256  # Ranking takes this many comparisons for each element. Each doubling saves a round of launches.
FILTERED = 4096  # From this length on, finding the first few elements starts by discarding most of them.

Comparison = Callable[[Expansion, Values, Values], SSAValue]
"""Given two places' elements, one from each array, whether the first must come before the second."""


def sort(
    builder: Expansion,
    arrays: Values,
    axis: int,
    precedes: Comparison,
    count: int | None = None,
    has_ties: bool = True,
) -> Sequence[SSAValue]:
    """The arrays, sorted together along an axis. With a `count`, later places may be missing from the result.

    Elements keep their order if neither precedes the other, and also if each does, as under `<=`. With
    no such ties, half the comparisons can be saved.
    """
    sorter = _Sorter(builder.sizes(arrays[0]), axis, precedes, has_ties)
    length = integer_of(sorter.length)
    if length is not None and length <= 1:
        return arrays
    if length is not None and count and length > max(FILTERED, 16 * count):
        arrays = sorter.candidates(builder, arrays, count, math.isqrt(length // count))
        return sort(builder, arrays, axis, precedes, count, has_ties)
    # Only the first `count` of each run can be among the first `count` of all.
    while length is not None and count and length > RUN >= 2 * count:
        arrays = sorter.in_runs(builder, arrays, RUN, count)
        sorter = _Sorter(builder.sizes(arrays[0]), axis, precedes, has_ties)
        length = integer_of(sorter.length)
    if length is not None and length <= RUN:
        return sorter.in_runs(builder, arrays, length, min(count or length, length))

    def is_unfinished(inner: Expansion, width: SSAValue, *_: SSAValue) -> SSAValue:
        return inner.apply("lt", width, sorter.length)

    def merge(inner: Expansion, width: SSAValue, probes: SSAValue, *runs: SSAValue) -> Values:
        # The limit changes nothing, but tells the scheduler that a search is short.
        probes = inner.apply("min", probes, (length or MAX_EXTENT).bit_length())
        return [inner.mul(width, 2), inner.add(probes, 1), *sorter.merged(inner, runs, width, probes)]

    firsts = [*builder.indices([RUN, RUN.bit_length()]), *sorter.in_runs(builder, arrays, RUN, RUN)]
    return builder.repeat(firsts, is_unfinished, merge)[2:]


def _inverse(builder: Expansion, ranks: SSAValue, axis: int, kept: int) -> SSAValue:
    """For each of the first `kept` ranks along an axis, the position that has it."""
    sizes = builder.sizes(ranks)

    def place(b: Expansion, at: Values) -> SSAValue:
        own, index = b.unflatten(at[0], sizes), b.constant(0)
        for column, each in enumerate(replaced(own, axis, b.cast_index(b.extract(ranks, own)))):
            index = b.select(b.apply("eq", at[1], column), each, index)
        return index

    count = builder.product(sizes)
    positions = builder.generate([count], lambda b, at: b.cast_index(b.unflatten(at[0], sizes)[axis], i32))
    places, unset = (
        builder.generate([count, len(sizes)], place),
        builder.empty(replaced(sizes, axis, kept), i32),
    )
    return builder.value(
        tm_tensor.ScatterOp(positions, places, unset, range(len(sizes)), True, skips_outside=True)
    )


class _Sorter:
    def __init__(self, sizes: Values, axis: int, precedes: Comparison, has_ties: bool) -> None:
        self.sizes, self.axis, self.length = sizes, axis, sizes[axis]
        self.precedes, self.has_ties = precedes, has_ties

    def _is_before(
        self, builder: Expansion, arrays: Values, at: Values, places: Values, if_tied: SSAValue
    ) -> SSAValue:
        """Whether the element at the first place comes before that at the second."""
        a, b = ([builder.extract(x, replaced(at, self.axis, place)) for x in arrays] for place in places)
        forward = self.precedes(builder, a, b)
        if not self.has_ties:
            return forward
        return builder.select(builder.apply("xor", forward, self.precedes(builder, b, a)), forward, if_tied)

    def _taken(
        self, builder: Expansion, arrays: Values, length: Operand, place: Callable[..., SSAValue]
    ) -> list[SSAValue]:
        def taken(array: SSAValue) -> SSAValue:
            return builder.generate(
                replaced(self.sizes, self.axis, length),
                lambda b, at: b.extract(array, replaced(at, self.axis, self._clamped(b, place(b, at)))),
            )

        return [taken(array) for array in arrays]

    def _clamped(self, builder: Expansion, place: SSAValue) -> SSAValue:
        """The same place, in a form that shows that it needs no check of its range."""
        return builder.apply("min", builder.apply("max", place, 0), builder.sub(self.length, 1))

    def candidates(self, builder: Expansion, arrays: Values, count: int, size: int) -> list[SSAValue]:
        """Elements, still in their order, among which are the first `count` of the sorted order.

        Cut a row into groups of `size`. Only the `count` groups whose own first elements come first can hold
        any of those. The elements after the last whole group are kept too.
        """
        axis, groups = self.axis, builder.apply("div", self.length, size)

        def leader(b: Expansion, at: Values) -> SSAValue:
            start, never = b.mul(at[axis], size), b.constant(False, i1)

            def compete(b: Expansion, j: SSAValue, best: Values) -> Values:
                places = b.add(start, j), self._clamped(b, best[0])
                return [b.select(self._is_before(b, arrays, at, places, never), *places)]

            return b.cast_index(b.loop(1, size, 1, [start], compete)[0], i32)

        leaders = builder.generate(replaced(self.sizes, axis, groups), leader)
        firsts = self._taken(builder, arrays, groups, lambda b, at: b.cast_index(b.extract(leaders, at)))

        def precedes(b: Expansion, first: Values, second: Values) -> SSAValue:
            return self.precedes(b, first[:-1], second[:-1])

        *_, best = sort(builder, [*firsts, leaders], axis, precedes, count, self.has_ties)
        chosen = builder.generate(replaced(self.sizes, axis, count), lambda b, at: b.extract(best, at))
        (chosen,) = sort(builder, [chosen], axis, lambda b, x, y: b.apply("lt", x[0], y[0]), has_ties=False)

        def place(b: Expansion, at: Values) -> SSAValue:
            which, within = b.unflatten(at[axis], [count + 1, size])

            def group(b: Expansion) -> SSAValue:
                return b.apply("div", b.cast_index(b.extract(chosen, replaced(at, axis, which))), size)

            return b.add(b.mul(b.choose(b.apply("lt", which, count), group, groups), size), within)

        return self._taken(
            builder, arrays, builder.add(builder.apply("rem", self.length, size), count * size), place
        )

    def in_runs(self, builder: Expansion, arrays: Values, run: int, kept: int) -> list[SSAValue]:
        """The first `kept` elements of each sorted run, one run after another."""
        axis, runs = self.axis, builder.ceil_div(self.length, run)

        def comes_first(b: Expansion, at: Values, j: SSAValue) -> SSAValue:
            start, i = b.mul(at[axis], run), at[axis + 1]
            other, own = b.add(start, j), b.add(start, i)

            row, is_earlier = [*at[:axis], *at[axis + 1 :]], b.apply("lt", j, i)
            exist = b.all_of([b.apply("lt", place, self.length) for place in (other, own)])
            first = b.choose(
                exist, lambda b: self._is_before(b, arrays, row, (other, own), is_earlier), is_earlier
            )
            return b.select(first, b.constant(1, i32), b.constant(0, i32))

        ranks = builder.sum(replaced(self.sizes, axis, runs, run), run, comes_first)

        order = _inverse(builder, ranks, axis + 1, kept)

        def place(b: Expansion, at: Values) -> SSAValue:
            which, rank = b.unflatten(at[axis], [runs, kept])
            return b.add(b.mul(which, run), b.cast_index(b.extract(order, replaced(at, axis, which, rank))))

        length = self.length
        if kept < run:
            whole, rest = (builder.apply(function, length, run) for function in ("div", "rem"))
            length = builder.add(builder.mul(whole, kept), builder.apply("min", rest, kept))
        return self._taken(builder, arrays, length, place)

    def merged(self, builder: Expansion, arrays: Values, width: SSAValue, probes: SSAValue) -> list[SSAValue]:
        """Merge each pair of sorted runs of `width` elements. A search needs `probes` steps."""

        def source(b: Expansion, at: Values) -> SSAValue:
            here = at[self.axis]
            start = b.sub(here, b.apply("rem", here, b.mul(width, 2)))
            middle = b.apply("min", b.add(start, width), self.length)
            end = b.apply("min", b.add(middle, width), self.length)
            # If the left run's next element is at `left`, the right run's is at `both - left`.
            both = b.add(here, middle)

            def overtakes(b: Expansion, right: SSAValue, left: SSAValue) -> SSAValue:
                places = [self._clamped(b, place) for place in (right, left)]
                return self._is_before(b, arrays, at, places, b.constant(False, i1))

            def probe(b: Expansion, _: SSAValue, span: Values) -> Values:
                low, high = span
                left = b.apply("div", b.add(low, high), 2)
                too_far = b.apply(
                    "or", b.apply("ge", low, high), overtakes(b, b.sub(b.sub(both, left), 1), left)
                )
                return b.select(too_far, low, b.add(left, 1)), b.select(too_far, left, high)

            span = b.apply("max", start, b.sub(both, end)), b.apply("min", here, middle)
            left, _ = b.loop(0, probes, 1, span, probe)
            right = b.sub(both, left)
            wins = b.apply("and", b.apply("lt", right, end), overtakes(b, right, left))
            return b.cast_index(b.select(b.apply("or", b.apply("ge", left, middle), wins), right, left), i32)

        sources = builder.generate(self.sizes, source)
        return self._taken(builder, arrays, self.length, lambda b, at: b.cast_index(b.extract(sources, at)))
