"""The cost model's choices, split sums, swapped operands and the variants for `?` shapes."""

import re
from operator import truediv

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom.dialects import host
from warploom.dialects.reader import read
from warploom.hardware import cost, tile_selection
from warploom.hardware.architectures import ARCHITECTURES, architecture
from warploom.hardware.cost import MatmulProblem
from warploom.kernel_library.heights import Heights
from warploom.passes.graph.algebra.nodes import index, known
from warploom.passes.graph.scheduling.matmul_tiles import Extents, _time

from ..support.kernels import run_on_cpu, run_on_gpu
from ..support.matmuls import LEVELS, Matmul, assert_same, check
from ..support.ptxas import assemble

HOPPER = architecture("sm_90a")
PLACES = pytest.mark.parametrize("run", [run_on_cpu, pytest.param(run_on_gpu, marks=pytest.mark.gpu)])


def small_integers(*shape, dtype=ml_dtypes.bfloat16):
    return np.random.default_rng(sum(shape)).integers(-2, 3, shape).astype(dtype)


def test_large_matmuls_get_the_largest_tile_that_fills_the_last_wave():
    assert tile_selection.best(MatmulProblem(4096, 4096, 4096), HOPPER)[:2] == ((128, 256, 64), 1)
    tile = tile_selection.best(MatmulProblem(3072, 3072, 3072), HOPPER).tile
    assert 3072 % tile.rows == 3072 % tile.columns == 0 and tile.rows * tile.columns != 128 * 256


def test_only_known_extents_and_a_light_epilogue_get_a_tailored_tile():
    def tile_for(function, rows):
        a, b = wl.TensorSpec((rows, 4096), np.float16), wl.TensorSpec((4096, 6144), np.float16)
        module = read(wl.compile(wl.trace(function, a, b), arch="sm_90a").ir("tile"))
        return {(*op.result.type.shape, 1) for op in module.walk() if op.name == "tile.matmul"}

    def heavy(a, b):
        x = a @ b
        return x * (1 + np.tanh(x + x * x * x))

    tailored = set(tile_selection.TAILORED_SHAPES)
    assert tile_for(np.matmul, 4096) <= tailored
    assert tailored.isdisjoint(tile_for(np.matmul, None) | tile_for(heavy, 4096))


def test_unaligned_rows_are_multicast_even_if_that_leaves_a_block_spare():
    assert tile_selection.best(MatmulProblem(4904, 4904, 4904), HOPPER).cluster == 2


def test_few_rows_are_swapped_and_few_tiles_are_split():
    thin = tile_selection.best(MatmulProblem(16, 14336, 4096), HOPPER)
    assert cost.swaps(*thin.tile[:2])
    assert cost.estimate(MatmulProblem(16, 14336, 4096), thin, HOPPER).limit == "memory"
    assert tile_selection.best(MatmulProblem(256, 256, 32768), HOPPER).split >= 8
    assert tile_selection.best(MatmulProblem(256, 256, 32768, batch=64), HOPPER).split == 1


@pytest.mark.parametrize(
    ("extents", "streamed"), [((16, 4096, 1024), {"b"}), ((8192, 64, 1024), {"a"}), ((4096, 4096, 64), set())]
)
def test_an_operand_that_is_read_once_is_not_kept_in_l2(extents, streamed):
    text = Matmul(*extents, result="bf16", options={"cluster": 1}).compile().ir("async")
    assert set(re.findall(r"async_copy.load %(.)_map.* once$", text, re.MULTILINE)) == streamed


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("extents", [(0, 0, 0), (1, 1, 1), (8, 2**31 - 1, 8), (8, 8, 2**31 - 1)])
def test_every_problem_has_a_choice(arch, extents):
    problem, target = MatmulProblem(*extents), architecture(arch)
    choice = tile_selection.best(problem, target)
    assert (
        choice.tile in tile_selection.tiles(problem, target) and 1 <= choice.split <= tile_selection.MAX_SPLIT
    )


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_target_gives_a_large_matmul_a_large_tile(arch):
    tile, split, _ = tile_selection.best(MatmulProblem(8192, 8192, 8192), architecture(arch))
    assert min(tile.rows, tile.columns) >= 128 and split == 1


