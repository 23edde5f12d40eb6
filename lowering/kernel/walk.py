"""The state of the one forward walk that lowers a kernel."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from ...dialects import tile
from ...dialects.internals import ops_in, users_of
from ...dialects.location import refuse, where
from ...dialects.ptx.instructions import SHARED_ALIGNMENT, SHARED_MEMORY
from ...hardware.architectures import LANES, VECTOR_BYTES, Architecture
from ...hardware.layout import replicated
from ..emitter import Emitter, Word
from ..numbers.elements import Element, as_int, as_word
from ..numbers.integers import Int
from .threads import ALL_LANES, ThreadElements, Threads
from .values import Lowered, LoweredView, ThreadTile

Rules = Mapping[type[Operation], Callable[["KernelWalk", Any], None]]
"""How to lower each kind of op. The entry for `Operation` is the default."""

HARDWARE_BARRIERS = 16

SHARED_ADDRESSES = 2**30  # In a cluster, a block's own addresses carry its rank from bit 24.
_MAX_DEPTH = 32  # The longest chain of unevaluated tiles. Each link takes a few Python stack frames.
_SETTLED_TOGETHER = 4  # The most elements that share a register.


class KernelWalk:
    def __init__(
        self,
        rules: Rules,
        target: Architecture,
        warps: int,
        *,
        exact: bool = False,
        watchdog: bool = False,
        trap: bool = True,
    ) -> None:
        self.rules, self.target, self.exact, self.watchdog = rules, target, exact, watchdog
        self.trap = trap
        self.emit = emit = Emitter(target.features)
        self.values: dict[SSAValue, Lowered] = {}
        self.messages: list[str] = []
        self.ping_pong_barriers: dict[Operation, int] = {}
        self.oversubscribed: Word = 0
        """Whether the launch may have more work than is resident at once, so that its waits need a timeout.
        """
        self.loaded: dict[Hashable, Sequence[Word]] = {}
        """The vectors that padded gathers have loaded in the current block."""
        self._barriers = 1
        self._pending: list[tuple[SSAValue, ThreadTile]] = []
        self._lowered: set[Operation] = set()

        thread = Int.within(emit, emit("mov.u32", "%tid.x"), 0, warps * LANES - 1)
        warp = emit("shfl.sync.idx.b32", (thread >> 5).word(32), 0, LANES - 1, ALL_LANES)
        self.threads = Threads(emit, warps * LANES, thread, Int.within(emit, warp, 0, warps - 1), barrier=0)
        self.shared = Int.within(emit, emit("mov.u32", SHARED_MEMORY), 0, SHARED_ADDRESSES, SHARED_ALIGNMENT)
        self.error_word = emit("ld.param.b64", "error")  # It is named once the other parameters are counted.

    def lower(self, ops: Iterable[Operation]) -> None:
        outer, self.loaded = self.loaded, {}
        for op in ops:
            self.emit.location = op.location
            self.rules.get(type(op), self.rules[Operation])(self, op)
            self._lowered.add(op)
        self.loaded = outer

    def lower_block(self, block: Block) -> Sequence[SSAValue]:
        """Lower a region's block, and return the operands of its terminator."""
        ops = ops_in(block)
        terminator = ops.pop() if ops and ops[-1].has_trait(IsTerminator) else None
        self.lower(ops)
        self.settle()
        return terminator.operands if terminator else ()

    # Values.

    def number(self, value: int) -> Int:
        return Int(self.emit, None, value)

    def tile(self, value: SSAValue) -> ThreadTile:
        lowered = self.values[value]
        assert isinstance(lowered, ThreadTile)
        return lowered

    def view(self, value: SSAValue) -> LoweredView:
        lowered = self.values[value]
        assert isinstance(lowered, LoweredView)
        return lowered

    def place(self, value: SSAValue) -> Int:
        lowered = self.values[value]
        assert isinstance(lowered, Int)
        return lowered

    def integer(self, value: SSAValue) -> Int:
        return as_int(self.tile(value)[0])

    def predicate(self, value: SSAValue) -> Word:
        return as_word(self.tile(value)[0])

    def tile_address(self, value: SSAValue) -> Int:
        return self.shared + self.place(value) * VECTOR_BYTES

    def holding(self, value: SSAValue) -> ThreadElements:
        """This thread's part of a register tile or a scalar."""
        shape, warps = tile.shape_of(value.type), -(-self.threads.count // LANES)
        return ThreadElements(self.threads, tile.layout_of(value) if shape else replicated((), warps), shape)

    def define(self, value: SSAValue, elements: Sequence[Element]) -> None:
        self.values[value] = ThreadTile(self.emit, tile.dtype_of(value.type), list(elements))

    def defer(
        self, value: SSAValue, compute: Callable[[int], Element], inputs: Sequence[ThreadTile] = ()
    ) -> None:
        """Define a tile lazily, by a function that computes its elements from `inputs`. A scalar is eager."""
        if not isinstance(value.type, tile.RegType):
            return self.define(value, [compute(0)])
        lazy = ThreadTile(
            self.emit, tile.dtype_of(value.type), [None] * tile.layout_of(value).elements, compute
        )
        lazy.depth = 1 + max([x.depth for x in inputs], default=0)
        self.values[value] = lazy
        self._pending.append((value, lazy))
        if lazy.depth > _MAX_DEPTH:
            lazy.settle(0, len(lazy))

    def settle(self) -> None:
        """Compute every deferred tile that a later op needs.

        Call this before a region, because a value that is first computed inside one is not available after
        it. Also call it before MMAs and barriers, so that the arithmetic stays where the schedule has placed
        it.
        """
        needed = [x for value, x in self._pending if not self._lowered.issuperset(users_of(value))]
        self._pending = []
        for start in range(0, max(map(len, needed), default=0), _SETTLED_TOGETHER):
            for lazy in needed:
                lazy.settle(start, start + _SETTLED_TOGETHER)

    # Resources.

    def new_barriers(self, op: Operation, count: int) -> int:
        """The first of `count` hardware barriers that nothing else uses."""
        self._barriers += count
        if self._barriers > HARDWARE_BARRIERS:
            raise refuse(
                op, f"the roles and their ping-pong need over {HARDWARE_BARRIERS} barriers; use fewer roles"
            )
        return self._barriers - count

    def error_code(self, op: Operation, text: str) -> int:
        """What to store in the error word to report `text`."""
        if (message := f"{where(op)}: {text}") not in self.messages:
            self.messages.append(message)
        return self.messages.index(message) + 1

    def report(self, op: Operation, text: str, failed: Word) -> None:
        """Store the code of a failed check, and by default trap, which ends the launch and the CUDA context.

        A call of `__assertfail` would print a message too, but makes ptxas serialise every wgmma.
        """
        if failed == 0:
            return
        emit, code = self.emit, self.emit.register(self.error_code(op, text), 32)

        def stop() -> None:
            emit.do("st.global.b32", self.error_word, 0, code)
            emit.do("fence.sc.sys")  # This lets the host see the code.
            emit.do("trap")

        if self.trap:
            emit.branch(failed, stop)
        else:
            emit.do("st.global.b32", self.error_word, 0, code, guard=failed)
