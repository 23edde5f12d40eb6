"""`warploom-explain` and `Program.explain`, as their users see them."""

import json
import linecache
from html.parser import HTMLParser
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom.explain import resources, sampled_simulation, subject
from warploom.tools.bench.sources import gemm

from ..support.commands import command

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def without_ptxas(monkeypatch, request):
    if "ptxas" not in request.node.name:
        monkeypatch.setattr(resources, "find_ptxas", lambda: None)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def accesses(report):
    (kernel,) = report.data["kernels"]
    return {x["instruction"].partition(".v")[0].removesuffix(".b32"): x for x in kernel["accesses"]}


def test_a_large_matmul(tmp_path):
    source, data, html = (tmp_path / name for name in ("big.mlir", "big.json", "big.html"))
    source.write_text(gemm(8192, 8192, 8192))
    outcome = command("warploom-explain", source, "--tile", "128,256,64", "--json", data, "-o", html)
    assert outcome.status == 0 and "bound by tensor cores" in outcome.stdout
    figures = json.loads(data.read_text())
    (kernel,) = figures["kernels"]
    assert figures["flops"] == kernel["tensor_flops"] == 2 * 8192**3
    assert kernel["bytes"] == 3 * 2 * 8192**2
    assert 1 < figures["seconds"] / (figures["flops"] / kernel["peak_flops_per_second"]) < 1.1
    assert kernel["resident_blocks"] == 1
    assert [x["tile"] for x in kernel["tiles"] if x["chosen"]] == ["128x256x64"]
    assert {x["waiting_for"] for x in kernel["stalls"]} >= {"an mbarrier", "MMAs"}
    page = Page(html.read_text())
    assert "svg" in page.tags and not page.attributes & {"src", "href"}
    assert all(
        x in page.text for x in ("%sums = linalg.generic", "tile.grid", "warp.role", "wgmma.mma_async")
    )


def test_shapes_come_from_the_arguments():
    program = wl.compile(gemm(None, None, None))
    a, b = np.zeros((200, 136), ml_dtypes.bfloat16), np.zeros((136, 72), ml_dtypes.bfloat16)
    report = program.explain(a, b)
    assert report.data["flops"] == 2 * 200 * 136 * 72  # The padding of ragged tiles does not count...
    assert report.data["kernels"][0]["tensor_flops"] > report.data["flops"]  # ...though it is computed.
    assert "general variant" not in repr(report)
    assert "general variant" in repr(program.explain(a[:, :131], b[:131]))
    assert program.explain(a[:0], b).data["kernels"] == []
    assert "every `?` is taken to be 4096" in repr(program.explain())
    with pytest.raises(wl.ArgumentError, match="in place of arguments"):
        program.explain(a, b, size=8)


@pytest.mark.parametrize(("entry", "ways"), [("plain", 8), ("padded", 1), ("swizzled", 1)])
def test_the_conflicts_of_a_transpose(entry, ways):
    report = wl.compile(EXAMPLES / "transposes.mlir", entry=entry).explain()
    found, size = accesses(report), 4 * 1024**2
    assert found["ld.global"]["sectors"] == found["st.global"]["sectors"] == size / 32
    assert found["st.shared"]["conflicts"] == 0
    assert found["ld.shared"]["wavefronts"] == ways * size / 128
    assert ("8-way bank conflicts" in repr(report)) == (ways == 8)
    line = int(found["ld.shared"]["location"].split(":")[-2])
    assert "tile.read" in (EXAMPLES / "transposes.mlir").read_text().split("\n")[line - 1]


def test_a_strided_array_wastes_sectors():
    x = np.zeros((1024, 8192), np.float32)[:, ::8]
    report = wl.compile(EXAMPLES / "transposes.mlir", entry="padded").explain(x)
    assert accesses(report)["ld.global"]["sectors"] == x.size
    assert "uses 12% of its sectors" in repr(report)


def test_registers_come_from_ptxas():
    if not resources.find_ptxas():
        pytest.skip("there is no ptxas")
    (kernel,) = wl.compile(EXAMPLES / "transposes.mlir", entry="plain").explain().data["kernels"]
    assert 8 < kernel["registers"] <= 64 and kernel["spilled_bytes"] == 0


def test_loops_that_are_cut_short_count_the_same(monkeypatch):
    program = wl.compile(gemm(1024, 1024, 2048), tile=(128, 128, 64), blocks=4)
    monkeypatch.setattr(sampled_simulation, "LOGGED_STEPS", 10**7)
    (whole,) = program.explain().data["kernels"]
    monkeypatch.setattr(sampled_simulation, "LOGGED_STEPS", 30_000)
    monkeypatch.setattr(sampled_simulation, "COUNTED_STEPS", 5_000)
    (cut,) = program.explain().data["kernels"]
    assert cut["timeline_seconds"] < whole["timeline_seconds"] / 2
    assert cut["tensor_flops"] == whole["tensor_flops"] == 2 * 1024 * 1024 * 2048
    assert cut["seconds"] == pytest.approx(whole["seconds"], rel=0.1)


