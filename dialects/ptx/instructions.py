"""The table of PTX instructions: each opcode that may be printed, with its operands and its side effects.

The verifier, the printer and the emitter all read this table, and a test checks the simulator against it. A
row's signature lists the results, then `=`, then the sources, with one letter for each operand slot:

    p  predicate       h  16 bits       r  32 bits       l  64 bits       f  f32       d  f64
    q  128 bits        n  a literal integer    s  a name: a special register, a parameter or `smem`

A small letter takes a register or a literal, a capital only a register. `{...}` is a vector,
`[R+n]` an address, `[L,{...}]` a tensor map with coordinates, and `_` a result that is thrown away.
So `{RRRR} = [L+n]` is printed as `ld.global.v4.b32 {%r1, %r2, %r3, %r4}, [%l1+16]`.

The instructions are described at https://docs.nvidia.com/cuda/parallel-thread-execution/.
"""

import re
from enum import Enum, auto
from functools import cache
from itertools import product
from typing import NamedTuple


class Effect(Enum):
    PURE = auto()  # It depends only on its sources, so it may be deduplicated, or dropped if unused.
    READ = auto()  # It depends on memory, time or other lanes, so it may only be dropped if unused.
    WRITE = auto()  # It may be neither dropped nor moved.


class Instruction(NamedTuple):
    """One operand list of one opcode. The formats are PTX syntax with `{}` for each slot."""

    opcode: str
    effect: Effect
    results: str
    sources: str
    results_format: str
    sources_format: str


SLOT_BITS = {"p": 1, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64, "q": 128}

SPECIAL_REGISTERS = (
    "%tid.x",
    "%ctaid.x",
    "%nctaid.x",
    "%clusterid.x",
    "%nclusterid.x",
    "%cluster_ctarank",
    "%cluster_nctarank",
    "%clock64",
)
SHARED_MEMORY = "smem"
SHARED_ALIGNMENT = 1024  # The alignment of `smem`, which is the period of the 128-byte swizzle.

# The K of one wgmma for each pair of operand types: 32 bytes of either operand.
WGMMA_K = {
    ("f16", "f16"): 16,
    ("bf16", "bf16"): 16,
    ("tf32", "tf32"): 8,
    **dict.fromkeys(product(("e4m3", "e5m2"), repeat=2), 32),
    ("s8", "s8"): 32,
    ("u8", "u8"): 32,
}

ROWS: dict[str, list[tuple[str, Effect]]] = {}
"""Each opcode's signatures. A few have several, which differ in their number of slots."""


def _add(effect: Effect, signature: str, *patterns: str) -> None:
    """Add a row for every spelling of the patterns, in which `(a|b)` is a choice."""
    for pattern in patterns:
        choices = (part.split("|") for part in re.split(r"[()]", pattern))
        for parts in product(*choices):
            ROWS.setdefault("".join(parts), []).append((signature, effect))


def _add_integer_arithmetic() -> None:
    pure = Effect.PURE
    for bits, x in ((32, "r"), (64, "l")):
        result = x.upper()
        _add(pure, f"{result} = {x}", f"(neg|abs).s{bits}", f"(not|mov).b{bits}")
        _add(pure, f"{result} = {x} {x}", f"(add|sub|mul.lo).s{bits}", f"(and|or|xor).b{bits}")
        _add(pure, f"{result} = {x} {x}", f"(mul.hi|div|rem|min|max).(s|u){bits}")
        _add(pure, f"{result} = {x} {x} {x}", f"mad.lo.s{bits}")
        _add(pure, f"{result} = {x} r", f"shl.b{bits}", f"shr.(s|u){bits}")
        _add(pure, f"{result} = {x} {x} P", f"selp.b{bits}")
        _add(pure, f"R = {x}", f"(clz|popc).b{bits}")
        _add(pure, f"P = {x} {x}", f"setp.(eq|ne).s{bits}", f"setp.(lt|le|gt|ge).(s|u){bits}")
    _add(pure, "L = r r", "mul.wide.(s|u)32")
    _add(pure, "L = r r l", "mad.wide.(s|u)32")
    _add(pure, "R = r n n", "bfe.(s|u)32")
    _add(pure, "R = r r n", "prmt.b32")
    _add(pure, "R = r r r n", "lop3.b32")
    _add(pure, "P = P P", "(and|or|xor).pred")
    _add(pure, "P = P", "not.pred")
    _add(pure, "P = p", "mov.pred")


