"""The host plan as the runtime works it out, against the interpreter, which runs the IR itself."""

import numpy as np
import pytest

import warploom as wl
from warploom.dialects.tile.functions import COMPARISONS, FUNCTIONS
from warploom.hardware.dtypes import DTYPES
from warploom.interpreter.elements import numpy_dtype

from ..support.ptxas import assemble
from .programs import DATA, compiled

KERNEL = """ptx.kernel @k parameters [8] threads 32 cluster 2 shared 0 {
  %address = ptx.op "ld.param.b64" ["param0"] : i64
  %lane = ptx.op "mov.u32" "%tid.x" : i32
  ptx.op "red.global.add.u32" [%address+0], %lane
}"""
VIEW = "!tile.view<?xi32>"


def plan(body, parameters="", results=""):
    return wl.compile(f"""{KERNEL}
        func.func @main(%x: {VIEW}{parameters}) -> ({results}) {{
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %c2 = arith.constant 2 : index
          {body}
        }}""")


def test_the_test_programs_assemble():
    assemble(compiled("axpy").ptx)
    assert compiled("axpy").ptx.count(".entry") == 2


def test_launches_are_listed_without_a_gpu():
    x = np.ones(70, "f4")
    (launch,) = compiled("axpy").launches(1.0, x, x.copy())
    assert (launch.name, launch.grid) == ("axpy_kernel", (3, 1, 1))
    assert launch.ptx.count(".entry") == 1
    assert len(compiled("chain").launches(x[:4], 3)) == 5
    assert compiled("axpy").launches(1.0, x[:0], x[:0]) == []


@pytest.mark.parametrize("name", ["index", "i8", "ui32", "i1", "f64", "f32", "bf16"])
def test_every_scalar_function_agrees_with_the_interpreter(fake_gpu, name):
    import cupy

    format, lines, types = DTYPES[name], [], []
    for function, (arity, kinds) in FUNCTIONS.items():
        if format.kind in kinds and function != "select":
            types.append("i1" if function in COMPARISONS else name)
            lines.append(f"tile.elementwise {function} {', '.join(['%a', '%b', '%a'][:arity])}")
    for target in ("i16", "ui8", "i1", "f16", "f32", "f64"):
        types.append(target)
        lines.append("tile.convert %a")
    body = "\n".join(f"%r{i} = {line} : {type}" for i, (line, type) in enumerate(zip(lines, types)))
    body += f"\nfunc.return {', '.join(f'%r{i}' for i in range(len(types)))} : {', '.join(types)}"
    program, x = plan(body, f", %a: {name}, %b: {name}", ", ".join(types)), np.zeros(1, "i4")
    samples = np.array([-7, 2, 0, -1, -128, 2**40 + 100]).astype(numpy_dtype(format))
    for a in samples:
        for b in samples:
            on_gpu, on_cpu = program(cupy.asarray(x), a, b), program(x, a, b)
            np.testing.assert_array_equal(np.array(on_gpu, "f8"), np.array(on_cpu, "f8"), f"{a}, {b}")


def test_arithmetic_that_reaches_only_kernels_is_redone_without_the_rest_of_the_plan(fake_gpu):
    import cupy

    @wl.kernel
    def fill(x, value, count):
        for i in wl.grid(count * 2):
            x.store((i,), (value * value + 1) * count)

    x = cupy.asarray(np.zeros(4, "f4"))
    program, results = fill.compile(x, 1.0, 1), []
    for value, count in [(1.0, 1), (2.0, 1), (3.0, 1), (3.0, 2)]:
        program(x, value, count)
        results.append(x.get().tolist())
    assert results == [[2, 2, 0, 0], [5, 5, 0, 0], [10, 10, 0, 0], [20] * 4]
    assert len(program._launcher._prepared_schedules) == 2


def test_loops_and_branches_choose_the_launches():
    program = plan(
        f"""%final = scf.while (%n = %start) : (index) -> index {{
              %more = arith.cmpi sgt, %n, %c1 : index
              scf.condition(%more) %n : index
            }} do {{
            ^body(%n: index):
              %aligned = host.fits %x unit 0 align 16
              scf.if %aligned {{
                ptx.launch @k blocks %n (%x : {VIEW})
              }}
              %half = arith.divsi %n, %c2 : index
              scf.yield %half : index
            }}
            func.return""",
        ", %start: index",
    )
    x = np.zeros(9, "i4")
    assert [launch.grid[0] for launch in program.launches(x[:8], 8)] == [8, 4, 2]
    assert program.launches(x[1:], 8) == []
    with pytest.raises(wl.ArgumentError, match=r"would have 3 blocks.*whole clusters of 2"):
        program(x[:8], 6)
    assert not x.any()  # The first launch, of 6 blocks, did not run either.


def test_a_write_is_traced_through_loops_that_swap_views():
    swapping = f"""%a, %b = scf.for %i = %c0 to %c2 step %c1
            iter_args(%p = %x, %q = %y) -> ({VIEW}, {VIEW}) {{
          ptx.launch @k blocks %c2 (%p : {VIEW})
          scf.yield YIELDED : {VIEW}, {VIEW}
        }}
        func.return"""
    x, y = np.zeros(1, "i4"), np.broadcast_to(np.int32(0), 1)
    assert len(plan(swapping.replace("YIELDED", "%p, %q"), f", %y: {VIEW}").launches(x, y)) == 2
    with pytest.raises(wl.ArgumentError, match=r"`y`\) is written"):
        plan(swapping.replace("YIELDED", "%q, %p"), f", %y: {VIEW}").launches(x, y)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"%v = tile.view %x offset %c2 sizes [%c2] strides [%c1] : {VIEW}", "reaches elements 2 to 3"),
        (f"%v = tile.assume %x unit 0 align 16 : {VIEW}", "needs stride 1 along axis 0, and an address"),
        (f"%n = arith.subi %c0, %c1 : index\n%v = host.alloc (%n) : {VIEW}", r"the shape \(-1,\)"),
    ],
)
def test_a_plan_that_breaks_a_rule_refuses_the_call(line, message):
    program = plan(f"{line}\nptx.launch @k blocks %c2 (%v : {VIEW})\nfunc.return")
    with pytest.raises(wl.ArgumentError, match=rf"<text>:\d+:\d+: .*{message}"):
        program.launches(np.zeros(3, "i4"))


def test_what_a_plan_cannot_do_is_refused_at_compilation():
    with pytest.raises(wl.CompileError, match=r"tile\.load cannot run in the host plan"):
        plan("%v = tile.load %x[%c0] axes [] : i32\nfunc.return")


def test_unknown_options_and_levels_are_refused():
    with pytest.raises(wl.CompileError, match="no option `tiles`; the options are arch, tile,"):
        wl.compile(DATA / "programs.mlir", tiles=(1, 2, 3))
    with pytest.raises(wl.ArgumentError, match="starts at `ptx`, so it has no level 'tile'"):
        compiled("axpy").ir("tile")
    with pytest.raises(wl.ArgumentError, match="there is no level 'sass'"):
        compiled("chain").interpret(np.ones(4, "f4"), 0, level="sass")