def test_a_fused_kernel_names_its_ops_and_their_lines():
    source = Path(__file__).parents[1] / "data" / "corpus" / "rmsnorm_residual_bf16.mlir"
    (kernel,) = wl.compile(source).explain().data["kernels"]
    assert {"linalg.generic (addf)", "linalg.generic (rsqrt)"} <= {x["op"] for x in kernel["fused"]}
    loads, stores = (
        {x["location"] for x in kernel["accesses"] if x["instruction"].startswith(f"{verb}.global")}
        for verb in ("ld", "st")
    )
    assert len(loads) > 1 and loads | stores <= {x["location"] for x in kernel["fused"]}


def test_a_shallow_ring_is_predicted_to_stall():
    shallow, deep = (
        wl.compile(gemm(4096, 4096, 4096), tile=(128, 256, 64), stages=n).explain() for n in (2, 4)
    )
    assert shallow.data["seconds"] > 1.15 * deep.data["seconds"]


def test_names_and_source_stay_text(tmp_path):
    markup = "</style></svg><script>alert(1)</script><img src=x onerror=y>"
    text = (EXAMPLES / "transposes.mlir").read_text().replace('"tile"', f'"{markup}"')
    source = tmp_path / "<b id=é>&.mlir"
    source.write_text(text.replace("warp.sync role", f"warp.sync role // {markup}"), "utf-8")
    report = wl.compile(source, entry="plain").explain()
    for page in map(Page, (report.html(), report._repr_html_())):
        assert not page.tags & {"script", "img", "b"}
        assert f"warp.sync role // {markup}" in page.text and f"{source.name}:28" in page.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arch", "sm_1"], "unknown arch"),
        (["--machine", "abacus"], "abacus"),
        (["--shape", "in0=3x3"], "cannot have the shape"),
        (["-o", "/nowhere/report.html"], "cannot write"),
    ],
)
def test_refusals(flags, message):
    outcome = command("warploom-explain", EXAMPLES / "transposes.mlir", "--entry", "plain", *flags)
    assert outcome.status and message in outcome.stderr and outcome.stderr.count("\n") == 1


def test_times_are_for_the_named_card_or_the_one_at_hand(monkeypatch):
    x = np.zeros((4096, 4096), np.float32)
    program = wl.kernels.add.compile(x, x, arch="sm_90a")

    def rate(present, **card):
        monkeypatch.setattr(subject, "card_name", lambda: present)
        data = program.explain(x, x, **card).data
        return data["card"], round(data["bytes"] / data["kernels"][0]["limits"]["memory"] / 1e12)

    assert rate(None) == rate("NVIDIA L4") == rate("NVIDIA H200", card="H100") == ("H100", 3)
    assert rate("NVIDIA H200") == rate(None, card="h200") == ("H200", 4)
    with pytest.raises(wl.ArgumentError, match="choose from H100, H200"):
        rate(None, card="T4")


@pytest.mark.parametrize("options", [{"tile": (128, 256, 64), "cluster": 2}, {"tile": (64, 32, 128)}])
def test_blocks_that_schedule_dynamically_have_a_timeline(options):
    (kernel,) = wl.compile(gemm(512, 512, 512), arch="sm_100a", **options).explain().data["kernels"]
    assert kernel["tensor_flops"] == 2 * 512**3 and kernel["limits"]["latency"] > 0
    assert not any("the contents of arrays" in remark for remark in kernel["remarks"])


def test_skipped_blocks_do_not_count_as_speed():
    x = np.zeros((1, 32, 1024, 128), np.float16)  # With several waves, the sampled blocks are typical.
    report = wl.kernels.attention.compile(x, x, x, causal=True).explain(x, x, x)
    assert report.data["flops"] > 4 * x.size * 1024 > 1.5 * report.data["kernels"][0]["tensor_flops"]
    assert "FLOP of a stated" in repr(report)


def test_the_figures_can_go_to_standard_output():
    outcome = command("warploom-explain", EXAMPLES / "transposes.mlir", "--entry", "plain", "--json", "-")
    assert json.loads(outcome.stdout)["bytes"] == 2 * 4 * 1024**2


def test_a_notebooks_cell_is_quoted(monkeypatch):
    cell, text = "/ipykernel_7/42.py", "def fill(x):\n    x.store(0, wl.arange(64))  # In a cell.\n"
    monkeypatch.setitem(linecache.cache, cell, (len(text), None, text.splitlines(keepends=True), cell))
    exec(compile(text, cell, "exec"), names := {"wl": wl})
    x = np.zeros(64, np.int32)
    assert "# In a cell." in wl.kernel(names["fill"]).compile(x).explain(x)._repr_html_()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_loop_of_a_loaded_length_does_not_hide_the_tensor_cores(dtype):
    @wl.kernel
    def gram(x, length, out):
        for _ in wl.grid(1):
            total = wl.zeros((64, 64))
            for k in range(0, length[0], 64):
                total += x.load((0, k), (64, 64)) @ x.load((k, 0), (64, 64))
            out.store((0, 0), total)

    arguments = np.zeros((128, 128), dtype), np.zeros(1, np.int32), np.zeros((64, 64), np.float32)
    (kernel,) = gram.compile(*arguments).explain(*arguments).data["kernels"]
    assert any("not on the tensor cores" in remark for remark in kernel["remarks"]) == (dtype is np.float32)