def _add_float_arithmetic() -> None:
    pure = Effect.PURE
    for name, x in (("f32", "f"), ("f64", "d")):
        result = x.upper()
        _add(
            pure,
            f"{result} = {x}",
            f"(neg|abs|rcp.rn|sqrt.rn).{name}",
            f"cvt.(rni|rzi|rmi|rpi).{name}.{name}",
        )
        # Without `.rn`, ptxas may contract a multiply and an add into an fma.
        _add(pure, f"{result} = {x} {x}", f"(add|sub|mul)(|.rn).{name}", f"(div.rn|min|max|copysign).{name}")
        _add(pure, f"{result} = {x} {x} {x}", f"fma.rn.{name}")
        _add(pure, f"P = {x} {x}", f"setp.(eq|neu|lt|le|gt|ge|nan).{name}")
    _add(pure, "F = f", "(ex2|lg2|rcp).approx(|.ftz).f32", "(sqrt|rsqrt).approx.f32")
    _add(pure, "F = f f", "(min|max).NaN.f32", "div.full.f32")
    _add(pure, "R = R R", "(add.rn|sub.rn|mul.rn|min|max|min.NaN|max.NaN).(f16x2|bf16x2)")
    _add(pure, "R = R R R", "fma.rn.(f16x2|bf16x2)")


def _add_conversions() -> None:
    pure = Effect.PURE
    _add(pure, "R = s", "mov.u32")
    _add(pure, "H = h", "mov.b16")
    _add(pure, "H = R", "cvt.u16.u32")
    _add(pure, "R = {HH}", "mov.b32")
    _add(pure, "{HH} = R", "mov.b32")
    _add(pure, "L = {RR}", "mov.b64")
    _add(pure, "{RR} = L", "mov.b64")
    _add(pure, "L = R", "cvt.s64.s32", "cvt.u64.u32")
    _add(pure, "R = L", "cvt.u32.u64")
    for (real, x), (bits, i) in product((("f32", "F"), ("f64", "D")), ((32, "R"), (64, "L"))):
        _add(pure, f"{x} = {i}", f"cvt.rn.{real}.(s|u){bits}")
        _add(pure, f"{i} = {x}", f"cvt.rzi.(s|u){bits}.{real}")
    _add(pure, "D = F", "cvt.f64.f32")
    _add(pure, "F = D", "cvt.(rn|rz).f32.f64")
    _add(pure, "F = H", "cvt.f32.f16")
    _add(pure, "R = F", "cvt.rna.tf32.f32")
    _add(pure, "R = f f", "cvt.rn.(f16x2|bf16x2).f32")
    _add(pure, "H = f f", "cvt.rn.satfinite.(e4m3x2|e5m2x2).f32")
    _add(pure, "R = H", "cvt.rn.f16x2.(e4m3x2|e5m2x2)")


def _add_memory() -> None:
    read, write = Effect.READ, Effect.WRITE
    _add(Effect.PURE, "R = [s]", "ld.param.(u8|u16|b32)")
    _add(Effect.PURE, "L = [s]", "ld.param.b64")
    _add(Effect.PURE, "L = [L+n]", "ld.param.b64")  # From a table, whose address `mov.u64` gives.
    _add(Effect.PURE, "L = s", "cvta.param.u64")
    widths = {"u8": "R", "u16": "R", "b32": "R", "v2.b32": "{RR}", "v4.b32": "{RRRR}"}
    for (space, a), (width, data) in product((("global", "L"), ("shared(|::cluster)", "R")), widths.items()):
        _add(read, f"{data} = [{a}+n]", f"ld.{space}.{width}")
        _add(write, f"= [{a}+n] {data}", f"st.{space}.{width}")
    _add(write, "= [L+n]", "prefetch.global.L2")
    for count in (1, 2, 4):
        form, data = f"sync.aligned.m8n8.x{count}(|.trans).shared.b16", "{" + "R" * count + "}"
        _add(read, f"{data} = [R+n]", f"ldmatrix.{form}")
        _add(write, f"= [R+n] {data}", f"stmatrix.{form}")


