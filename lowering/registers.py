"""Register naming, which takes a kernel out of SSA form with as few `mov`s as possible.

ptxas allocates the real registers and removes most copies itself, but it serialises a wgmma whose
accumulators pass through a `mov` while it is in flight. So copies are coalesced here: the two sides of a copy
(a tied result and its initial value, or a yielded value and the loop's argument) share one name whenever
their lifetimes are disjoint. That is always so for a well-formed chain of accumulators.

Statements are numbered in printing order, and a lifetime is a bit mask whose bit `i` says that the
value is needed just after point `i`. Masks follow the control flow: a value that only the `else`
branch reads is dead in the `then` branch, and one that a loop reads from outside lives throughout it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ..dialects.internals import operands_of, ops_in, parent_of, users_of
from ..dialects.ptx import InstructionOp

PREFIXES = {1: "%p", 16: "%h", 32: "%r", 64: "%rd", 128: "%q"}

Pair = tuple[SSAValue, SSAValue]


def bits_of(value: SSAValue) -> int:
    return value.type.width.data  # pyright: ignore[reportAttributeAccessIssue]


def _span(start: int, stop: int) -> int:
    return (1 << stop) - (1 << start)


class _Lifetimes:
    """Numbers a kernel's program points, and collects the copies that control flow and tied results imply."""

    def __init__(self, body: Block) -> None:
        self.point = 0
        self.entries: dict[Operation | Block, int] = {}  # Where an op's copies run, or a block starts.
        self.exits: dict[Operation | Block, int] = {}  # Where an op's results become available.
        self.extra: dict[SSAValue, int] = {}  # Points at which a value is needed beyond its plain uses.
        self.same: list[Pair] = []
        self.ties: list[Pair] = []
        self.yields: list[Pair] = []
        self.starts: list[Pair] = []
        self._number_block(body)

    def _next(self) -> int:
        self.point += 1
        return self.point

    def _keep(self, values: Iterable[SSAValue], mask: int) -> None:
        for value in values:
            self.extra[value] = self.extra.get(value, 0) | mask

    def _number_block(self, block: Block) -> None:
        self.entries[block] = self._next()
        # A wgmma reads its A registers until a wait retires its group. The last group is not committed yet.
        groups: list[list[tuple[Sequence[SSAValue], int]]] = [[]]
        for op in ops_in(block):
            self.entries[op] = self.exits[op] = self.point = self.point + 1
            if op.regions:
                self._number_regions(op)
            elif isinstance(op, InstructionOp):
                sources = self._number_tied(op) if "tied" in op.properties else operands_of(op)
                if not op.opcode.startswith("wgmma"):
                    continue
                if op.opcode.startswith("wgmma.mma_async"):
                    groups[-1].append((sources, self.point))
                elif op.opcode.startswith("wgmma.commit_group"):
                    groups.append([])
                elif op.opcode.startswith("wgmma.wait_group"):
                    (pending,) = op.parts()[1]
                    assert isinstance(pending, int)
                    while len(groups) > max(pending, 0) + 1:
                        self._retire(groups.pop(0))
        for group in groups:
            self._retire(group)

    def _retire(self, group: list[tuple[Sequence[SSAValue], int]]) -> None:
        for sources, issued in group:
            self._keep(sources, _span(issued, self.point))

    def _number_tied(self, op: InstructionOp) -> list[SSAValue]:
        """The copies into the results come first, so the sources must outlive them."""
        _, sources, guard, into = op.parts()
        registers = [x for x in (*sources, guard) if not isinstance(x, int | str | None)]
        self._keep(registers, 1 << self.point)
        self.ties += [(result, x) for result, x in zip(op.results, into) if not isinstance(x, int | str)]
        self._next()
        return registers

    def _number_regions(self, op: Operation) -> None:
        entry = self.point
        ends: list[tuple[Sequence[SSAValue], int]] = []
        for region in op.regions:
            for block in region.blocks:
                self._number_block(block)
                ends.append((block.last_op.operands if block.last_op else (), self.point))
        self.exits[op] = self._next()
        if isinstance(op, scf.IfOp):
            for yielded, end in ends:
                self._copy(self.yields, op.results, yielded, end)
        elif isinstance(op, scf.ForOp):
            (index, *carried), ((yielded, end),) = op.body.block.args, ends
            self._keep((index, op.ub, op.step), _span(entry, self.point))
            self.same += zip(op.results, carried)
            self._copy(self.starts, carried, op.iter_args, entry)
            self._copy(self.yields, carried, yielded, end)
        elif isinstance(op, scf.WhileOp):
            before, after = op.before_region.block.args, op.after_region.block.args
            ((condition, *forwarded), test), (yielded, end) = ends
            self._keep((condition,), 1 << test)
            self.same += zip(op.results, after)
            self._copy(self.starts, before, op.arguments, entry)
            self._copy(self.yields, after, forwarded, test)
            self._copy(self.yields, before, yielded, end)

    def _copy(
        self, kind: list[Pair], targets: Sequence[SSAValue], sources: Sequence[SSAValue], at: int
    ) -> None:
        self._keep(targets, 1 << at)
        kind += zip(targets, sources)

    def mask(self, value: SSAValue) -> int:
        owner = value.owner
        home = owner if type(owner) is Block else owner.parent
        born = self.exits.get(owner) or self.entries[owner]
        mask = self.extra.get(value, 0) | 1 << born
        for op in set(users_of(value)):
            until = self.entries[op]
            while (block := op.parent) is not home:
                parent = parent_of(op)
                assert block is not None and parent is not None
                if type(parent) is scf.IfOp:
                    mask |= _span(self.entries[block], until)
                else:
                    mask |= _span(self.entries[parent], self.exits[parent])
                op, until = parent, self.entries[parent]
            mask |= _span(born, until)
        return mask


class RegisterNames(dict[SSAValue, str]):
    """The name of each value of one kernel. Names are numbered in the order they are first asked for."""

    def __init__(self, body: Block) -> None:
        self.counts: Counter[int] = Counter()
        self._leaders: dict[SSAValue, SSAValue] = {}
        lifetimes = _Lifetimes(body)
        masks: dict[SSAValue, int] = {}

        def join(first: SSAValue, second: SSAValue, always: bool) -> None:
            first, second = self._leader(first), self._leader(second)
            one, other = (
                masks.get(first) or lifetimes.mask(first),
                masks.get(second) or lifetimes.mask(second),
            )
            if first is not second and (always or not one & other):
                self._leaders[second] = first
                masks[first] = one | other
            else:
                masks[first], masks[second] = one, other

        for pair in lifetimes.same:
            join(*pair, always=True)
        # A copy before a loop is the cheapest to keep, so those are tried last.
        for pair in (*lifetimes.ties, *lifetimes.yields, *lifetimes.starts):
            join(*pair, always=False)

    def _leader(self, value: SSAValue) -> SSAValue:
        leader = value
        while leader in self._leaders:
            leader = self._leaders[leader]
        if leader is not value:
            self._leaders[value] = leader
        return leader

    def fresh(self, bits: int) -> str:
        self.counts[bits] = (number := self.counts[bits]) + 1
        return f"{PREFIXES[bits]}{number}"

    def __missing__(self, value: SSAValue) -> str:
        name = self[self._leader(value)] if value in self._leaders else self.fresh(bits_of(value))
        self[value] = name
        return name
