"""No cliffs: at full size, a graph's predicted time stays within a stated multiple of its floor.

No schedule reaches the floor of a graph that must pass over its data more than once, as a norm of one long
row must, and a random graph may chain several such steps. Hence the multiples. Do not raise them for a
graph that fails: `print(random_graphs.drawn(SEED, number).source())` shows it, and `explain` says why.
"""

from statistics import geometric_mean

import pytest

import warploom as wl
from warploom.dialects.levels import architecture_of, entry_of
from warploom.frontend.levels import collector_paused
from warploom.hardware.cards import DEFAULT_CARD
from warploom.passes.graph.scheduling import schedule
from warploom.passes.graph.scheduling.decisions import recorded
from warploom.passes.graph.scheduling.floor import work_of
from warploom.passes.graph.to_tile import deep_stack, fused_plan, staged_plan
from warploom.passes.options import Options

torch = pytest.importorskip("torch")

from torch._functorch.aot_autograd import aot_function, make_boxed_func  # noqa: E402

from warploom.frontend.torch_backend.decompositions import decompositions  # noqa: E402
from warploom.frontend.torch_backend.prepare import prepare  # noqa: E402
from warploom.frontend.torch_backend.regions import Partition  # noqa: E402
from warploom.frontend.torch_backend.translate import Translation  # noqa: E402
from warploom.tools.bench import graphs, random_graphs, workloads  # noqa: E402

RATES = DEFAULT_CARD.rates
OPERATOR_MULTIPLE = 2
RANDOM_MULTIPLE, RANDOM_MEAN_MULTIPLE = 5, 2.5
SEED, COUNT = 0, 40

OPERATORS = {name: case for name, case in graphs.cases(0).items() if not name.startswith("conv_")}
WAITS = {"recurrent_64_steps": 63, "cache_append": 1}
"""How often a tiny step must wait for the whole of the one before. The floor counts only one launch."""
KNOWN_CLIFFS = {
    38: "every index of a gather is checked, but the floor counts only the tenth of them that is used",
}


def translated(case):
    """The case as one function in `graph` IR. Its tensors take no memory."""
    workload, traced = workloads.built(case, "meta"), []
    function = aot_function(
        workload.function,
        lambda module, _: traced.append(module.graph) or make_boxed_func(module),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    with torch._subclasses.FakeTensorMode(), torch.no_grad():
        function(*(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in workload.inputs))
    (graph,) = traced
    prepare(graph)
    partition = Partition(graph)
    assert not partition.reasons
    (region,) = (partition.region(nodes) for nodes, is_region in partition.stages() if is_region)
    translation = Translation(region.inputs, partition.extents, region.written.keys())
    for node in region.nodes:
        translation.add(node)
    return translation.finish(region.outputs)


def estimate(case):
    """The scheduler's own prediction, the floor, and the decisions. No IR is emitted, so this is quick."""
    module = translated(case)
    function, target = entry_of(module), architecture_of(module)
    with collector_paused(), deep_stack(), recorded() as decisions:
        work = work_of(staged_plan(function)[0], [], target, tf32=False)
        schedule(fused_plan(function, False, target), target, Options())
    seconds = sum(x.chosen.seconds - x.chosen.doubt for x in decisions)
    return seconds, work.floor(RATES, target), decisions


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator(name):
    seconds, floor, _ = estimate(OPERATORS[name])
    waiting = WAITS.get(name, 0) * (RATES.launch + RATES.latency)
    assert floor / OPERATOR_MULTIPLE <= seconds <= OPERATOR_MULTIPLE * (floor + waiting)


@pytest.fixture(scope="module")
def multiples():
    found = (estimate(random_graphs.drawn(SEED, number).workload) for number in range(COUNT))
    return [seconds / floor for seconds, floor, _ in found]


@pytest.mark.parametrize("number", range(COUNT))
def test_a_random_graph(number, multiples, request):
    if number in KNOWN_CLIFFS:  # It still runs, so that pytest's summary shows when it has been mended.
        request.applymarker(pytest.mark.xfail(reason=KNOWN_CLIFFS[number], strict=False))
    assert multiples[number] <= RANDOM_MULTIPLE, random_graphs.drawn(SEED, number).source()


@pytest.mark.parametrize(("number", "multiple"), [(19, 2.5), (57, RANDOM_MULTIPLE), (83, 2)])
def test_a_reduction_inside_another_is_computed_once(number, multiple):
    seconds, floor, _ = estimate(random_graphs.drawn(7, number).workload)
    assert seconds <= multiple * floor


FORMER_CLIFFS = {
    "a softmax, a scan and a norm of the same rows": (14, 0, 1.3),
    "scans along two axes, with two results": (14, 72, 1.3),
    "a matmul before a softmax down its columns": (15, 21, RANDOM_MULTIPLE),
    "a sum that a norm needs several times": (15, 86, 1.6),
    "an operand whose rows are scattered": (16, 19, 2),
    "a transposed tensor in an epilogue": (15, 66, 2.5),
    "a few tokens times weights whose rows are aligned to 8 bytes": (21, 37, 2.4),
    "f32 rows that lie apart": (19, 51, 2.2),
    "a chain whose first K is very long": (17, 89, RANDOM_MULTIPLE),
    "a chain whose middle is larger than its ends": (19, 98, 2),
}


@pytest.mark.parametrize("name", FORMER_CLIFFS)
def test_a_former_cliff(name):
    seed, number, multiple = FORMER_CLIFFS[name]
    seconds, floor, _ = estimate(random_graphs.drawn(seed, number).workload)
    assert seconds <= multiple * floor


def test_a_cluster_does_not_lie_along_a_batch_that_is_too_short_for_it():
    report = wl.compile(translated(random_graphs.drawn(17, 86).workload), arch="sm_90a").explain(card="H100")
    assert report.data["seconds"] <= 2.3 * report.data["floor_seconds"]


def test_random_graphs_on_the_whole(multiples):
    assert geometric_mean(x for n, x in enumerate(multiples) if n not in KNOWN_CLIFFS) <= RANDOM_MEAN_MULTIPLE


@pytest.mark.parametrize(
    "name",
    [
        "norm_then_matvec",
        "one_query_attention",
        "matmul_odd_k",
        "column_sums",
        "cumsum_one_row",
        "group_norm_silu",
    ],
)
def test_by_the_instructions_that_would_run(name):
    """The scheduler's model cannot see what the passes below it make of a kernel."""
    data = wl.compile(translated(OPERATORS[name]), arch="sm_90a").explain(card="H100").data
    assert data["floor_seconds"] <= data["seconds"] <= OPERATOR_MULTIPLE * data["floor_seconds"]
