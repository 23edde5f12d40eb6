"""The `loops` dialect loses nothing on its way through text, and means what the graph does at every stage."""

import numpy as np
import pytest
from xdsl.dialects.builtin import StringAttr

import warploom as wl
from warploom import interpreter
from warploom.dialects.levels import entry_of
from warploom.dialects.location import NAME
from warploom.dialects.reader import parse, read
from warploom.dialects.registry import context
from warploom.dialects.writer import write
from warploom.errors import CheckError
from warploom.interpreter import loops
from warploom.passes.graph import GraphToTile, Inline, Unnest

from ..support import corpus
from ..support.commands import command
from ..support.graphs import THOROUGH, assert_close, normal
from . import test_control, test_fusion, test_in_place, test_ops, test_schedules
from .test_schedules import force  # noqa: F401 (a fixture)


def some(names, *usual):
    return list(names) if THOROUGH else usual


def stages_of(source):
    """The parsed text after each step. Asserts that the last is what `graph-to-tile` makes in one go."""
    direct, ctx = read(source), context()
    for step in (Inline(), Unnest()):
        step.apply(ctx, direct)
    stages = [direct.clone()]
    GraphToTile().apply(ctx, direct)
    for step in GraphToTile().steps():
        step.apply(ctx, module := stages[-1].clone())
        stages.append(parse(write(module, locations=True), step.name))
    assert write(module) == write(direct)
    return stages[1:-1]


def check(source, *arguments):
    written = [x.copy() for x in arguments]
    wanted = [*interpreter.run(read(source), written), *written]
    for module in (stages := stages_of(source)):
        written = [x.copy() for x in arguments]
        for pair in zip([*interpreter.run(module, written), *written], wanted, strict=True):
            assert_close(*pair)
    return write(stages[-1])


SLOW = ("bert_block", "llama_layer", "hand_memref_gemv", "conv_relu", "resnet_block")


@pytest.mark.parametrize("name", [name for name in corpus.NAMES if THOROUGH or not name.startswith(SLOW)])
def test_corpus(name):
    for module in stages_of(corpus.path_of(name)):
        inputs = corpus.inputs_of(name)
        corpus.check(name, inputs, interpreter.run(module, inputs))


@pytest.mark.parametrize("name", test_ops.PROGRAMS)
def test_programs_of_every_kind_of_op(name):
    check(source := test_ops.PROGRAMS[name], *test_ops.arguments_for(entry_of(read(source))))


@pytest.mark.parametrize("name", test_control.PROGRAMS)
def test_control_flow_survives_printing(name):
    stages_of(test_control.PROGRAMS[name])


@pytest.mark.parametrize("name", some(test_fusion.CASES, "shared operand", "heads", "positions"))
def test_fused_kernels(name):
    function, shapes, _ = test_fusion.CASES[name]
    arrays = normal(*shapes, dtype=np.float16)
    check(wl.trace(function, *arrays), *arrays)


@pytest.mark.parametrize("body", test_in_place.BODIES)
def test_scatters_whose_places_repeat(body):
    updates, whole = normal((20, 6), (9, 6))
    indices = np.random.default_rng(0).choice(9, (20, 1))
    check(test_in_place.scatter(body, 20, 9, 6, kind="memref"), updates, indices, whole)


@pytest.mark.parametrize("name", some(test_schedules.SPLIT, "softmax", "several axes", "cumsum", "one query"))
def test_split_kernels(name, force):  # noqa: F811
    force(test_schedules.in_pieces_of(128))
    function, shapes, dtype = test_schedules.SPLIT[name]
    arrays = normal(*shapes, dtype=dtype)
    assert "loops.split" in check(wl.trace(function, *arrays), *arrays)


@pytest.mark.parametrize("name", some(test_schedules.STAGED, "all odd", "concatenation", "vector"))
def test_kernels_whose_parts_are_stored(name, force):  # noqa: F811
    rewrite, function, shapes = test_schedules.STAGED[name]
    applied = force(lambda kernel, search: rewrite(kernel, search.temporaries))
    arrays = normal(*shapes, dtype=np.float16)
    check(wl.trace(function, *arrays), *arrays)
    assert applied


