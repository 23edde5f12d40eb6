"""The candidate schedules of one kernel, and the choice among them.

A candidate is the kernel under one tiling, or the best schedules of the kernels that some rewrite makes of
it. Rewrites cost a launch each, so they are tried only while the best so far is that far above the floor.
"""

from collections.abc import Iterator
from functools import partial
from math import inf

from ....hardware import cost
from ....hardware.architectures import VECTOR_BYTES, Architecture
from ...options import Options
from ..algebra.integers import points
from ..algebra.matmuls import Matmul, matmuls_in
from ..algebra.nodes import Read, Reduce
from ..algebra.rewrite import find
from ..fusion.axes import flattened, merge_axes, share_rows
from ..fusion.rules import matmul_nest_of, outermost_reductions
from ..plan import Kernel, Launch, Part
from . import convolution, flat, gathering, groups, matmul, patches, plain, repacking, splitting, staging
from .duplicates import Duplicates
from .emulation import in_bf16_parts, with_mixed_operands_split
from .floor import floor_of
from .parts import taken_apart
from .plain_cost import refilled_bytes
from .repairs import timed_repair
from .stages import draining_seconds
from .staging import Staged, Temporaries
from .steps import Schedule, Timed
from .vectors import unhidden_bytes, with_a_row
from .workload import Sample, traffic

MAX_REWRITES = 12  # Of one kernel, one after another.
DOUBT = 1.04  # A rewrite has to win by this factor, since the model errs and compiling takes time.
MAX_TEMPORARIES = 1.1  # Over the bytes that a kernel must move.
NEAR = 1.1  # A schedule within this factor of its floor is good enough.
PARTIALS_COST = 4  # Few blocks fold the partial results, so each byte of those counts this many times.
FAR = 2.5  # The same factor, once the search has used up its effort.
EFFORT = 30  # The kernels that are tiled in the search for one schedule, before it turns greedy.
SHORTEST_PIECE, SHORTEST_MATMUL_PIECE = 16, 128
THIN = 16  # A matmul with a shorter side leaves most of its tiles empty.
FEW_ELEMENTS = 2**16  # Storing so few costs little more than a launch.


def plain_launch(
    kernel: Kernel, target: Architecture, sample: Sample, guesses: bool = False
) -> tuple[Launch, float]:
    """The kernel under its best tiling without tensor cores, and the time that it takes."""
    axes, work = sample.workload(kernel)
    choice, seconds = plain.best(work, target, guesses)
    launch = Launch((Part(kernel, plain.tiling_of(kernel, axes, work, choice)),))
    return launch, max(seconds, cost.rates_of(target).launch)


def _has_few_queries(kernel: Kernel) -> bool:
    """Whether it is attention as in decoding, whose few blocks spend their time on dependent steps."""
    nest = matmul_nest_of(merge_axes(kernel)) if len(matmuls_in(kernel.values)) > 1 else None
    return bool(nest and nest.inner and points([nest.rows]) < THIN)


def _is_thin(matmul: Matmul) -> bool:
    """Whether its tiles would be mostly padding."""
    return min(map(points, (matmul.rows, matmul.columns, matmul.node.bound))) < THIN


