"""Merged kernels give the results of their parts, order what they must, and refuse what they cannot merge."""

import re
from functools import cache
from itertools import product

import numpy as np
import pytest
from ml_dtypes import bfloat16

import warploom as wl
from warploom import interpreter
from warploom.dialects import host, tile
from warploom.dialects.reader import read
from warploom.passes.rewriting import all_of
from warploom.passes.tile import ordered
from warploom.passes.tile.merging import stages
from warploom.passes.tile.merging.footprints import footprints_of

from ..runtime.conftest import fake_gpu, gpu_library  # noqa: F401 (they are fixtures)
from ..support import corpus
from ..support.graphs import THOROUGH, agree, assert_close, kernels, normal, tiled
from ..support.ptxas import assemble

BLOCKS = 3  # Few enough that each block runs several stages.
STATIC = [name for name in corpus.NAMES if "?" not in corpus.path_of(name).read_text()]


def layers(x, *weights):
    for weight in weights:
        wide = x.astype(np.float32)
        x = x + weight @ (wide / np.sqrt((wide * wide).mean() + 1e-5)).astype(x.dtype)
    return x


def recurrent(xs, state, weight):
    for step in range(xs.shape[0]):
        state = np.tanh(xs[step] + state @ weight)
    return state


def layer_arguments(count, width=64):
    return [x / bfloat16(8) for x in normal(width, *[(width, width)] * count, dtype=bfloat16)]


def recurrent_arguments(steps):
    return [x / bfloat16(4) for x in normal((steps, 16, 64), (16, 64), (64, 64), dtype=bfloat16)]


GRAPHS = {layers: lambda: layer_arguments(4), recurrent: lambda: recurrent_arguments(4)}


@cache
def merged(function, **options):
    return wl.compile(wl.trace(function, *GRAPHS[function]()), merge=True, **{"blocks": BLOCKS} | options)


@pytest.mark.parametrize("function", GRAPHS)
def test_a_graph_is_one_launch_that_runs_at_every_level(function):
    program, arguments = merged(function), GRAPHS[function]()
    assert len(program.launches(*arguments)) == 1 and "zeroed" not in program.ir("async")
    assemble(program.ptx)
    wanted = program.interpret(*arguments, level="graph")
    for level in ("tile", "async", "ptx"):
        assert_close(program.interpret(*arguments, level=level), wanted)
    assert_close(interpreter.run(read(program.ir("tile")), arguments)[0], wanted)


