"""The instruction table against ptxas, and the printer's treatment of copies."""

import re
import subprocess
from collections import defaultdict

import pytest
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp, StringAttr
from xdsl.dialects.scf import Scf
from xdsl.ir import Block
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError, VerifyException

from warploom.dialects.levels import ARCH
from warploom.dialects.ptx import PTX, InstructionOp, KernelOp
from warploom.dialects.ptx.instructions import ROWS, feature_of, find, forms
from warploom.explain.resources import find_ptxas
from warploom.hardware.architectures import ARCHITECTURES
from warploom.lowering.emitter import Emitter
from warploom.lowering.printer import print_module
from warploom.lowering.statements import from_ops, to_ops
from warploom.lowering.versions import oldest_version

from ..support.ptxas import assemble


def parse(text):
    context = Context()
    for dialect in (Builtin, Scf, PTX):
        context.load_dialect(dialect)
    module = Parser(context, text).parse_module()
    module.verify()
    return module


def kernel(body, attributes=""):
    return parse(f"""ptx.kernel @k parameters [8, 4] threads 128 cluster 1 shared 1024 {attributes} {{
        %address = ptx.op "ld.param.b64" ["param0"] : i64
        %n = ptx.op "ld.param.b32" ["param1"] : i32
        %zero = ptx.op "mov.b32" 0 : i32
        %one = ptx.op "mov.b32" 1 : i32
        {body}
    }}""")


# What each kernel must leave out: other targets' instructions, and one of the two groups of tcgen05.
OMISSIONS = [
    ("sm_90a", r"tcgen05|cta_group|b128|^mma\."),
    ("sm_89", r"^(?!mma\.)"),
    ("sm_100a", "wgmma|cta_group::1"),
    ("sm_100a", "wgmma|cta_group::2"),
]


def every_row(arch="sm_100a", omitted="^$"):
    """A kernel that uses each form once (wgmma: at two widths), on whatever registers fit."""
    block = Block()

    def add(instruction, sources):
        block.add_op(op := InstructionOp.of(instruction, sources))
        return op.results

    (word,) = add(find("mov.u32", 1, 1), ["%tid.x"])
    (long,) = add(find("ld.param.b64", 1, 1), ["param0"])
    (half, _) = add(find("mov.b32", 2, 1), [word])
    (flag,) = add(find("setp.eq.s32", 1, 2), [word, 0])
    (wide,) = add(find("mov.b128", 1, 2), [long, long]) if arch == "sm_100a" else [None]
    registers = {"q": wide, "p": flag, "h": half, "r": word, "f": word, "l": long, "d": long}
    literals = {"wgmma.mma": 1, "setmaxnreg": 40, "bar.sync": 32, "bar.arrive": 32, "cp.async.c": 16}
    literals |= {"tcgen05.alloc": 32, "tcgen05.dealloc": 32}
    for opcode in (opcode for opcode in ROWS if not re.search(omitted, opcode)):
        if opcode.startswith("wgmma.mma") and not re.search("m64n(8|48)k", opcode):
            continue
        literal = next((value for prefix, value in literals.items() if opcode.startswith(prefix)), 0)
        others = {"n": literal, "s": "param0" if "param" in opcode else "smem"}
        for form in forms(opcode):
            sources = [(registers | others)[slot] for slot in form.sources.lower()]
            if opcode.startswith("wgmma.mma_async.sp"):  # Its first literal selects the metadata's threads.
                sources[form.sources.index("n")] = 0
            add(form, sources)
    rows = KernelOp("rows", block, parameters=[8], threads=128, resident=1)
    return ModuleOp([rows], {ARCH: StringAttr(arch)})