class Search:
    """Finds schedules for one guess at the `?` extents."""

    def __init__(
        self, target: Architecture, options: Options, temporaries: Temporaries, sample: Sample | None = None
    ) -> None:
        self.target, self.options, self.temporaries = target, options, temporaries
        self.sample, self.rates = sample or Sample(), cost.rates_of(target)
        self.guesses, self._effort = True, 0
        self.pads = True
        """Whether a convolution may copy an image that it could load in place."""
        self._floors: dict[Kernel, float] = {}
        self._best: dict[Kernel, Schedule] = {}
        self._wholes, self._pieces = Duplicates(temporaries), Duplicates(temporaries)
        """These are apart because a program's own kernels get a fuller search than those of rewrites."""
        self.for_all_sizes = Duplicates(temporaries)
        """What `variants.for_any_size` has found."""

    def cautious(self) -> "Search":
        """A search whose schedules are right for any extents, since none takes a `?` axis to fit one tile."""
        search = Search(self.target, self.options, self.temporaries, self.sample)
        search.guesses = False
        return search

    def floor(self, kernel: Kernel) -> float:
        """No schedule of the kernel is quicker than this."""
        if kernel not in self._floors:
            self._floors[kernel] = floor_of(
                [kernel], traffic(kernel, self.sample), self.sample, self.target, self.options.tf32
            )
        return self._floors[kernel]

    def best(self, kernel: Kernel, rewrites: int = MAX_REWRITES) -> Schedule:
        if kernel not in self._best:
            duplicates = self._wholes if rewrites == MAX_REWRITES else self._pieces
            self._best[kernel] = duplicates.schedule(kernel, lambda: self.candidates(kernel, rewrites)[0])
        return self._best[kernel]

    def candidates(self, kernel: Kernel, rewrites: int = MAX_REWRITES) -> list[Schedule]:
        """The quickest first. Past its effort, the search takes the first rewrite that is good enough."""
        kernel = with_mixed_operands_split(kernel, self.target, self.options)
        if rewrites == MAX_REWRITES and (forced := self._as_asked(kernel)):
            return [forced]
        self._effort = 0 if rewrites == MAX_REWRITES else self._effort + 1
        refills = self._refilled_bytes(kernel)
        found = [x._replace(doubt=x.doubt + refills / self.rates.memory) for x in self._tilings(kernel)]
        tilings = len(found)
        margin = bool(matmuls_in(kernel.values)) * 2 * self.rates.launch  # Their model is the coarser.
        margin *= not _has_few_queries(kernel)
        plain_seconds, floor = min(x.seconds for x in found), self.floor(kernel)
        limit = (plain_seconds - margin) / DOUBT
        kinds = (
            (self._split, self._staged) if self._is_mostly_reduction(kernel) else (self._staged, self._split)
        )
        for rewritten in (self._first_tried, *kinds) if rewrites and not kernel.splits else ():
            if limit <= self._enough(floor):
                break
            for staged in rewritten(kernel):
                if schedule := self._in_turn(kernel, staged, limit, rewrites - 1):
                    limit, doubt = min(limit, schedule.seconds), schedule.seconds * (DOUBT - 1) + margin
                    found.append(schedule._replace(doubt=schedule.doubt + doubt))
                    if self._effort > EFFORT and found[-1].seconds < min(plain_seconds, self._enough(floor)):
                        return sorted(found, key=lambda schedule: schedule.seconds)
        gave_up = self._effort > EFFORT and NEAR * floor + self.rates.launch < limit <= self._enough(floor)
        if gave_up and rewrites and len(found) == tilings:  # One more costs little, as it never forks.
            staged = staging.with_reductions_stored(kernel, self.temporaries)
            found += filter(None, [staged and self._in_turn(kernel, staged, limit, 0)])
        return sorted(found, key=lambda schedule: schedule.seconds)

    def _refilled_bytes(self, kernel: Kernel) -> float:
        written = sum(self.sample.points(x.place.axes) for x in kernel.stores)
        if matmuls_in(kernel.values) or written >= sum(self.sample(x.size) for x in kernel.outputs):
            return 0
        return refilled_bytes(self.sample.workload(kernel)[1])

    def _enough(self, floor: float) -> float:
        """The time at which the search stops. It asks for less the longer it has run, so that it ends."""
        spent = self._effort / EFFORT
        return (FAR * spent**2 if spent > 1 else NEAR) * floor + self.rates.launch

    def _tilings(self, kernel: Kernel) -> Iterator[Schedule]:
        found: list[Timed] = []
        if matmuls_in(kernel.values):
            shaped, found = kernel, convolution.tilings(kernel, self.target, self.options, self.sample)
            if not found:
                shaped = kernel if kernel.splits else share_rows(merge_axes(kernel))
                found = list(matmul.tilings(shaped, self.target, self.options))
            if not any(x.seconds < NEAR * self.floor(kernel) for x in found):
                found += gathering.tilings(kernel, self.target, self.options, self.sample)
            yield from (Schedule((timed,)) for timed in found)
            good = any(x.seconds < NEAR * self.floor(kernel) + 2 * self.rates.launch for x in found)
            if good or (found and (self.options.tile or not all(map(_is_thin, matmuls_in(shaped.values))))):
                return
        first = self._plain(kernel if kernel.splits else share_rows(kernel))
        # Without matmul tiles the operands may have to change threads, which the model does not see.
        doubt = bool(found) * (first.seconds / 3 + 2 * self.rates.launch)
        yield Schedule((first,), doubt)
        if is_slow := first.seconds > NEAR * self.floor(kernel) + self.rates.launch:
            yield from (Schedule((x,)) for x in patches.tilings(kernel, self.sample, self.target))
        if (is_slow or self._narrow_bytes(kernel)) and not self.options.merge:  # A stage loads windows.
            yield from (Schedule((x,)) for x in flat.tilings(kernel, self.sample, self.target))
        if tiling := plain.looking_back(kernel, self.sample):
            seconds = plain.seconds_of(kernel, tiling, self.sample, self.target)
            yield Schedule((Timed(Launch((Part(kernel, tiling),)), seconds),))
        if (is_slow or self._narrow_bytes(kernel)) and (merged := flattened(kernel)) != kernel:
            second = self._plain(share_rows(merged))
            widens = self._narrow_bytes(merged) < self._narrow_bytes(kernel)
            yield Schedule((second,), doubt + second.seconds * (DOUBT - 1) * (not widens))

    def _narrow_bytes(self, kernel: Kernel) -> int:
        """What a kernel moves by less than a vector at a time, if that takes longer than a launch."""
        accesses = self.sample.workload(kernel)[1].accesses
        moved = sum(x.footprint for x in accesses if x.vector < VECTOR_BYTES)
        return moved * (moved > self.rates.launch * self.rates.memory)

    def _plain(self, kernel: Kernel) -> Timed:
        launch, seconds = plain_launch(kernel, self.target, self.sample, self.guesses)
        if "TMA" in self.target.features:
            if self.options.merge and (own := draining_seconds(self.sample.workload(kernel)[1], self.target)):
                return Timed(launch, max(self.floor(kernel), own))
            seconds += unhidden_bytes(kernel, self.sample) / self.rates.memory
        return Timed(launch, seconds)

    def _in_turn(self, kernel: Kernel, staged: Staged, limit: float, rewrites: int) -> Schedule | None:
        """None if it cannot beat `limit`, or if its temporaries are too large."""
        stored = sum(self.sample.bytes(x) for own in staged.earlier for x in own.outputs - kernel.outputs)
        if stored > MAX_TEMPORARIES * staged.growth * traffic(kernel, self.sample):
            return None
        kernels, schedules = [*staged.earlier, staged.last], list[Schedule]()
        for position, own in enumerate(kernels):
            if sum(x.seconds for x in schedules) + sum(map(self.floor, kernels[position:])) >= limit:
                return None
            schedules.append(self.best(own, rewrites))
        if staged.repair:
            schedules.append(Schedule((timed_repair(staged.repair, self._plain),)))
        return Schedule.joining(schedules)

    def _is_mostly_reduction(self, kernel: Kernel) -> bool:
        """Whether the reduction that a split would cut runs over one of the kernel's largest reads.

        A reduction that is needed both inside another and outside is better stored first, and so made once.
        So is the first of three that each need the one before, since one split cannot serve them all.
        """
        outer = outermost_reductions(kernel)
        inner = {(x.depth, x.tensors) for x in find(Reduce, kernel.values) if x not in outer}
        if any((x.depth, x.tensors) in inner for x in outer):
            return False
        if any("Reduce" in y.body.kinds for x in outer for y in find(Reduce, [x.body]) if y in outer):
            return False
        axes, reads = splitting.long_axes(kernel, self.sample), find(Read, kernel.values)
        sizes = [(self.sample.points(x.axes), not x.axes.isdisjoint(axes)) for x in reads]
        return not matmuls_in(kernel.values) and max(sizes, default=(0, False))[1]

    def _as_asked(self, kernel: Kernel) -> Schedule | None:
        """With `split`, the kernel in at most so many pieces, unless the tile level is to split it."""
        if (pieces := self.options.split or 1) == 1:
            return None
        if matmul.splits_itself(share_rows(shaped := merge_axes(kernel)), self.target, self.options):
            return None
        terms = self.sample.points(splitting.long_axes(shaped, self.sample))
        length = 1 << (-(-terms // pieces) - 1).bit_length()
        staged = splitting.split(shaped, length, self.sample, self.temporaries)
        return staged and Schedule.joining(self.best(x, 1) for x in (*staged.earlier, staged.last))

    def _staged(self, kernel: Kernel) -> Iterator[Staged]:
        yield from gathering.with_the_weight_packed(
            kernel, self.temporaries, self.target, self.options, self.sample
        )
        yield from groups.with_groups_joined(kernel, self.temporaries, self.target, self.options)
        yield from repacking.repacked(
            kernel, self.temporaries, self.target, self.options, self.sample, self.pads
        )
        if emulated := in_bf16_parts(kernel, self.temporaries, self.target, self.options):
            yield emulated
        yield from patches.in_strips(kernel, self.temporaries)
        rewrites = (
            staging.with_operands_stored,
            staging.with_reductions_stored,
            staging.with_shared_values_stored,
            patches.with_tables_transposed,
        )
        yield from filter(None, (rewrite(kernel, self.temporaries) for rewrite in rewrites))
        yield from taken_apart(kernel)

    def _first_tried(self, kernel: Kernel) -> Iterator[Staged]:
        """The rewrites that are best made before any split."""
        rewrites = (
            partial(with_a_row, exact=self.options.exact),
            staging.with_gathers_stored,
            staging.with_row_totals_stored,
        )
        return filter(None, (rewrite(kernel, self.temporaries) for rewrite in rewrites))

    def _split(self, kernel: Kernel) -> list[Staged]:
        """The most promising lengths of piece. The tile level splits the K of a lone matmul by itself."""
        shaped = merge_axes(kernel) if matmuls_in(kernel.values) else flattened(kernel)
        if self.options.split or matmul.splits_itself(share_rows(shaped), self.target, self.options):
            return []
        if convolution.convolutions_in(kernel, self.target, self.options):
            return []
        earlier: list[Kernel] = []
        stored = _has_few_queries(shaped) and staging.with_operands_stored(shaped, self.temporaries)
        if stored and all(self.sample.points(x.axes) <= FEW_ELEMENTS for x in stored.earlier):
            earlier, shaped = stored[:2]  # Otherwise every piece would compute the queries again.
        shortest = SHORTEST_MATMUL_PIECE if matmuls_in(shaped.values) else SHORTEST_PIECE
        terms = self.sample.points(splitting.long_axes(shaped, self.sample))
        length, found = 1 << max(terms.bit_length() - 3, 0), dict[float, Staged]()
        while length >= shortest and (
            staged := splitting.split(shaped, length, self.sample, self.temporaries)
        ):
            (first,), least = staged.earlier, min(found, default=inf)
            partials = sum(map(self.sample.bytes, first.outputs)) * PARTIALS_COST / self.rates.memory
            found[seconds := self.best(first, 0).seconds + partials + self.floor(staged.last)] = staged
            is_good = seconds < NEAR * self.floor(kernel) + self.rates.launch
            if is_good or (seconds > least / DOUBT and len(found) > 2):
                break
            length //= 2 if self.options.merge else 4  # A stage's pieces should just fill the blocks.
        best = (found[seconds] for seconds in sorted(found)[:2])
        return [staged._replace(earlier=[*earlier, *staged.earlier]) for staged in best]