@pytest.mark.parametrize("place", ["ptx", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_vector_of_several_ragged_steps_is_held_in_shared_memory(place):
    def two_products(x, first, second):
        return first @ x, second @ np.tanh(x)

    arguments = [x / bfloat16(8) for x in normal(4200, (64, 4200), (96, 4200), dtype=bfloat16)]
    source = wl.trace(two_products, *arguments)
    assert 'tile.alloc "vector"' in wl.compile(source, merge=True, blocks=BLOCKS).ir("async")
    agree(source, *arguments, place=place, merge=True, blocks=BLOCKS)


@pytest.mark.parametrize("arch", ["sm_80", *["sm_100a", "sm_120a"] * THOROUGH])
@pytest.mark.parametrize("function", GRAPHS)
def test_other_targets_merge_too(function, arch):
    arguments = GRAPHS[function]()
    module = tiled(wl.trace(function, *arguments), arch=arch, merge=True, blocks=BLOCKS)
    assert len(kernels(module)) == 1
    agree(wl.trace(function, *arguments), *arguments, place="async", arch=arch, merge=True, blocks=BLOCKS)


@pytest.mark.parametrize("name", STATIC if THOROUGH else ["cross_entropy_f32"])
def test_an_exporter_s_program_merges(name):
    inputs, program = corpus.inputs_of(name), wl.compile(corpus.path_of(name), merge=True, blocks=BLOCKS)
    assert len(program.launches(*inputs)) == 1
    results = program.interpret(*inputs, level="async")
    corpus.check(name, inputs, results if isinstance(results, tuple) else [results])


def test_arrays_of_any_strides_are_still_one_launch():
    program, arguments = merged(recurrent), recurrent_arguments(4)
    strided = [np.asfortranarray(x) for x in arguments]
    assert len(program.launches(*strided)) == 1
    assert_close(program.interpret(*strided, level="async"), program.interpret(*arguments, level="graph"))


@cache
def wide_layers():
    return wl.trace(layers, *(wl.TensorSpec(shape, bfloat16) for shape in [(4096,), *[(4096, 4096)] * 8]))


def test_the_cost_model_merges_a_chain_that_streams_weights():
    assert len(kernels(tiled(wide_layers()))) == 1
    for options in ({"merge": False}, {"warps": 8}, {"arch": "sm_80"}):
        assert len(kernels(tiled(wide_layers(), **options))) >= 8
    batched = [wl.TensorSpec(shape, bfloat16) for shape in [(8, 512, 2048), (512, 2048), (2048, 2048)]]
    assert len(kernels(tiled(wl.trace(recurrent, *batched)))) >= 8


def test_a_choice_to_merge_that_does_not_compile_is_undone(monkeypatch):
    monkeypatch.setattr(stages, "MAX_WORK_TILES", 100)
    assert wl.compile(wide_layers()).ir("tile").count("tile.grid") >= 8
    with pytest.raises(wl.CompileError, match="at most 100 work tiles"):
        wl.compile(wide_layers(), merge=True)


def test_neither_code_nor_workspace_grows_with_depth():
    def sizes(count):
        module = tiled(wl.trace(layers, *layer_arguments(count)), merge=True)
        (grid,) = kernels(module)
        return len(list(grid.walk())), len(all_of(host.AllocOp, module))

    assert sizes(5) == sizes(9)


def test_layers_of_unequal_strides_are_still_right():
    program, arguments = merged(layers), layer_arguments(4)
    wanted, arguments[3] = program.interpret(*arguments, level="graph"), np.tile(arguments[3], 2)[:, :64]
    assert_close(program.interpret(*arguments, level="ptx"), wanted)


def test_weights_past_the_room_for_tensor_maps_are_loaded_plainly(monkeypatch):
    monkeypatch.setattr(ordered, "MAX_LARGE_PARAMETERS", ordered.OTHER_PARAMETERS + 3 * 128)
    arguments = layer_arguments(5)
    program = wl.compile(wl.trace(layers, *arguments), merge=True)
    assert "async_copy.load" not in program.ir("async")
    assert_close(program.interpret(*arguments, level="async"), program.interpret(*arguments, level="graph"))


def test_weights_load_without_waiting_and_all_stages_share_one_ring_buffer():
    fast = merged(layers).ir("async").split("_strided")[0]
    loader, computer = fast.split('warp.role "compute"')
    assert "async_copy.load" in loader and "tile.wait" not in loader and "tile.wait" in computer
    assert len(re.findall(r"tile\.alloc .* slots", loader)) == 2  # The pool, and the tickets.


@pytest.mark.parametrize("function", GRAPHS)
def test_it_ends_when_only_its_last_block_is_ever_resident(function):
    program, arguments = merged(function), GRAPHS[function]()
    last = program.launches(*arguments)[0].grid[0] - 1
    found = program.interpret(*arguments, level="ptx", only_blocks=[last])
    assert_close(found, program.interpret(*arguments, level="graph"))


def replaced_once(pattern, new, text):
    """Each way to replace one match in the variant for aligned arrays, which comes first."""
    end = text.rfind("_strided") if "_strided" in text and "ptx.kernel" not in text else len(text)
    matches = [x for x in re.finditer(pattern, text) if x.start() < end]
    assert matches
    return [text[: x.start()] + x.expand(new) + text[x.end() :] for x in matches]


MUTANTS = [
    (layers, "tile", r".*tile\.wait.*", "", wl.RaceError),
    (layers, "tile", r".*tile\.atomic add.*", "", wl.DeadlockError),
    (layers, "tile", "order release", "order relaxed", wl.RaceError),
    (layers, "async", r".*tile\.wait.*", "", wl.RaceError),
    (layers, "async", r".*order release.*", "", wl.DeadlockError),
    (layers, "async", r".*tile\.store .*%counters.*", "", (wl.RaceError, wl.DeadlockError)),
    (layers, "async", r"(tile\.atomic_load %gate\S*)", r"\1 order relaxed", wl.RaceError),
    (layers, "async", r"warp\.sync role\n(.*order release)", r"\1", wl.RaceError),
    (recurrent, "async", r"(tile\.wait.*\n).*fence global.*", r"\1", wl.RaceError),
]


@pytest.mark.parametrize(("function", "level", "pattern", "new", "error"), MUTANTS)
def test_each_lost_wait_or_signal_is_found(function, level, pattern, new, error):
    for mutant in replaced_once(pattern, new, merged(function).ir(level)):
        with pytest.raises(error):
            interpreter.run(read(mutant), GRAPHS[function]())


@pytest.mark.parametrize(("old", "new"), [("ld.acquire", "ld.relaxed"), ("red.release.gpu", "red")])
def test_a_weakened_instruction_is_found(old, new):
    with pytest.raises(wl.RaceError):
        interpreter.run(read(merged(layers).ir("ptx").replace(old, new)), GRAPHS[layers]())


def test_explain_predicts_a_merged_kernel_and_describes_its_stages():
    report = wl.compile(wide_layers(), trap=False).explain()
    assert "merged into one" in str(report) and sum(x["launches"] for x in report.data["kernels"]) >= 8
    apart = sum(x["launches"] * x["seconds"] for x in report.data["kernels"])
    assert report.data["floor_seconds"] < report.data["seconds"] != apart


@wl.kernel
def hashed(x, out):
    for i in wl.grid(64):
        x[i] = i
    for i in wl.grid(64):
        out[i] = x[(i.to(wl.i32) * 2**30 + 2**30) // 2**27 % 61]


def test_an_index_that_overflows_waits_for_the_element_that_it_reads():
    ours, theirs = np.zeros((2, 2, 64), np.int32)
    hashed(*ours, merge=True)
    hashed(*theirs)
    assert np.array_equal(ours, theirs)


@wl.kernel
def counted(a, b, length, out):
    """The matmul's trip count is written before it runs, and again afterwards."""
    for _ in wl.grid(1):
        length[0] += 64
    for i in wl.grid(128, step=64):
        acc = wl.zeros((64, 64))
        for k in range(0, length[0], 64):
            acc += a.load((i, k), (64, 64)) @ b.load((k, 0), (64, 64))
        out.store((i, 0), acc)
    for _ in wl.grid(1):
        length[0] += 64


@pytest.mark.parametrize("start", [-64, 64])
def test_the_producer_may_read_a_length_that_other_stages_write(start):
    a, b = np.ones((128, 192), bfloat16), np.ones((192, 64), bfloat16)
    length, out = np.array([start], np.int32), np.empty((128, 64), np.float32)
    program = counted.compile(a, b, length, out, merge=True)
    program.interpret(a, b, length, out, level="async")
    assert (out == start + 64).all() and length[0] == start + 128
    program.interpret(np.asfortranarray(a), b, np.array([start], np.int32), out, level="async")
    text = program.ir("async")
    assert "async_copy.load" in text
    if start < 0:  # With no tile to load, only this wait puts the signal after the producer's read.
        mutant, count = re.subn(
            r".*mbarrier\.wait %answered.*\n((.*warp\.sync.*\n)?.*order release)", r"\1", text
        )
        with pytest.raises(wl.RaceError):
            assert count and interpreter.run(read(mutant), [a, b, np.array([start], np.int32), out])


@wl.kernel
def overwriting(x, indices):
    """Its kernels write what earlier ones read, and meet through a transpose, a gather and a scatter."""
    flipped, picked = wl.empty((32, 32), wl.i32), wl.empty(32, wl.i32, zeroed=True)
    for i, j in wl.grid((32, 32), step=(8, 16)):
        flipped.store((j, i), x.load((i, j), (8, 16)).T)
    for i in wl.grid(32, step=4):
        x.store((i, 0), flipped.load((31 - i - 3, 0), (4, 32)) + 1)
    for i in wl.grid(32, step=8):
        picked.atomic_add(indices.load(i, 8), x.gather((indices.load(i, 8) % 32, wl.arange(8) + i)))
    for i in wl.grid(32):
        flipped[i].store(0, x[i].load(0, 32) * picked[i])
    return flipped


def overwriting_arguments(seed=0):
    random = np.random.default_rng(seed)
    return random.integers(99, size=(32, 32), dtype=np.int32), random.integers(32, size=32, dtype=np.int32)


@pytest.mark.parametrize("level", ["tile", "async"])
def test_writes_wait_for_earlier_reads_and_indices_from_memory_are_safe(level):
    ours, theirs = overwriting_arguments(), overwriting_arguments()
    found = overwriting.compile(*ours, merge=True, blocks=5).interpret(*ours, level=level)
    assert np.array_equal(found, overwriting(*theirs)) and np.array_equal(ours[0], theirs[0])


def test_counters_survive_replays_and_two_streams(gpu_library):  # noqa: F811
    program, arguments = merged(layers), layer_arguments(4)
    wanted, on_gpu = program.interpret(*arguments, level="graph"), list(map(gpu_library.put, arguments))
    results = []
    for _ in range(2):
        with gpu_library.stream():
            results.append(program(*on_gpu))
    with gpu_library.capture() as replay:
        results.append(program(*on_gpu))
    for _ in range(2):
        replay()
    wl.synchronize()
    for result in results:
        assert_close(gpu_library.get(result), wanted)


def test_a_failed_call_ends_and_the_next_is_right(gpu_library):  # noqa: F811
    x, indices = overwriting_arguments()
    program = overwriting.compile(x, indices, merge=True, blocks=2, trap=False)
    with pytest.raises(wl.CheckError, match="out of bounds"):
        program(gpu_library.put(x), gpu_library.put(np.where(np.arange(32) == 9, 32, indices)))
        wl.synchronize()
    found = program(gpu_library.put(x), gpu_library.put(indices))
    assert np.array_equal(gpu_library.get(found), overwriting(x, indices))


@wl.kernel
def waiting(x):
    done = wl.empty(1, wl.i32, zeroed=True)
    for i in wl.grid(4):
        x[i] = 1
    for _ in wl.grid(4):
        done.signal(0)
        done.wait(0, 4)


@wl.kernel
def unsized(x):
    for _ in range(2):
        for i in wl.grid(x.shape[0]):
            x[i] += 1


@wl.kernel
def branching(x, twice):
    for i in wl.grid(4):
        x[i] += 1
    if twice:
        for i in wl.grid(4):
            x[i] += 1


@wl.kernel
def repeating(x, times):
    for _ in range(times):
        for i in wl.grid(4):
            x[i] += 1


def test_a_kernel_under_a_branch_runs_only_if_it_is_taken():
    for twice in (0, 1):
        x = np.zeros(4, np.int32)
        program = branching.compile(x, twice, merge=True)
        program(x, twice)
        assert (x == 1 + twice).all() and len(program.launches(x, twice)) == 1


@pytest.mark.parametrize(
    ("kernel", "extra", "reason"),
    [
        (waiting, (), "wait for others already"),
        (unsized, (), "not known until it is called"),
        (repeating, (2,), "bounds are constants"),
    ],
)
def test_what_cannot_be_merged_is_refused_with_its_reason(kernel, extra, reason):
    with pytest.raises(wl.CompileError, match=rf"test_merge\.py:\d+.*{reason}.*merge=False"):
        kernel.compile(np.zeros(4, np.int32), *extra, merge=True)


VIEW = """
func.func @f() {{
  %a = host.alloc () : !tile.view<4x6x5xi32>
  {constants}
  %v = tile.view %a offset %offset sizes [%rows, %columns] strides [%pitch, %stride] : !tile.view<3x4xi32>
  tile.grid "g" (%i, %j) to (%rows, %columns) step (%one, %two) {{
    %x = tile.load %v[%i, %j] axes [1] : !tile.reg<3xi32>
  }}
  func.return
}}"""


def test_a_footprint_holds_every_element_that_a_strided_view_reaches():
    exact = 0
    for offset, pitch, stride in product((0, 3, 28), (0, 5, 7, 30), (1, 2, 5, 9)):
        numbers = dict(offset=offset, pitch=pitch, stride=stride, rows=3, columns=4, one=1, two=2)
        constants = "\n".join(f"%{name} = arith.constant {x} : index" for name, x in numbers.items())
        (grid,) = all_of(tile.GridOp, read(VIEW.format(constants=constants)))
        (footprint,) = footprints_of(grid, [3, 2])
        for number, (i, j) in enumerate(product(range(3), (0, 2))):
            reached = np.transpose(
                np.unravel_index(offset + i * pitch + np.arange(j, min(j + 3, 4)) * stride, (4, 6, 5))
            )
            assert ((footprint.low[number] <= reached) & (reached <= footprint.high[number])).all()
            exact += np.array_equal([footprint.low[number], footprint.high[number]], reached[[0, -1]])
    assert exact > 100