def _add_atomics() -> None:
    write = Effect.WRITE
    red, atom = "red(|.release.gpu).global", "atom(|.acquire.gpu|.release.gpu|.acq_rel.gpu).global"
    for bits, x in ((32, "R"), (64, "L")):
        atomics = (f"add.(u|f){bits}", f"(min|max).(s|u){bits}", f"(and|or|xor).b{bits}")
        _add(write, f"= [L+n] {x}", *(f"{red}.{name}" for name in atomics))
        _add(write, f"{x} = [L+n] {x}", *(f"{atom}.{name}" for name in (*atomics, f"exch.b{bits}")))
        _add(write, f"{x} = [L+n] {x} {x}", f"{atom}.cas.b{bits}")
    _add(write, "= [R+n] r", "red.shared.add.u32")
    _add(write, "= [L+n] H", f"{red}.add.noftz.(f16|bf16)")
    _add(write, "H = [L+n] H", f"{atom}.add.noftz.(f16|bf16)")
    _add(write, "= [L+n] R", "red.global.add.noftz.(f16x2|bf16x2)")
    for count in (2, 4):
        accumulators = f"red.global.add.v{count}.f32", f"red.global.add.noftz.v{count}.(f16x2|bf16x2)"
        _add(write, "= [L+n] {" + "R" * count + "}", *accumulators)
    # An acquiring load orders other accesses, so it must stay even if its result is unused.
    _add(write, "R = [L+n]", "ld.(acquire|relaxed).gpu.global.(u8|u16|b32)")
    _add(write, "L = [L+n]", "ld.(acquire|relaxed).gpu.global.b64")
    for bits, x in ((32, "R"), (64, "L")):  # A signal and a wait between GPUs.
        _add(write, f"= [L+n] {x}", f"red.release.sys.global.add.u{bits}")
        _add(write, f"{x} = [L+n]", f"ld.acquire.sys.global.b{bits}")


def _add_asynchronous_copies() -> None:
    write = Effect.WRITE
    _add(write, "= [R+n] [L+n] n r", "cp.async.(ca|cg).shared.global")
    _add(write, "=", "cp.async.commit_group", "cp.async.bulk.commit_group")
    _add(write, "= n", "cp.async.wait_group", "cp.async.bulk.wait_group(|.read)")
    _add(write, "= [R+n]", "cp.async.mbarrier.arrive(|.noinc).shared::cta.b64")
    _add(write, "= [R+n] R [R+n]", "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32")
    _add(write, "= [L]", "prefetch.tensormap")
    _add(Effect.PURE, "L =", "createpolicy.fractional.L2::evict_first.b64")
    for rank in range(1, 6):
        copy, box = f"cp.async.bulk.tensor.{rank}d", "[L,{" + "R" * rank + "}]"
        load = f"{copy}.shared::cluster.global.mbarrier::complete_tx::bytes"
        _add(write, f"= [R+n] {box} [R+n]", load, f"{load}.cta_group::2")
        _add(write, f"= [R+n] {box} [R+n] L", f"{load}.L2::cache_hint")
        _add(write, f"= [R+n] {box} [R+n] h", f"{load}.multicast::cluster(|.cta_group::2)")
        if rank > 2:
            offsets = "{" + "h" * (rank - 2) + "}"
            _add(write, f"= [R+n] {box} [R+n] {offsets}", load.replace(".global", ".global.im2col"))
        _add(write, f"= {box} [R+n]", f"{copy}.global.shared::cta.bulk_group")
        reduction = f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.(add|min|max).tile.bulk_group"
        _add(write, f"= {box} [R+n]", reduction)


