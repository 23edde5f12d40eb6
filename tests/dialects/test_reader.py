"""Reading: what people's files look like, what is refused, and where each op is said to be."""

import codecs
import io

import pytest
from xdsl.context import Context
from xdsl.dialects import arith, get_all_dialects
from xdsl.parser import Parser
from xdsl.printer import Printer

import warploom as wl
from warploom.dialects import source
from warploom.dialects.location import where
from warploom.dialects.reader import read
from warploom.dialects.verify import verify
from warploom.dialects.writer import write

from ..support import corpus

PROGRAM = """func.func @twice(%x: f32) -> f32 {
  %y = arith.addf %x, %x : f32
  return %y : f32
}
"""


def addition(module):
    return next(op for op in module.walk() if isinstance(op, arith.AddfOp))


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + PROGRAM.encode(),
        PROGRAM.encode("utf-16"),
        PROGRAM.encode("utf-32"),
        codecs.BOM_UTF16_BE + PROGRAM.encode("utf-16-be"),
        codecs.BOM_UTF32_BE + PROGRAM.encode("utf-32-be"),
        PROGRAM.encode("utf-16-le"),
        PROGRAM.replace("\n", "\r\n").encode(),
        PROGRAM.replace("{\n", "{ // note\n").replace("\n", "\r").encode(),
        PROGRAM.replace(" ", "\t").encode(),
        PROGRAM.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        PROGRAM.replace("{\n", "{ // größe 行列 \N{LINE SEPARATOR} (\n").encode(),
        PROGRAM.replace("{\n", "{ // größe\n").encode("latin-1"),
        PROGRAM.rstrip().encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(data, tmp_path):
    path = tmp_path / "prögram {1}.mlir"
    path.write_bytes(data)
    module = read(str(path))
    assert write(module) == write(read(PROGRAM))
    assert where(addition(module)) == f"{path}:2:3"


@pytest.mark.parametrize("symbol", ["@größe", '@"größe"', r'@"gr\C3\B6\C3\9Fe"'])
def test_names_in_any_script_survive_printing(symbol):
    module = read(write(read(PROGRAM.replace("@twice", symbol).replace("%y", "%結果"))))
    assert module.body.block.first_op.sym_name.data == "größe"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('"model.py":7:3', "model.py:7:3"),
        ('"modèle.py":7:3 to :9', "modèle.py:7:3"),
        ("#outer", "model.py:9:1"),
        ('callsite("add"(#outer) at "main.py":1:1)', "model.py:9:1"),
        ('fused<"tag">[unknown, "model.py":4]', "model.py:4:0"),
        ("unknown", "<text>:2:3"),
        ('"only a name"', "<text>:2:3"),
        ("#cycle", "<text>:2:3"),
    ],
)
def test_a_written_location_wins_if_it_has_a_line(written, expected):
    aliases = '#inner = loc("model.py":9:1)\n#outer = loc(#inner)\n#cycle = loc(#cycle)\n'
    module = read(PROGRAM.replace("%x : f32\n", f"%x : f32 loc({written})\n") + aliases)
    assert where(addition(module)) == expected
    assert expected == where(addition(read(write(module, locations=True))))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"ML\xefR\x0bMLIR\0", "bytecode"),
        (b"PK\3\4\0\0", "this is an archive"),
        (b"ELF\2\0\0", "not a text file"),
        (b"\x1b[32mmodule {}", r":1:1: Unexpected character: \\x1b"),
        (b"", "there is no program here"),
        (b"// only a comment\n", "there is no program here"),
        (b"\n" + b"module {" * 100_000, r":2: nesting passes the limit of 50"),
        (b"!t = " + b"tuple<" * 100_000, "nesting passes the limit"),
        (b"#m = affine_map<(d) -> (" + b"d floordiv 2 + " * 300 + b"d)>", "at most 200 terms"),
        (b"%" * (source.MAX_VALUE_MENTIONS + 1), "more than the limit of 1,000,000 times"),
        (b"," * (source.MAX_LIST_ITEMS + 1), "write big constants in hexadecimal"),
        (b'#s = "' + b"open " * 10_000, ":1:6: this string .* does not end"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_not_a_program_is_refused_in_a_few_lines(data, message, tmp_path):
    (path := tmp_path / "input.mlir").write_bytes(data)
    with pytest.raises(wl.CompileError, match=message) as refusal:
        read(path)
    assert str(refusal.value).startswith(str(path))
    assert len(str(refusal.value)) < len(str(path)) + 300


def test_a_file_past_the_size_limit_is_not_read_to_its_end(monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 1 << 20)
    file = io.BytesIO(bytes(3 << 20))
    with pytest.raises(wl.CompileError, match="larger than the limit of 1 MiB"):
        source.decode(file, "big.mlir")
    assert file.tell() == (1 << 20) + 1


def test_the_deepest_nesting_allowed_can_be_read_and_written():
    depth = source.MAX_NESTING - 2
    text = write(read("func.func @f(%c: i1) {" + "scf.if %c {" * depth + "}" * depth + "return }"))
    assert write(read(text)).count("scf.if") == depth


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("missing.mlir", "missing.mlir: cannot read the file: No such file"),
        (".", "cannot read the file: Is a directory"),
        ("", "an empty string"),
        ("HloModule jit_f\nENTRY main {}", "this is not MLIR but XLA's HLO; give StableHLO"),
        (b"bytes", "must be a path, IR text or a ModuleOp, not bytes"),
    ],
)
def test_a_source_that_is_none_of_the_three_kinds(given, message):
    with pytest.raises(wl.CompileError, match=message):
        read(given)


def test_a_module_is_copied_not_borrowed():
    module = read(PROGRAM)
    copy = read(module)
    assert addition(copy) is not addition(module)
    assert where(addition(copy)) == "<text>:2:3"


@pytest.mark.parametrize(
    "name", ["matmul_f16", "matmul_tn_ragged_f32", "gda_scatter_f32", "resnet_block_const_f32"]
)
def test_a_module_of_stock_xdsl_reads_as_its_text_does(name):
    stock = Context()
    for dialect, factory in get_all_dialects().items():
        stock.register_dialect(dialect, factory)
    module = Parser(stock, corpus.path_of(name).read_text()).parse_module()
    assert write(read(module)) == write(read(corpus.path_of(name)))


def test_a_pass_that_erases_a_value_in_use_is_caught():
    module = read(PROGRAM)
    (op := addition(module)).detach()
    op.erase(safe_erase=False)
    with pytest.raises(wl.CompileError, match=r"<text>:3:3: func\.return uses .* has been erased"):
        verify(module)


def test_a_while_loop_with_a_location_before_its_regions_is_read():
    """xDSL's own printer writes this, so saved programs hold it."""
    module = read("""func.func @count(%n: i32) -> i32 {
      %last = scf.while (%i = %n) : (i32) -> i32 {
        %more = arith.cmpi slt, %i, %n : i32
        scf.condition(%more) %i : i32
      } do {
      ^bb0(%j: i32):
        scf.yield %j : i32
      }
      return %last : i32
    }""")
    Printer(text := io.StringIO(), print_debuginfo=True).print_op(module)
    assert '-> i32 loc("<text>":2:7) {' in text.getvalue()
    assert write(read(text.getvalue()), locations=True) == write(module, locations=True)