@pytest.mark.parametrize(("arch", "omitted"), OMISSIONS)
def test_ptxas_accepts_every_row(arch, omitted):
    text = print_module(every_row(arch, omitted))
    # Rows in no sensible order draw notes from the optimiser, so it sees none of them.
    assert "rows" in assemble(text.replace("    mov.u32 %r0,", "    ret;\n    mov.u32 %r0,"))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_each_instruction_asks_for_the_oldest_version_that_has_it(arch, tmp_path):
    """Under the target's first version, ptxas says of each line which later one it needs."""
    target = ARCHITECTURES[arch]
    if find_ptxas() is None:
        pytest.skip("ptxas is not installed")
    # ptxas gives up after some hundreds of errors, so most of what the target lacks is left out.
    omitted = [f"^{re.escape(x)}$" for x in ROWS if feature_of(x) and target.lacks(feature_of(x))]
    omitted += ["cta_group::2", *filter(target.lacks, ["wgmma", "tcgen05"])]
    omitted += [r"^mbarrier\.arrive"] * (target.ptx == "7.0")  # There its `_` is fatal.
    text = print_module(every_row(arch, "|".join(omitted)))
    text = text.replace("    ret;", "    mbarrier.test_wait.parity.shared::cta.b64 %p0, [%r0], 0;\n    ret;")
    (tmp_path / "k.ptx").write_text(re.sub(r"\.version \S+", f".version {target.ptx}", text))
    command = [find_ptxas(), f"-arch={arch}", "k.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    needed, lacking = defaultdict(lambda: target.ptx), set()
    for line, complaint in re.findall(r"line (\d+); error +: (.*)", log):
        if version := re.search(r"PTX ISA (?:\.version )?(\d\.\d)", complaint):
            needed[int(line)] = max(needed[int(line)], version[1])
        else:
            lacking.add(int(line))
    assert needed or arch == "sm_120a", log
    lines = enumerate(text.split("\n"), 1)
    wrong = {
        x.strip(): needed[n] for n, x in lines if n not in lacking and oldest_version(x, target) != needed[n]
    }
    assert not wrong, wrong


def test_every_row_survives_printing_and_parsing():
    module = every_row()
    module.verify()
    assert parse(str(module)).is_structurally_equivalent(module)
    body = module.ops.first.body.block
    assert to_ops(from_ops(body)).is_structurally_equivalent(body)


@pytest.mark.parametrize("literal", ["0.1", "-0.0", "1.0e-45", "3.0e+38", "0x7fc00000", "0xff800000"])
def test_float_literals_keep_their_bits(literal):
    module = kernel(f'%x = ptx.op "add.f32" %n, {literal} : i32')
    assert print_module(parse(str(module))) == print_module(module)


def test_no_row_takes_both_integer_and_float_literals():
    """The printer formats all of an instruction's literals in one way."""
    kinds = [set(form.sources) & set("fdphrln") for opcode in ROWS for form in forms(opcode)]
    assert all(len(own) == 1 for own in kinds if own & set("fd"))


def test_a_register_cannot_leave_its_branch():
    emit, inner = Emitter(frozenset()), []
    thread = emit("mov.u32", "%tid.x")
    emit.branch(emit("setp.eq.s32", thread, 0), lambda: inner.append(emit("add.s32", thread, 1)))
    emit.do("st.shared.b32", thread, 0, *inner)
    with pytest.raises(AssertionError, match="outside the body"):
        emit.finish()


def wgmma(results, accumulate, into=""):
    opcode = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16"
    tied = f"into {{{into}#0, {into}#1, {into}#2, {into}#3}}" if into else ""
    return f"""ptx.op "wgmma.fence.sync.aligned"
        {results}:4 = ptx.op "{opcode}" %address, %address, {accumulate}, 1, 1, 0, 0 {tied} : 4 x i32
        ptx.op "wgmma.commit_group.sync.aligned" """


def test_accumulators_keep_one_name_through_a_peeled_loop():
    four = "i32, i32, i32, i32"
    inner = wgmma("%next", 1, "%c").replace("%c#", "%c")
    text = print_module(
        kernel(f"""
        %any = ptx.op "setp.gt.s32" %n, 0 : i1
        %sum:4 = scf.if %any -> ({four}) {{
          {wgmma("%first", 0)}
          %last:4 = scf.for %k = %one to %n step %one
              iter_args(%c0 = %first#0, %c1 = %first#1, %c2 = %first#2, %c3 = %first#3) -> ({four}) : i32 {{
            {inner}
            ptx.op "wgmma.wait_group.sync.aligned" 1
            scf.yield %next#0, %next#1, %next#2, %next#3 : {four}
          }}
          ptx.op "wgmma.wait_group.sync.aligned" 0
          scf.yield %last#0, %last#1, %last#2, %last#3 : {four}
        }} else {{
          scf.yield %zero, %zero, %zero, %zero : {four}
        }}
        ptx.op "st.global.v4.b32" [%address+0], {{%sum#0, %sum#1, %sum#2, %sum#3}}""")
    )
    vectors = re.findall(r"\{%r.*?\}", text)
    assert len(vectors) == 3 and len(set(vectors)) == 1
    assemble(text)


def test_swapped_loop_values_are_saved_before_they_are_overwritten():
    text = print_module(
        kernel("""
        %r:2 = scf.for %k = %zero to %n step %one iter_args(%a = %zero, %b = %one) -> (i32, i32) : i32 {
          scf.yield %b, %a : i32, i32
        }
        ptx.op "st.global.v2.b32" [%address+0], {%r#0, %r#1}""")
    )
    a, b = re.search(r"\{(%r\d+), (%r\d+)\}", text).groups()
    state = {a: "a", b: "b"}
    for target, source in re.findall(r"mov.b32 (%r\d+), (%r\d+)", text[text.index("$loop_1:") :]):
        state[target] = state[source]
    assert (state[a], state[b]) == ("b", "a")


def test_waits_watchdogs_and_prints_assemble():
    module = kernel(
        r"""
        %word = ptx.op "ld.param.b64" ["param2"] : i64
        ptx.mbarrier.wait %zero, %one
        ptx.mbarrier.wait %zero, %one watchdog %word {code = 1 : i32}
        ptx.print "size %lld\n" (%address)""",
        'attributes {messages = ["timed out"], buffers = [["two\\nlines", 0, 8]]}',
    )
    assert parse(str(module)).is_structurally_equivalent(module)
    body = module.ops.first.body.block
    assert to_ops(from_ops(body)).is_structurally_equivalent(body)
    text = print_module(module, annotated=True)
    assert r"// shared two\nlines 0 8" in text
    assemble(text)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('ptx.op "frobnicate"', "not in the table"),
        ('%x = ptx.op "add.s32" %n : i32', "1 results and 1 sources here, but takes 1 and 2"),
        ('%x = ptx.op "add.s32" %n, %address : i32', "used with type i32"),
        ('%x = ptx.op "add.s32" %n, 1.5 : i32', "no floating-point literal"),
        ('%x = ptx.op "add.s32" %n, 0x100000000 : i32', "a literal that fits"),
        ('%x = ptx.op "add.s32" %n, 1 : i64', "gives i32, not i64"),
        ('ptx.op "st.global.b32" [%address+0], 7', "the literal 7 where it takes an i32 register"),
        ('%x = ptx.op "mov.u32" "%smid; trap" : i32', "where it takes one of %tid.x"),
        ('%x = ptx.op "ld.param.b32" ["param2"] : i32', "has 2 parameters"),
        ('%p = ptx.op "mov.pred" 1 : i1\n scf.for %i = %p to %p step %p : i1 {}', "counts in i1"),
        ('ptx.print "%s" (%address)', "needs one %lld"),
    ],
)
def test_mistakes_are_explained(line, complaint):
    with pytest.raises((ParseError, VerifyException), match=re.escape(complaint)):
        kernel(line)
