"""The four levels of IR, and the attributes that hold a module's settings."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, repeat
from typing import Literal, get_args

from xdsl.dialects.builtin import DenseArrayBase, ModuleOp, StringAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from ..hardware.architectures import DEFAULT_ARCHITECTURE, MAX_EXTENT, Architecture, architecture
from .internals import top_of, walk
from .location import refuse
from .tile import ViewType

Level = Literal["graph", "tile", "async", "ptx"]
LEVELS: tuple[Level, ...] = get_args(Level)

ARCH = "warploom.arch"  # The module's target, once one is chosen.
EXACT = "warploom.exact"  # Present with `exact=True`, which forbids the fast-math rewrites.
TF32 = "warploom.tf32"  # Present when f32 matmuls drop the low 13 bits of their operands.
ROUNDS = "warploom.round_to_tf32"  # On an `arith.mulf` whose operands tensor cores may round to tf32.
# Present when, as in Triton, f32 division may be off by 2 units and `exp2` may flush a subnormal to 0.
APPROXIMATE = "warploom.approximate"
# Present when the kernels were tuned for as many resident blocks as ptxas makes room for by itself.
MANY_BLOCKS = "warploom.many_blocks"
# Present when, as in Triton, a GPU does not check the indices of gathers, scatters and atomics.
UNCHECKED = "warploom.unchecked"
BY_WARP = "warploom.by_warp"  # Present when matmuls use `mma.sync` on any target, as suits very small tiles.
MERGE = "warploom.merge"  # Present from when the scheduler chooses to merge the kernels until that is done.
_ASYNCHRONOUS = ("TMA", "wgmma", "sparse wgmma", "coarse fp8 accumulation", "tcgen05", "block-scaled MMA")
LIKELY = "warploom.likely_extents"  # On a graph's function: the likely value of each `?` in its arguments.
STAGE = "loops.stage"  # Marks a function that is partly lowered from the graph level to tiles.


def uses_loops(op: Operation) -> bool:
    """Whether a module or a function is written in the `loops` dialect."""
    return any(nested.name.startswith("loops.") or STAGE in nested.attributes for nested in walk(op))


def likely_extents(function: FuncOp) -> Iterator[int | None]:
    """An endless sequence, with None for each `?` that has no likely value. Only speed depends on these."""
    given = function.attributes.get(LIKELY)
    if given is not None and not (isinstance(given, DenseArrayBase) and given.elt_type == i64):
        raise refuse(function, f"{LIKELY} is {given}; give an `array<i64: ...>` with a number for each `?`")
    values = given.get_values() if given is not None else ()
    return chain((int(x) if 0 < x <= MAX_EXTENT else None for x in values), repeat(None))


def level_of(module: ModuleOp) -> Level:
    """The lowest level that any of the module's ops belongs to. `loops` is part of the graph level."""
    names = {op.name for op in walk(module)}
    dialects = {name.partition(".")[0] for name in names}
    if "ptx" in dialects:
        return "ptx"
    if "host.launch" in names:
        return "async"
    signatures = (op.function_type for op in module.ops if isinstance(op, FuncOp))
    has_views = any(isinstance(type, ViewType) for signature in signatures for type in signature.inputs)
    return "tile" if (has_views or dialects & {"tile", "host"}) and not uses_loops(module) else "graph"


def entry_of(module: ModuleOp, name: str | None = None) -> FuncOp:
    """The function to run: the one named, or else the only public one."""
    functions = {
        op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp) and not op.is_declaration
    }
    public = [key for key, op in functions.items() if op.sym_visibility != StringAttr("private")]
    if name is None and len(public) == 1:
        return functions[public[0]]
    if name in functions:
        return functions[name]
    if not public and any(isinstance(op, ModuleOp) for op in module.ops):
        raise refuse(
            module, "the functions are in nested modules; give just one module, at the top of the file"
        )
    if not public:
        raise refuse(module, "the module has no public function to run; add a func.func with a body")
    problem = "several public functions" if name is None else f"no function named {name!r}"
    raise refuse(module, f"the module has {problem}; choose an entry from {', '.join(public)}")


def architecture_of(op: Operation) -> Architecture:
    """The target of the module around `op`."""
    top = top_of(op)
    settings = top.attributes if isinstance(top, Operation) else {}
    name = settings.get(ARCH)
    target = architecture(name.data if isinstance(name, StringAttr) else DEFAULT_ARCHITECTURE)
    return _by_warp(target) if BY_WARP in settings else target


@cache
def _by_warp(target: Architecture) -> Architecture:
    """The target without its asynchronous MMAs, and without the TMA that feeds them."""
    return replace(target, features=frozenset(x for x in target.features if x not in _ASYNCHRONOUS))


def _module_has(op: Operation, attribute: str) -> bool:
    top = top_of(op)
    return isinstance(top, Operation) and attribute in top.attributes


def has_small_mmas(op: Operation) -> bool:
    return _module_has(op, BY_WARP)


def is_approximate(op: Operation) -> bool:
    return _module_has(op, APPROXIMATE)


def checks_indices(op: Operation) -> bool:
    return not _module_has(op, UNCHECKED)


def wants_many_blocks(op: Operation) -> bool:
    return _module_has(op, MANY_BLOCKS)


def is_exact(op: Operation) -> bool:
    return _module_has(op, EXACT)


def allows_tf32(op: Operation) -> bool:
    """Whether a matmul may use tf32, by its own flag or its module's. For any other op, the module's."""
    return "tf32" in op.properties or _module_has(op, TF32)
