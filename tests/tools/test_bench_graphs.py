"""The suites of PyTorch graphs: their cases, their check, and the processes that run them."""

import json
import time

import pytest

from warploom.tools import bench
from warploom.tools.bench import racing

torch = pytest.importorskip("torch")

from warploom.tools.bench import graphs, measuring, networks, random_graphs, training, workloads  # noqa: E402


@pytest.mark.parametrize("name", graphs.cases(0))
def test_a_small_graph_runs_at_full_size_without_memory(name):
    workload = workloads.built(graphs.cases(0)[name], "meta")
    assert all(x.is_meta for x in workload.inputs) and workload.function(*workload.inputs).is_meta


def test_a_model_is_built_without_memory():
    pytest.importorskip("transformers")
    workload = workloads.built(networks.cases(0)["train_gpt2"], "meta")
    assert all(x.is_meta for x in (*workload.inputs, *workload.trained.parameters()))


def test_random_graphs_follow_their_seed_and_can_be_exported():
    sources = [[random_graphs.drawn(seed, n).source() for n in range(10)] for seed in (1, 1, 2)]
    assert sources[0] == sources[1] and len({*sources[0], *sources[2]}) == 20
    assert len(random_graphs.cases(1)) == 100
    program = workloads.exported(workloads.built(random_graphs.cases(1)["03"], "meta"))
    assert len(program.graph_signature.user_inputs) == len(random_graphs.drawn(1, 3).inputs)


def test_the_check_passes_roundings_and_catches_faults():
    exact = torch.linspace(-9, 9, 4096)

    def fault(got, *peers, precision=torch.bfloat16):
        return measuring.fault([got], [[x] for x in peers or [exact]], precision)

    rounded = exact.bfloat16().float()
    assert fault(rounded) is None and fault(rounded, precision=torch.float32)
    assert fault(exact + 0.5) and fault(exact + 0.5, exact, exact - 0.5) is None
    for wrong in (0, float("nan"), float("inf")):
        assert "result 0 is off" in fault(exact.index_fill(0, torch.tensor([7]), wrong))
    assert fault(exact[1:]) and fault(exact.double())
    assert fault(exact.log(), exact.log()) is None
    assert fault(torch.arange(99), torch.arange(99).clamp(max=97))


# It answers as a worker does, and does what the case's name says.
MOCK_WORKER = """
import json, os, sys, time
for line in sys.stdin:
    name = json.loads(line)["name"]
    row = {"case": name, "process": os.getpid()} | ({"ratio": 1.0} if "timed" in name else {})
    print(json.dumps(row | {"stage": "thinking"}), flush=True)
    if "crash" in name: os._exit(1)
    if "hang" in name: time.sleep(99)
    print(json.dumps(row), flush=True)
"""


def mock_race(monkeypatch, names, **settings):
    monkeypatch.setattr(racing, "WORKER", MOCK_WORKER)
    monkeypatch.setattr(graphs, "cases", lambda seed: dict.fromkeys(names))
    return {row["case"]: row for row in racing.rows("graphs", racing.Race(**settings))}


def test_a_worker_is_kept_until_a_case_ends_it(monkeypatch):
    rows = mock_race(monkeypatch, ["timed", "crash", "timed too", "other"], jobs=1, skip=["o*"])
    assert list(rows) == ["timed", "crash", "timed too"]
    assert rows["timed"]["process"] == rows["crash"]["process"] != rows["timed too"]["process"]
    assert [name for name, row in rows.items() if "while thinking" in row.get("failure", "")] == ["crash"]


def test_a_deadline_keeps_the_times_and_names_the_rest(monkeypatch, capsys):
    rows = mock_race(monkeypatch, ["timed hang", "hang", "waiting"], jobs=2, deadline=time.monotonic() + 3)
    assert list(rows) == ["timed hang"] and "failure" not in rows["timed hang"]
    assert "the deadline came before these cases: hang waiting" in capsys.readouterr().err


def test_an_unknown_case_is_refused(capsys):
    assert bench.main(["graphs", "--cases", "column_sum"]) == 1
    assert "there is no case 'column_sum'; choose from norm_then_matvec" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_case_is_checked_timed_and_predicted(tmp_path):
    assert bench.main(["graphs", "--cases", "short_rows", "--quick", "--json", str(tmp_path / "out")]) == 0
    (row,) = json.loads((tmp_path / "out").read_text())["suites"]["graphs"]
    assert row["ratio"] > 0 and row["predicted us"] > 0 and int(row["warploom launches"]) >= 1


@pytest.mark.parametrize("name", training.cases(0))
def test_a_training_case_gives_a_loss_without_memory(name):
    workload = workloads.built(training.cases(0)[name], "meta")
    loss = workload.function(*workload.inputs)
    assert loss.is_meta and loss.requires_grad and loss.shape == ()