@pytest.mark.parametrize("options", [{"warps": 4}, {"stages": 7}, {"warps": 12}], ids=str)
def test_the_default_tile_suits_the_other_overrides(options):
    text = Matmul(4096, 4096, 4096, result="bf16", options=options).compile().ir("async")
    assert (
        f"slots {options['stages']}" in text if "stages" in options else f"warps {options['warps']} " in text
    )


CASES = pytest.mark.parametrize(
    "case",
    [
        Matmul(16, 136, 264, result="bf16", epilogue="bias", options={"tile": (16, 64, 128)}),
        Matmul(1, 520, 512, result="bf16", epilogue="bias"),
        Matmul(5, 72, 200, b="nk", accumulates=True, options={"tile": (8, 64, 64), "split": 3}),
        Matmul(70, 67, 136, "f16", "f16", epilogue="alpha_beta", options={"tile": (64, 64, 64), "split": 5}),
        Matmul(130, 136, 64, result="bf16", dynamic="mnk", options={"tile": (128, 128, 64), "blocks": 2}),
        # Computed transposed, and turned back through shared memory.
        Matmul(168, 264, 72, result="bf16", epilogue="bias", options={"tile": (160, 256, 64), "cluster": 2}),
        Matmul(96, 131, 64, epilogue="alpha_beta", options={"tile": (88, 128, 64), "blocks": 1}),
        Matmul(144, 256, 64, result="bf16", options={"tile": (136, 256, 64), "blocks": 1}),
        Matmul(216, 192, 128, b="nk", options={"tile": (208, 192, 64), "split": 2}),
        Matmul(392, 136, 64, result="bf16", options={"tile": (200, 256, 64), "blocks": 1}),  # In two chunks.
        Matmul(
            80, 256, 64, options={"tile": (72, 256, 64), "warps": 4, "blocks": 1}
        ),  # Two panels to a warp.
        # One instruction of this width would take more registers than a thread of so many starts with.
        Matmul(72, 208, 64, result="bf16", options={"tile": (192, 208, 32)}),
    ],
    ids=str,
)


@CASES
def test_every_level(case):
    program = case.compile()
    check(case, program, LEVELS)
    assemble(program.ptx)


@CASES
@pytest.mark.gpu
def test_on_the_gpu(case):
    check(case, case.compile(arch=None), ["gpu"])


def test_the_workspace_is_the_output_in_f32_times_the_split():
    program = Matmul(3, 200, 4096, result="bf16", options={"tile": (16, 64, 64), "split": 6}).compile()
    shapes = {op.result.type.shape for op in read(program.ir("async")).walk() if isinstance(op, host.AllocOp)}
    assert shapes == {(3, 200), (6, 3, 200)}


