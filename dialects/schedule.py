"""The `schedule` dialect: the decisions that one tile or async pass records for a later one.

The dialect has no ops. An op holds at most one of its attributes, under the key `schedule`. Each parameter is
optional, and the last pass that reads one removes it.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Data, Dialect, Operation
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from .definition import Number, require
from .location import refuse

KEY = "schedule"
REMARKS = "warploom.remarks"  # On a launch: the fast paths that it could not take and why, one on each line.

T = TypeVar("T", bool, int, str)
_KINDS = {bool: "no value", int: "a positive whole number", str: "a string"}


class ScheduleField(Generic[T]):
    """One parameter of a schedule attribute. Passes read and write it through the op that holds it."""

    def __init__(self, kind: type[T], *ops: str) -> None:
        self.kind, self.ops = kind, ops

    def __set_name__(self, owner: "type[ScheduleAttr]", name: str) -> None:
        self.owner, self.name = owner, name
        owner.PARAMETERS = {**owner.PARAMETERS, name: self}

    def _all_on(self, op: Operation) -> dict[str, Any]:
        attribute = op.attributes.get(KEY)
        return dict(attribute.data) if isinstance(attribute, self.owner) else {}

    def get(self, op: Operation) -> T | None:
        return self._all_on(op).get(self.name)

    def is_set(self, op: Operation) -> bool:
        return KEY in op.attributes and self.name in self._all_on(op)

    def set(self, op: Operation, value: T | bool = True) -> None:
        op.attributes[KEY] = self.owner.of({**self._all_on(op), self.name: value})

    def pop(self, op: Operation) -> T | None:
        """Remove the parameter from `op`, and return the value that it had."""
        values = self._all_on(op)
        if (value := values.pop(self.name, None)) is not None:
            op.attributes[KEY] = self.owner.of(values)
            if not values:
                del op.attributes[KEY]
        return value


class ScheduleAttr(Data[tuple[tuple[str, int | str], ...]]):
    """A set of parameters, written `<flag, name = value>`."""

    PARAMETERS: ClassVar[dict[str, ScheduleField[Any]]] = {}

    @classmethod
    def of(cls, values: Mapping[str, int | str]) -> Self:
        return cls(tuple(sorted(values.items())))

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[tuple[str, int | str], ...]:
        values: dict[str, int | str] = {}

        def parse_one() -> None:
            if (name := parser.parse_identifier()) in values:
                parser.raise_error(f"`{name}` is given twice; remove one")
            if parser.parse_optional_punctuation("=") is None:
                values[name] = True
            elif (text := parser.parse_optional_str_literal()) is not None:
                values[name] = text
            else:
                values[name] = parser.parse_integer(allow_boolean=False)

        parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_one)
        return tuple(sorted(values.items()))

    def print_parameter(self, printer: Printer) -> None:
        def print_one(item: tuple[str, int | str]) -> None:
            name, value = item
            printer.print_string(name if value is True else f"{name} = ")
            if isinstance(value, str):
                printer.print_string_literal(value)
            elif value is not True:
                printer.print_int(value)

        with printer.in_angle_brackets():
            printer.print_list(self.data, print_one)

    def verify(self) -> None:
        for name, value in self.data:
            choices = ", ".join(self.PARAMETERS)
            require(name in self.PARAMETERS, f"#{self.name} has no parameter `{name}`; choose from {choices}")
            kind = self.PARAMETERS[name].kind
            valid = type(value) is kind and (isinstance(value, str) or value > 0)
            require(valid, f"`{name}` of #{self.name} takes {_KINDS[kind]}")

    def verify_on(self, op: Operation) -> None:
        """Check that the attribute suits the op that holds it."""
        require(op.attributes.get(KEY) is self, f"must hold #{self.name} under the key `{KEY}`")
        for name, _ in self.data:
            ops = self.PARAMETERS[name].ops
            require(op.name in ops, f"cannot hold `{name}` of #{self.name}; it belongs on {' or '.join(ops)}")


@irdl_attr_definition
class LaunchSchedule(ScheduleAttr):
    """How a `host.launch` is to be completed.

    - `managed`: the launch came from a `tile.grid`, so the compiler inserts its synchronisation. Without it,
      the author does. `tile-persist` sets it, and `async-insert-fences` removes it.
    - `split_axis`: all the blocks of a cluster run the same work tile, and divide the axis of this extent
      among them. `tile-persist` sets it for `tile-split-rows`.
    - `ping_pong`: the consumer role is to be doubled, and the two copies take alternate work tiles.
      `tile-persist` sets it for `async-alternate`.
    - `dynamic_tiles`: the clusters may claim work tiles at run time, instead of taking them round-robin.
      `tile-persist` sets it for `async-claim-points`.
    - `ordered`: the launch came from an `ordered` grid, so its blocks take every work tile by ticket, and all
      its loads share one ring buffer. `tile-persist` sets it, and `async-claim-points` removes it.
    - `pooled`: the loads are too many for a ring buffer each, so those that are used in turn share one.
      `async-schedule` sets it for `async-insert-channels`.
    - `mma_role`: the matmuls get a role of their own, and their accumulators get a channel in tensor memory.
      `async-schedule` sets it for `async-offload-products`.
    - `paired`: each MMA spans a pair of blocks. `async-schedule` sets it for `async-lower-channels`.
    - `loads_early`: the grid had this flag. `tile-persist` sets it for `async-load-early`.

    For example:

        #schedule.launch<managed, split_axis = 65536>
    """

    name = "schedule.launch"
    managed = ScheduleField(bool, "host.launch")
    split_axis = ScheduleField(int, "host.launch")
    ping_pong = ScheduleField(bool, "host.launch")
    dynamic_tiles = ScheduleField(bool, "host.launch")
    ordered = ScheduleField(bool, "host.launch")
    pooled = ScheduleField(bool, "host.launch")
    mma_role = ScheduleField(bool, "host.launch")
    paired = ScheduleField(bool, "host.launch")
    loads_early = ScheduleField(bool, "host.launch")

    def verify_on(self, op: Operation) -> None:
        super().verify_on(op)
        if self.split_axis.is_set(op) or self.paired.is_set(op):
            require(
                op.properties.get("cluster", Number(1)) != Number(1),
                "shares work within a cluster (`split_axis` or `paired`), but has none; give it a cluster",
            )


@irdl_attr_definition
class LoopSchedule(ScheduleAttr):
    """What is known about a loop.

    - `work_tiles`: the loop runs over a grid's work tiles, so no iteration accesses global memory that
      another writes. `tile-persist` sets it, and `async-insert-fences` removes it.
    - `ping_pong`: in each iteration, the warpgroups take turns to issue their MMAs. `async-schedule` sets it
      for `async-pipeline`.
    - `spins`: the loop may repeat until another block has written something. `tile-order-atomics` sets it,
      and it stays until the lowering to PTX.

    For example:

        #schedule.loop<work_tiles>
    """

    name = "schedule.loop"
    work_tiles = ScheduleField(bool, "scf.for", "scf.while")
    ping_pong = ScheduleField(bool, "scf.for")
    spins = ScheduleField(bool, "scf.while")


@irdl_attr_definition
class CopySchedule(ScheduleAttr):
    """How a copy to shared memory runs ahead of the ops that read its tile.

    - `channel` and `stages`: the name of the channel that will carry the tile, and its number of stages.
      `async-schedule` sets both for `async-insert-channels`.
    - `paired`: each block of a pair holds one half of the tile.

    For example:

        #schedule.copy<channel = "ring0", stages = 4>
    """

    name = "schedule.copy"
    channel = ScheduleField(str, "tile.fetch")
    stages = ScheduleField(int, "tile.fetch")
    paired = ScheduleField(bool, "tile.fetch")

    def verify_on(self, op: Operation) -> None:
        super().verify_on(op)
        require(
            self.channel.is_set(op) == self.stages.is_set(op),
            "has only one of `channel` and `stages` in its schedule; give both or neither",
        )


@irdl_attr_definition
class OverlapSchedule(ScheduleAttr):
    """How an op in the body of an `scf.for` overlaps the next iteration. `async-schedule` decides it.

    - `pipelined`: the matmul or the release is software-pipelined, so it runs one iteration after the ops
      before it. `async-pipeline` carries this out.
    - `in_flight`: the matmul stays in flight into the next iteration, and holds its operands' stages until
      then. `async-insert-channels` therefore marks their release as `pipelined`.

    For example:

        #schedule.overlap<pipelined>
    """

    name = "schedule.overlap"
    pipelined = ScheduleField(bool, "tile.matmul", "channel.release")
    in_flight = ScheduleField(bool, "tile.matmul")

    def verify_on(self, op: Operation) -> None:
        super().verify_on(op)
        loop = op.parent_op()
        require(loop and loop.name == "scf.for", f"must be directly in an scf.for to hold #{self.name}")
        require(len(self.data) < 2, "cannot be both `pipelined` and `in_flight`; choose one")


def verify_schedule(op: Operation) -> None:
    for attribute in op.attributes.values():
        if isinstance(attribute, ScheduleAttr):
            attribute.verify_on(op)


def add_remark(launch: Operation, text: str) -> None:
    """Record, once, a fast path that the launch could not take."""
    earlier = launch.attributes.get(REMARKS)
    lines = earlier.data.split("\n") if isinstance(earlier, StringAttr) else []
    launch.attributes[REMARKS] = StringAttr("\n".join(dict.fromkeys([*lines, text])))


# Stored IR may spell each parameter as an attribute of its own, under one of these keys.
_PLAIN_SPELLINGS: dict[str, list[ScheduleField[Any]]] = {
    "managed": [LaunchSchedule.managed],
    "split": [LaunchSchedule.split_axis],
    "teams": [LaunchSchedule.ping_pong],
    "claims": [LaunchSchedule.dynamic_tiles],
    "offloaded": [LaunchSchedule.mma_role],
    "paired": [LaunchSchedule.paired, CopySchedule.paired],
    "independent": [LoopSchedule.work_tiles],
    "turns": [LoopSchedule.ping_pong],
    "channel": [CopySchedule.channel],
    "depth": [CopySchedule.stages],
    "late": [OverlapSchedule.pipelined],
    "lingers": [OverlapSchedule.in_flight],
}


def upgrade_spellings(module: Operation) -> None:
    """Turn the plain attributes of stored IR, such as `{managed, teams}`, into this dialect's."""
    for op in module.walk():
        for key, value in list(op.attributes.items()):
            parameter = next((x for x in _PLAIN_SPELLINGS.get(key, ()) if op.name in x.ops), None)
            if parameter is None:
                continue
            del op.attributes[key]
            try:
                parameter.set(op, value.data if isinstance(value, Number | StringAttr) else True)
            except VerifyException as error:
                raise refuse(op, f"{op.name}: `{key}` is {value}, but {error}") from None


Schedule = Dialect("schedule", [], [LaunchSchedule, LoopSchedule, CopySchedule, OverlapSchedule])
