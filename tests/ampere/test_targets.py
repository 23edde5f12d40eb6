"""What a target lacks is refused by name, the target follows the card, and the checker guards the groups."""

import re
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import warploom as wl
from warploom import kernels
from warploom.dialects import host
from warploom.dialects.reader import read
from warploom.hardware import cost, tile_selection
from warploom.hardware.architectures import architecture, best_for
from warploom.interpreter import run

from ..support.fake_gpu import FakeGpu
from ..support.matmuls import Matmul
from ..support.mutants import mutants
from ..support.ptxas import assemble

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("capability", "name"),
    [((7, 5), None), ((8, 0), "sm_80"), ((8, 7), "sm_86"), ((9, 0), "sm_90a"), ((12, 0), "sm_120a")],
)
def test_a_card_gets_the_latest_target_that_it_runs(capability, name):
    assert best_for(capability) == (name and architecture(name))


def test_later_cards_run_only_the_portable_targets():
    runs = [name for name in ("sm_80", "sm_89", "sm_90a", "sm_120a") if architecture(name).runs_on((10, 0))]
    assert runs == ["sm_80", "sm_89"]


def test_the_default_target_is_the_cards(monkeypatch):
    case = Matmul(64, 64, 64)
    with FakeGpu(capability=(8, 6)).installed(monkeypatch):
        ptx = wl.compile(case.source).ptx
    assert ".target sm_86" in ptx and "griddepcontrol" not in ptx


@pytest.mark.parametrize(("name", "rows"), [("sm_80", 256), ("sm_86", 128), ("sm_89", 128), ("sm_120a", 128)])
def test_a_large_matmul_gets_a_large_tile(name, rows):
    assert tile_selection.best(cost.MatmulProblem(8192, 8192, 8192), architecture(name)) == cost.MatmulConfig(
        cost.TileShape(rows, 128, 64)
    )


def test_a_cluster_is_refused():
    with pytest.raises(wl.CompileError, match="sm_80 has no clusters; compile for sm_90a, sm_100a, sm_120a"):
        wl.compile(EXAMPLES / "matmul.mlir", arch="sm_80", cluster=2)


def test_a_kernel_written_for_hopper_is_refused():
    source = (EXAMPLES / "async_matmul.mlir").read_text()
    with pytest.raises(wl.CompileError, match=r"sm_89 has no (wgmma|clusters); compile for sm_90a"):
        wl.compile(source, arch="sm_89", stages=None)


def test_fp8_is_refused_before_ada():
    x = np.zeros(64, float8_e4m3fn)
    with pytest.raises(wl.CompileError, match=r"\.py:\d+.*sm_86 has no fp8 conversions; compile for sm_89, "):
        kernels.add.compile(x, x, arch="sm_86")
    x = np.zeros((4096, 4096), float8_e4m3fn)
    with pytest.raises(wl.CompileError, match=r"\.py:\d+.*sm_86 has no fp8 MMA; compile for sm_89, "):
        kernels.matmul.compile(x, x.T, arch="sm_86")


@pytest.mark.parametrize("name", ["sm_90a", "sm_100a"])
def test_int4_is_refused_where_warps_do_not_multiply(name):
    x = np.zeros((64, 64), np.int8)
    with pytest.raises(wl.CompileError, match=rf"\.py:\d+.*{name} has no int4 MMA; compile for sm_80, "):
        kernels.matmul.compile(x, x, int4=True, arch=name)


def test_int4_must_be_packed_in_bytes():
    @wl.kernel
    def mixed(a, b, c):
        c.store((0, 0), wl.dot(a.load((0, 0), (64, 64)), b.load((0, 0), (64, 64)), int4=True))

    signed, unsigned, wide = (np.zeros((64, 64), dtype) for dtype in (np.int8, np.uint8, np.int32))
    with pytest.raises(wl.CompileError, match="pack 4-bit integers in pairs"):
        mixed.compile(signed, unsigned, wide, arch="sm_80")
    with pytest.raises(wl.ArgumentError, match="hold int32; for `int4`, pack them in pairs"):
        kernels.matmul(wide, wide, int4=True)


def test_each_target_has_its_own_shared_memory():
    with pytest.raises(wl.CompileError, match="a block has 101376; use at most 2 stages"):
        wl.compile(EXAMPLES / "matmul.mlir", arch="sm_86", tile=(128, 256, 64), stages=3)


def test_a_step_of_the_matmul_follows_the_barrier_at_once():
    text = wl.compile(EXAMPLES / "matmul.mlir", arch="sm_80", tile=(128, 128, 64)).ir("async")
    loop = text[text.index("scf.for") : text.index("scf.yield")]
    steps = re.findall(r"warp\.sync|tile\.read|mma\.sync", loop)
    assert steps == ["warp.sync", *["tile.read", "tile.read", "mma.sync"] * 4]


def test_the_checker_reports_every_mutant_of_the_groups():
    case = Matmul(128, 64, 320, result="bf16")  # One block takes both tiles, and goes round the ring in each.
    module = read(wl.compile(case.source, arch="sm_80", tile=(64, 64, 64), stages=3, blocks=1).ir("async"))
    launch = next(op for op in module.walk() if isinstance(op, host.LaunchOp))
    survivors = []
    for mutant in (every := list(mutants(module, launch))):
        try:
            run(mutant.module, case.inputs())
            survivors.append(f"{mutant.op.name} {mutant.change}")
        except wl.CheckError:
            pass
    # The barriers of the store that follows do the work of the one after the loop.
    assert len(every) > 8 and survivors == ["warp.sync deleted", "warp.sync `scope` narrowed"]


BY_HAND = """
func.func @by_hand(%any: !tile.view<64x64xbf16>, %out: !tile.view<64x64xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %a = tile.assume %any unit 1 align 16 : !tile.view<64x64xbf16>
  host.launch "square" blocks %c1 warps 8 {
    %ring = tile.alloc "a" slots 2 : !tile.shared<64x64xbf16, panels 128 along 1>
    %tiles = channel.create "tiles" depth 2 over (%ring)
    warp.role "load" warps 4 {
      %slot = channel.acquire %tiles as producer
      %free = tile.slot %ring[%slot] : !tile.shared<64x64xbf16, panels 128 along 1>
      tile.fetch %a[%c0, %c0] axes [0, 1] into %free
      channel.release %tiles[%slot] as producer
    }
    warp.role "compute" warps 4 {
      %slot = channel.acquire %tiles as consumer
      %full = tile.slot %ring[%slot] : !tile.shared<64x64xbf16, panels 128 along 1>
      %left = tile.read %full[%c0, %c0] : !tile.reg<64x64xbf16>
      %right = tile.read %full[%c0, %c0] : !tile.reg<64x64xbf16>
      %product = mma.sync %left, %right : !tile.reg<64x64xf32>
      channel.release %tiles[%slot] as consumer
      tile.store %product, %out[%c0, %c0] axes [0, 1]
    }
  }
  func.return
}
"""


@pytest.mark.parametrize("name", ["sm_80", "sm_120a"])
def test_roles_and_fragments_written_by_hand(name):
    program = wl.compile(BY_HAND, arch=name)
    assert ("mbarrier.test_wait" in program.ptx) == (name == "sm_80") and "ldmatrix" in program.ptx
    assemble(program.ptx)
    a, out = np.random.default_rng(0).integers(-2, 3, (64, 64)), np.zeros((64, 64), np.float32)
    program.interpret(a.astype(bfloat16), out, level="ptx")
    np.testing.assert_array_equal(out, a @ a)