def test_kernels_keep_the_names_that_a_front_end_gave():
    module = read(wl.trace(np.exp, wl.TensorSpec([70], np.float32)))
    for op in entry_of(module).body.ops:
        op.attributes[NAME] = StringAttr("layers.3.mlp.gate")
    assert 'tile.grid "layers_mlp_gate"' in wl.compile(stages_of(module)[-1]).ir("tile")


def test_shared_launches():
    arrays = normal((3000,), (40, 50))
    assert "loops.launch" in check(wl.trace(lambda a, b: (a + 1, b * 2), *arrays), *arrays)


def test_each_variant():
    stages = stages_of(wl.trace(lambda x: x.sum(axis=1), wl.TensorSpec([None, None], np.float32)))
    assert "loops.variants" in write(stages[-1])
    for x in normal((0, 5), (3, 0), (5000, 9), (70, 300), (2, 40000)):
        assert_close(*interpreter.run(stages[-1], [x]), x.sum(axis=1))


def test_a_large_reduction_is_interpreted_in_parts(monkeypatch):
    monkeypatch.setattr(loops, "MAX_ELEMENTS", 50)
    (x,) = normal((7, 33, 5))
    check(wl.trace(lambda x: np.exp(x).sum(axis=(1, 2)), x), x)


def test_a_failed_check_is_reported_at_every_stage():
    updates, whole = normal((2, 6), (9, 6))
    for module in stages_of(test_in_place.scatter("add", 2, 9, 6)):
        with pytest.raises(
            CheckError, match=r"<text>:3:\d+: .*an index of tm_tensor.scatter is out of range"
        ):
            interpreter.run(module, [updates, np.array([[1], [9]]), whole])


ROW_SUMS = """
func.func @sums(%x: !tile.view<?x?xf32>) -> !tile.view<?xf32> attributes {loops.stage = "scheduled"} {
  %m = tile.dim %x, 0
  %n = tile.dim %x, 1
  %i = loops.axis p0 to %m
  %k = loops.axis r0 to %n
  %out = loops.buffer (%m) : !tile.view<?xf32>
  loops.kernel "sums" (%i) {
    loops.schedule grid (%i) tile (%i, %k) by [4, 64] layout (%i, %k) whole (%k)
    %term = loops.load %x[%i, %k] : f32
    %sum = loops.reduce add %term over (%k) : f32
    loops.store %sum, %out[%i]
  }
  return %out : !tile.view<?xf32>
}
"""


@pytest.mark.parametrize("level", ["graph", "tile", "ptx"])
def test_a_schedule_written_by_hand_compiles(level):
    (x,) = normal((9, 50))
    program = wl.compile(ROW_SUMS)
    assert_close(program.interpret(x, level=level), x.sum(axis=1))
    assert "!tile.reg<4x64xf32>" in program.ir("tile")


def test_a_program_in_the_dialect_can_be_explained():
    assert wl.compile(ROW_SUMS).explain(*normal((9, 50))).data["seconds"] > 0


def test_a_tile_that_does_not_cover_its_whole_axis_is_an_error():
    with pytest.raises(CheckError, match="takes r0 to fit one tile, but that axis has 65 indices"):
        interpreter.run(read(ROW_SUMS), normal((9, 65)))


@pytest.mark.parametrize("stage", range(3))
def test_the_tools_take_up_a_file_at_any_stage(stage, tmp_path):
    (file := tmp_path / "f.mlir").write_text(write(stages_of(corpus.path_of("layernorm_f32"))[stage]))
    assert "check passed" in command("warploom-run", str(file), "--check", "--device", "cpu").stdout


def test_bisect_names_the_step_at_fault(tmp_path, monkeypatch):
    (file := tmp_path / "f.mlir").write_text(write(wl.trace(np.exp, wl.TensorSpec([70], np.float32))))

    def lose_the_kernels(plan, *_):
        plan.block.steps.clear()

    monkeypatch.setattr("warploom.passes.graph.to_tile.schedule", lose_the_kernels)
    outcome = command("warploom-run", str(file), "--bisect")
    assert "loops-fuse: the results agree" in outcome.stdout
    assert "the first pass at fault is loops-schedule" in outcome.stderr
