"""`warploom-bench`: what can be judged without a clock. No test here asserts a speed."""

import json
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom.tools import bench
from warploom.tools.bench import compiler, plot, report, sources


def test_an_unknown_suite_is_refused(capsys):
    with pytest.raises(SystemExit):
        bench.main(["gem"])
    assert "there is no suite 'gem'; choose from gemm," in capsys.readouterr().err


def test_a_card_that_cannot_run_the_kernels_gets_one_line(monkeypatch, capsys):
    from ..support.fake_gpu import FakeGpu

    with FakeGpu(capability=(7, 0)).installed(monkeypatch):
        assert bench.main(["gemm"]) == 1
    message = capsys.readouterr().err
    assert message.count("\n") == 1
    assert "has compute capability 7.0" in message


def test_a_failed_case_fails_the_run_and_the_other_figures_are_kept(monkeypatch, capsys, tmp_path):
    rows = [{"case": "a", "ratio": 0.5}, {"case": "b", "failure": "wrong"}, {"case": "c", "ratio": 2.0}]
    monkeypatch.setattr(compiler, "rows", lambda quick: rows)
    assert bench.main(["compiler", "--json", str(tmp_path / "out.json")]) == 1
    assert json.loads((tmp_path / "out.json").read_text())["suites"] == {"compiler": rows}
    assert report.table(rows) in capsys.readouterr().out
    assert report.table(rows).splitlines() == [
        "case            ratio",
        "a               0.500",
        "c               2.000",
        "geometric mean  1.000",
        "lowest          0.500",
        "",
        "FAILED b: wrong",
    ]


def test_a_compile_is_measured_cold_and_warm():
    assert list(compiler.measure("gemm")) == ["case", "compile s", "peak MB", "from the disk cache ms"]


@pytest.mark.parametrize(("extents", "layout"), [((3, 4, 5), "kn"), ((None,) * 3, "nk")])
def test_the_gemm_graph_is_a_matmul(extents, layout):
    a, b = np.arange(15).reshape(3, 5) % 4, np.arange(20).reshape(5, 4) % 3
    operands = (x.astype(ml_dtypes.bfloat16) for x in (a, b if layout == "kn" else b.T))
    assert (wl.compile(sources.gemm(*extents, layout)).interpret(*operands, level="graph") == a @ b).all()


def test_the_check_passes_a_rounding_and_catches_one_wrong_element():
    torch = pytest.importorskip("torch")
    from warploom.tools.bench.contest import close_to

    exact = torch.linspace(-9, 9, 64, dtype=torch.float64).reshape(8, 8)
    check, output = close_to(exact), exact.bfloat16()
    assert check(output) is None and "shape" in check(output[:4])
    for wrong in (float("nan"), exact[6, 5] * 1.02):
        output[6, 5] = wrong
        assert "1 elements are wrong; at (6, 5)" in check(output)


@pytest.mark.gpu
def test_a_contest_times_only_those_that_are_right():
    torch = pytest.importorskip("torch")
    from warploom.tools.bench.contest import close_to, compared, contest, normal, rotating

    inputs = rotating(lambda: (normal(4096, 4096),))
    contestants = {"right": torch.neg, "wrong": torch.abs}
    scores = contest(contestants, inputs, close_to(-inputs[0][0].double()))
    assert [name for name, score in scores.items() if score.burst] == ["right"]
    assert list(compared("neg", scores, 1, "per s", {})) == ["case", "right per s", "failure"]


def test_the_plot_shows_losses_beside_gains(tmp_path, capsys):
    rows = [
        {"case": "a<b", "ratio": 0.5},
        {"case": "failed", "failure": "wrong"},
        {"case": "c", "ratio": 2.0},
    ]
    results, picture = tmp_path / "results.json", tmp_path / "ratios.svg"
    results.write_text(json.dumps({"suites": {"shapes": rows}}))
    assert plot.main([str(results), str(picture)]) == 0
    root = ElementTree.parse(picture).getroot()
    loss, gain = root.findall("{*}rect")[1:]
    assert (loss.get("fill"), gain.get("fill"), loss.get("width")) == (
        plot.LOSS,
        plot.GAIN,
        gain.get("width"),
    )
    assert [text.text for text in root.findall("{*}text")][1:] == ["a<b", "0.50x", "c", "2.00x"]
    assert plot.main([str(results), str(picture), "absent"]) == 1
    assert capsys.readouterr().err.count("\n") == 1