def _add_synchronisation() -> None:
    write = Effect.WRITE
    _add(Effect.READ, "R = R r n n", "shfl.sync.(bfly|idx).b32")
    _add(Effect.READ, "P = P n", "vote.sync.any.pred")
    _add(Effect.READ, "_|P = n", "elect.sync")
    _add(write, "= r n", "bar.sync", "bar.arrive")
    _add(write, "= n", "bar.warp.sync", "pmevent", "setmaxnreg.(inc|dec).sync.aligned.u32")
    _add(write, "=", "barrier.cluster.arrive(|.relaxed)", "barrier.cluster.wait")
    _add(write, "=", "fence.proxy.async(|.shared::cta|.global)", "fence.mbarrier_init.release.cluster")
    _add(write, "=", "fence.acq_rel.gpu", "fence.sc.sys", "trap")
    _add(Effect.READ, "L = s", "mov.u64")
    _add(write, "=", "griddepcontrol.(wait|launch_dependents)")
    _add(Effect.PURE, "R = R r", "mapa.shared::cluster.u32")
    _add(write, "= [R+n] r", "mbarrier.init.shared::cta.b64", "mbarrier.expect_tx.shared::cta.b64")
    _add(write, "_ = [R+n]", "mbarrier.arrive.shared::(cta|cluster).b64")
    _add(write, "_ = [R+n] r", "mbarrier.arrive.expect_tx.shared::(cta|cluster).b64")