@pytest.mark.parametrize("level", ["tile", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_unknown_extents_pick_a_variant_at_each_call(level):
    program, names = Matmul(1, 1, 1, dynamic="mnk").compile(), []
    for extents in [(8, 512, 64), (2048, 2048, 64), (9, 9, 9), (0, 8, 8), (8, 8, 0)]:
        case = Matmul(*extents, dynamic="mnk")
        check(case, program, [level])
        names.append(tuple(launch.name for launch in program.launches(*case.inputs())))
    assert len(set(names[:3])) == 3 and "strided" in names[2][0]


@pytest.mark.parametrize("level", ["ptx", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_unknown_extents_split_k_when_it_is_long(level):
    program, case = Matmul(1, 1, 1, dynamic="mnk").compile(), Matmul(8, 24, 4104, dynamic="mnk")
    check(case, program, [level])
    assert [launch.name.startswith("sum_") for launch in program.launches(*case.inputs())] == [False, True]


@pytest.mark.parametrize("order", [1, -1])
def test_many_heights_need_few_kernels_and_lose_little(order):
    target, problem = architecture("sm_90a"), cost.MatmulProblem(1, 4096, 4096, left_k_major=True)
    heights, family = np.geomspace(1, 16384, 200).astype(int).tolist(), Heights(problem, target, None, None)
    choices = {rows: family.choice(rows) for rows in heights[::order]}
    assert sum(1 + (choice.split > 1) for choice in set(choices.values())) <= 12
    assert all(family.choice(rows) == choice for rows, choice in choices.items())
    for n, rows in enumerate(heights[::order][::20]):
        own = problem._replace(rows=rows)
        best = cost.seconds(own, tile_selection.best(own, target), target)
        assert cost.seconds(own, choices[rows], target) <= best * (1.2 if n else 1)


def test_any_shape_has_a_variant_that_is_nearly_as_quick_as_the_best():
    target, likeliest, ratios = architecture("sm_90a"), MatmulProblem(4080, 4080, 4096), []
    for extents in (8 * 2 ** np.random.default_rng(0).uniform(3, 11, (12, 3))).astype(int) // 8 * 8:
        problem, given = MatmulProblem(*extents.tolist()), Extents(*map(index, extents.tolist()), index(1))
        formulas = {x: known(_time(likeliest, x, given, target)) for x in tile_selection.FOR_ANY_SHAPE}
        times = (tile_selection.best(problem, target), min(formulas, key=formulas.get))
        ratios.append(truediv(*(cost.seconds(problem, x, target) for x in times)))
    assert min(ratios) > 0.85 and np.mean(ratios) > 0.97


def test_the_variant_that_shares_its_loads_is_picked_sooner_for_unaligned_rows():
    program = Matmul(1, 1, 1, dynamic="mnk").compile()
    aligned, unaligned = (
        program.launches(*Matmul(*extents).inputs())[0] for extents in [(1024, 512, 1024), (1024, 520, 1032)]
    )
    assert "multicast" in unaligned.ptx and "multicast" not in aligned.ptx


@wl.kernel
def gated(a, b, c, scale, out):
    """Two sums, and an epilogue that needs its coordinates and overwrites what it reads."""
    for i, j in wl.grid(out.shape, step=(64, 64)):
        first, second = wl.zeros((64, 64), wl.f32), wl.full((64, 64), 1.0, wl.f32)
        for k in range(0, a.shape[1], 64):
            left = a.load((i, k), (64, 64))
            first += left @ b.load((k, j), (64, 64))
            second += left @ c.load((k, j), (64, 64))
        rows = (i + wl.arange(64))[:, None].astype(wl.f32)
        out.store((i, j), first * second * scale.load(i, 64)[:, None] + rows + out.load((i, j), (64, 64)))


@PLACES
def test_several_accumulators_with_an_epilogue_are_split(run):
    a, b, c = small_integers(70, 200), small_integers(200, 72), small_integers(201, 72)[1:]
    scale, out = small_integers(70, dtype=np.float32), small_integers(70, 72, dtype=np.float32)
    wide, first, second = (x.astype(np.float32) for x in (a, b, c))
    expected = (
        (wide @ first) * (1 + wide @ second) * scale[:, None] + np.arange(70, dtype="f4")[:, None] + out
    )
    run(gated, a, b, c, scale, out, split=3)
    assert_same(out, expected)


@wl.kernel
def centred_sums(x, out, BEGIN: wl.Const):
    """No product, a grid of one axis, and an epilogue that mixes rows."""
    for j in wl.grid(out.shape[1], step=32, split=4):
        total = wl.zeros((8, 32), wl.i32)
        for k in range(BEGIN, x.shape[0], 8):
            total += x.load((k, j), (8, 32))
        out.store((0, j), total - total.max(axis=0, keepdims=True))


@PLACES
def test_any_accumulator_can_be_split_even_into_more_parts_than_it_has_steps(run):
    x, out = small_integers(27, 40, dtype=np.int32), np.zeros((8, 40), np.int32)
    run(centred_sums, x, out, BEGIN=3)
    sums = x[3:].reshape(3, 8, 40).sum(0, dtype=np.int32)
    assert_same(out, sums - sums.max(0))
    assert len(centred_sums.compile(x, out, BEGIN=3).launches(x, out)) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [((256, 32768), (32768, 256)), ((3, 1, 4096), (3, 4096, 520))], ids=str)
def test_equal_calls_give_equal_bits(shapes):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype(np.float16) for shape in shapes)
    first, *others = (run_on_gpu(wl.kernels.matmul, a, b, out_dtype=np.float32) for _ in range(5))
    np.testing.assert_allclose(first, a.astype(np.float64) @ b.astype(np.float64), atol=0.05)
    for other in others:
        assert_same(other, first)