def _add_wgmma() -> None:
    write = Effect.WRITE
    _add(write, "=", "wgmma.(fence|commit_group).sync.aligned")
    _add(write, "= n", "wgmma.wait_group.sync.aligned")
    for ((a, b), k_size), columns in product(WGMMA_K.items(), range(8, 257, 8)):
        integers = a in ("s8", "u8")
        if integers and columns > 24 and columns % 16:
            continue
        types = f"{'s32' if integers else 'f32'}.{a}.{b}"
        # A and B are followed by an accumulate flag, two signs, and a flag for each operand that may be
        # MN-major.
        signs, major = "" if integers else " n n", " n" if k_size == 16 else ""
        accumulators = "{" + "R" * (columns // 2) + "}"
        # A sparse wgmma has twice the K. After B it takes A's metadata and a sparsity selector.
        for sparse, times, extra in [("", 1, ""), (".sp", 2, " R n")][: 1 if a == "tf32" else 2]:
            ROWS[f"wgmma.mma_async{sparse}.sync.aligned.m64n{columns}k{k_size * times}.{types}"] = [
                (f"{accumulators} = L L{extra} p{signs}{major}{major}", write),
                (f"{accumulators} = {{RRRR}} L{extra} p{signs}{major}", write),
            ]


def _add_mma_sync() -> None:
    dense = "{RRRR} = {RRRR} {RR} {RRRR}"
    _add(Effect.READ, dense, "mma.sync.aligned.m16n8k64.row.col.s32.(s4.s4|u4.u4).s32")
    for (a, b), k_size in WGMMA_K.items():
        accumulators = "s32" if a in ("s8", "u8") else "f32"
        types = f"row.col.{accumulators}.{a}.{b}.{accumulators}"
        _add(Effect.READ, dense, f"mma.sync.aligned.m16n8k{k_size}.{types}")
        if a != "tf32":
            sparse = f"mma.sp::ordered_metadata.sync.aligned.m16n8k{2 * k_size}.{types}"
            _add(Effect.READ, "{RRRR} = {RRRR} {RRRR} {RRRR} R n", sparse)


def _add_tcgen05() -> None:
    write, group = Effect.WRITE, "cta_group::(1|2)"
    _add(write, "= [R+n] n", f"tcgen05.alloc.{group}.sync.aligned.shared::cta.b32")
    _add(write, "= R n", f"tcgen05.dealloc.{group}.sync.aligned.b32")
    _add(write, "=", f"tcgen05.relinquish_alloc_permit.{group}.sync.aligned")
    _add(write, "=", "tcgen05.wait::(ld|st).sync.aligned", "tcgen05.fence::(before|after)_thread_sync")
    commit = f"tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster"
    _add(write, "= [R+n]", f"{commit}.b64")
    _add(write, "= [R+n] H", f"{commit}.multicast::cluster.b64")
    for left in ("L", "[R+n]"):
        _add(write, f"= [R] {left} L R p", f"tcgen05.mma.{group}.kind::(f16|tf32|i8|f8f6f4)")
    kinds = "mxf8f6f4.block_scale.block32|mxf4.block_scale.block32|mxf4nvf4.block_scale.block16"
    _add(write, "= [R] L L R [R] [R] p", f"tcgen05.mma.{group}.kind::({kinds})")
    _add(write, "= [R] L", f"tcgen05.cp.{group}.32x128b.warpx4")
    for (shape, each), repeats in product((("16x128b", 2), ("16x256b", 4)), (1, 2, 4, 8, 16)):
        form, data = f"sync.aligned.{shape}.x{repeats}.b32", "{" + "R" * (each * repeats) + "}"
        _add(Effect.READ, f"{data} = [R]", f"tcgen05.ld.{form}")
        _add(write, f"= [R] {data}", f"tcgen05.st.{form}")


def _add_launch_control() -> None:
    try_cancel = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
    _add(Effect.WRITE, "= [R+n] [R+n]", f"{try_cancel}(|.multicast::cluster::all).b128")
    _add(Effect.PURE, "Q = {LL}", "mov.b128")
    _add(Effect.PURE, "P = Q", "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128")
    _add(Effect.READ, "R = Q", "clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128")


_add_integer_arithmetic()
_add_float_arithmetic()
_add_conversions()
_add_memory()
_add_atomics()
_add_asynchronous_copies()
_add_synchronisation()
_add_wgmma()
_add_mma_sync()
_add_tcgen05()
_add_launch_control()


_FEATURES = {
    r"cp(\.reduce)?\.async\.bulk|prefetch\.tensormap|fence\.proxy\.async|mbarrier.*expect_tx": "TMA",
    r".*b128": "launch control",
    r".*cluster": "clusters",
    r"setmaxnreg": "setmaxnreg",
    r"(red|atom).*\.bf16(x2)?$": "bf16 additions",
    r"cvt.*(e4m3|e5m2)": "fp8 conversions",
    r"mma.*(e4m3|e5m2)": "fp8 MMA",
    r"mma.*\.[su]4\.": "int4 MMA",
}


@cache
def feature_of(opcode: str) -> str | None:
    """The feature that a target needs for this opcode, if the lowering has no substitute for it."""
    return next((feature for pattern, feature in _FEATURES.items() if re.match(pattern, opcode)), None)


def _slots_and_format(operands: str) -> tuple[str, str]:
    """`[L+n] {RR}` gives `LnRR` and `[{}+{}], {{{}, {}}}`."""
    text = ", ".join(operands.replace(",", ",\0").split()).replace("\0", " ")
    text = re.sub(r"(?<=[A-Za-z])(?=[A-Za-z])", ", ", text).replace("{", "{{").replace("}", "}}")
    return "".join(re.findall("[A-Za-z]", operands)), re.sub("[A-Za-z]", "{}", text)


@cache
def forms(opcode: str) -> tuple[Instruction, ...]:
    """The operand lists that an opcode takes. There are none if it is not in the table."""
    found: list[Instruction] = []
    for signature, effect in ROWS.get(opcode, ()):
        (results, results_format), (sources, sources_format) = map(_slots_and_format, signature.split("="))
        found.append(Instruction(opcode, effect, results, sources, results_format, sources_format))
    return tuple(found)


@cache
def find(opcode: str, results: int, sources: int) -> Instruction | None:
    """The form of an opcode that has these numbers of results and sources."""
    matches = (form for form in forms(opcode) if (len(form.results), len(form.sources)) == (results, sources))
    return next(matches, None)
