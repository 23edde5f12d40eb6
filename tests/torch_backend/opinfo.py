"""Runs PyTorch's OpInfo samples through the back end, against eager: values, types, strides and gradients.

    python tests/torch_backend/opinfo.py --device cuda --workers 14 --seconds 280
    python tests/torch_backend/opinfo.py --ops cumsum nn.functional.gelu --variants bf16

It goes breadth first, prints each difference as it is found, and ends with how many samples ran. Several
samples share one compiled function. An op whose first batch gives warploom nothing to do gets no second.
"""

import argparse
import functools
import gc
import itertools
import logging
import multiprocessing
import os
import queue
import random
import signal
import sys
import time
import warnings
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from warploom.frontend.torch_backend import backend, compiler, leftovers, programs

VARIANTS = {"f32": (torch.float32, False), "bf16": (torch.bfloat16, False), "dynamic": (torch.float32, True)}
VARIANTS |= {f"{name}-gradients": variant for name, variant in VARIANTS.items()}
OPS = {op.full_name: op for op in common_methods_invocations.op_db}
# Jiterator's ops compile CUDA text and cannot be traced. Sparse tensors never reach a back end.
OPS = {name: op for name, op in OPS.items() if not name.startswith(("jiterator", "sparse."))}
UNINITIALISED = ("empty", "resize", "_attention_forward")  # The last return the seeds of a dropout not done.
SELECTING = ("topk", "kthvalue", "median", "nanmedian")  # These return values and their indices.
SEEN = Counter()  # The graphs and programs of the batch at hand.
ERROR_RATIO = 4  # How much further from f64 than eager's worst element a result may be.


class Task(NamedTuple):
    op: str
    variant: str
    start: int
    stop: int


class Outcome(NamedTuple):
    task: Task
    total: int
    """How many samples the op has."""
    counts: Counter
    faults: list
    left: set
    """What PyTorch ran."""


def set_up(options):
    global OPTIONS
    OPTIONS = options
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    torch._C._set_cudnn_allow_tf32(False)
    torch.fx.experimental._config.use_duck_shape = False  # Or one sample's fixed size would fix the others'.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1 << 30
    # OpInfo's seeding cannot be traced, and would hide that an op is random.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.testing") and "wrapper_set_seed" in vars(module):
            module.wrapper_set_seed = lambda op, *arguments, **keywords: op(*arguments, **keywords)
    compile = compiler.compile
    compiler.compile = lambda module, **options: SEEN.update(["programs"]) or compile(module, **options)
    gc.freeze()  # OpInfo's millions of objects would be searched again and again.


@functools.lru_cache(4)
def samples_of(name, dtype, trains):
    """Shuffled, so that any first few are a fair choice. An op on integers alone gets int64."""
    op, device = OPS[name], OPTIONS.device
    supported = op.supported_dtypes(device)
    if trains:
        supported = op.supported_backward_dtypes(device) if op.supports_autograd else ()
    elif dtype == torch.float32 and dtype not in supported:
        dtype = torch.int64
    torch.manual_seed(0)
    found = op.sample_inputs(device, dtype, requires_grad=trains) if dtype in supported else []
    samples = [((sample.input, *sample.args), sample.kwargs) for sample in found]
    random.Random(OPTIONS.seed).shuffle(samples)
    return samples[::-1] if OPTIONS.backwards else samples


def twin(x):
    """A copy with the same strides and offset, since some ops write their arguments."""
    if x.layout != torch.strided or x.is_conj():
        return x.detach().clone().requires_grad_(x.requires_grad)
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def trained(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.requires_grad]


def gradients(results, inputs):
    """Their strides may differ from eager's, so they are made row-major."""
    if not torch.is_grad_enabled() or not (results := trained(results)) or not (inputs := trained(inputs)):
        return []
    noise = [
        torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(x) for x in results
    ]
    return [x.contiguous() for x in torch.autograd.grad(results, inputs, noise, materialize_grads=True)]


def eager(op, sample):
    arguments, keywords = tree_map_only(torch.Tensor, twin, sample)
    results = op(*arguments, **keywords)
    return results, gradients(results, (arguments, keywords))


def in_f64(op, sample):
    sample = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, sample)
    sample = tree_map_only(torch.dtype, lambda x: torch.float64 if x.is_floating_point else x, sample)
    try:
        return tree_leaves(eager(op, sample))
    except Exception:
        return None


def compiled(op, samples, dynamic):
    leaves, structure = tree_flatten(samples)
    places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    others = []

    @torch.compiler.allow_in_graph  # The same ATen ops result, and TorchDynamo need not read OpInfo.
    def batch(*tensors):
        given = dict(zip(places, tensors))
        calls = structure.unflatten([given.get(k, leaf) for k, leaf in enumerate(leaves)])
        others[:] = [tree_leaves(op(*arguments, **keywords)) for arguments, keywords in calls]
        return [x for results in others for x in results if isinstance(x, torch.Tensor)]

    def function(*tensors):
        return batch(*tensors)

    def counted(*arguments):
        SEEN.update(["graphs"])
        return backend(*arguments)

    torch._dynamo.reset_code(function.__code__)
    tensors = [twin(leaves[k]) for k in places]
    found = iter(torch.compile(function, backend=counted, dynamic=dynamic)(*tensors))
    found = [[next(found) if isinstance(x, torch.Tensor) else None for x in results] for results in others]
    inputs = structure.unflatten([dict(zip(places, tensors)).get(k) for k in range(len(leaves))])
    inputs = [trained(own) if trained(results) else [] for own, results in zip(inputs, found)]
    slopes = iter(gradients(found, inputs))
    return [results + [next(slopes) for _ in own] for results, own in zip(found, inputs)]


def value_difference(found, wanted, exact):
    """Elements must be within PyTorch's tolerance of eager's, or else about as near to f64 as those are."""
    rtol, atol = default_tolerances(wanted)
    wide = torch.complex128 if wanted.is_complex() else torch.float64 if rtol else wanted.dtype
    found, wanted = found.cpu().to(wide), wanted.cpu().to(wide)
    good = torch.isclose(found, wanted, rtol, atol, equal_nan=True) if rtol else found == wanted
    if not good.all() and rtol and (reference := exact()) is not None and reference.shape == wanted.shape:
        reference = reference.cpu().to(wide)
        worst = (wanted - reference).abs().nan_to_num(0, 0, 0).max().item()
        good |= torch.isclose(found, reference, rtol, max(atol, ERROR_RATIO * worst))
    if good.all():
        return None
    return f"{(~good).sum()} of {good.numel()} differ, such as {found[~good][0]} for {wanted[~good][0]}"


def points_at(source, values, indices):
    """Whether the indices select the values along some axis. PyTorch does not say which of a tie it gives."""
    for dim in range(source.dim()):
        at, chosen = (x.unsqueeze(dim) if x.dim() < source.dim() else x for x in (indices, values))
        others = [x.shape[:dim] + x.shape[dim + 1 :] for x in (at, source)]
        inside = others[0] == others[1] and ((at >= 0) & (at < source.shape[dim])).all()
        if inside and source.gather(dim, at).equal(chosen) and at.sort(dim).values.diff(dim=dim).all():
            return True
    return False


def difference(op, sample, found, wanted, has_values):
    if len(found) != len(wanted):
        return f"{len(found)} results for {len(wanted)}"
    exact = functools.cache(lambda: in_f64(op, sample))
    for k, (a, b) in enumerate(zip(found, wanted)):
        if not isinstance(b, torch.Tensor) or b.layout != torch.strided:
            continue
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return f"result {k} is {spelled(a)} for {spelled(b)}"
        is_index = k == 1 and op.name in SELECTING and not b.is_floating_point()
        tied = has_values and is_index and points_at(sample[0][0], *found[:2])
        if has_values and not tied and (text := value_difference(a, b, lambda k=k: exact() and exact()[k])):
            return f"result {k}: {text}"
        # A stride that no element depends on may differ, since PyTorch's tracing does not keep it.
        if b.numel() and any(n > 1 and x != y for n, x, y in zip(b.shape, a.stride(), b.stride())):
            return f"result {k} has strides {a.stride()} for {b.stride()}"
    return None


def spelled(sample):
    shown = tree_map_only(torch.Tensor, lambda x: f"{str(x.dtype)[6:]}{list(x.shape)}", sample)
    return str(shown).replace("'", "")[:200]


def random_state():
    return torch.cat(
        [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if OPTIONS.device == "cuda" else [])]
    )


def check(task, cases, outcome):
    """Compile the cases together or, if PyTorch cannot trace that, one at a time."""
    op, counts = OPS[task.op], outcome.counts
    SEEN.clear()
    leftovers(clear=True)
    programs(clear=True)
    try:
        results, error = compiled(op, [sample for sample, *_ in cases], VARIANTS[task.variant][1]), None
    except Exception as raised:
        results, error = [], f"{type(raised).__name__}: {' '.join(str(raised).split())[:300]}"
    if OPTIONS.device == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as raised:  # The context is lost, so the pool must start another worker.
            print(f"FAULT {task}: {str(raised).splitlines()[0]} {error}", flush=True)
            os._exit(1)
    left = leftovers()
    whole = [x for x in left if x.op == "the whole graph"]
    if (error or whole or not SEEN["graphs"]) and len(cases) > 1:
        for case in cases:
            check(task, [case], outcome)
    elif not SEEN["graphs"]:
        counts["untraceable"] += 1
    elif error:
        counts["ran"] += 1
        outcome.faults.append(f"{spelled(cases[0][0])}: {error}")
    else:
        counts.update(ran=len(cases), programs=SEEN["programs"])
        outcome.left.update(f"({x.reason[:90]!r})" if x in whole else x.op for x in left)
        broken = [
            x for x in left if x not in whole and ("internal error" in x.reason or "refused" in x.reason)
        ]
        outcome.faults.extend({f"left to PyTorch: {x.reason[:300]}": None for x in broken})
        for (sample, wanted, has_values), found in zip(cases, results):
            if text := difference(op, sample, found, wanted, has_values):
                outcome.faults.append(f"{spelled(sample)}: {text}")


def run(task):
    torch.set_grad_enabled(trains := task.variant.endswith("gradients"))
    op, samples = OPS[task.op], samples_of(task.op, VARIANTS[task.variant][0], trains)
    outcome, cases = Outcome(task, len(samples), Counter(), [], set()), []
    for sample in samples[task.start : task.stop]:
        before = random_state()
        try:
            wanted = tree_leaves(eager(op, sample))
        except Exception:
            outcome.counts["eager fails"] += 1
            continue
        is_defined = not any(part in task.op for part in UNINITIALISED)
        cases.append((sample, wanted, is_defined and torch.equal(before, random_state())))
    if cases:
        check(task, cases, outcome)
    return outcome


def sweep(options, names, submit, finished):
    """Gives each outcome, and whether the op's other samples are skipped."""
    numbers = itertools.count()
    waiting, running = queue.PriorityQueue(), 0
    for variant, name in itertools.product(options.variants, names):
        waiting.put((-(name in options.ahead), next(numbers), Task(name, variant, 0, options.first)))
    idle = set()
    while (running or not waiting.empty()) and time.time() < options.started + options.seconds:
        while running < 2 * options.workers - 1 and not waiting.empty():
            task = waiting.get()[2]
            submit(task._replace(stop=0) if task.op in idle else task)
            running += 1
        try:
            outcome = finished.get(timeout=1)
        except queue.Empty:
            continue
        running -= 1
        if isinstance(outcome, Exception):
            yield outcome, False
            continue
        task, counts = outcome.task, outcome.counts
        skipped = not task.start and not counts["programs"] and not outcome.faults
        if skipped and outcome.total and task.variant == "f32":
            idle.add(task.op)
        if not task.start and not skipped and not options.slice:
            for start in range(task.stop, outcome.total, options.batch):
                rank = start * (task.op not in options.ahead)
                waiting.put((rank, next(numbers), task._replace(start=start, stop=start + options.batch)))
        yield outcome, skipped


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--ops", nargs="+", default=list(OPS), choices=list(OPS), metavar="OP")
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    parser.add_argument("--shard", nargs=2, type=int, default=[0, 1], metavar=("INDEX", "COUNT"))
    parser.add_argument("--slice", type=int, help="only the first batch of this many ops, chosen by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backwards", action="store_true", help="begin with what a short run leaves out")
    parser.add_argument("--ahead", nargs="+", default=[], metavar="OP", help="ops whose samples go first")
    parser.add_argument("--first", type=int, default=4, help="samples in an op's first batch")
    parser.add_argument("--batch", type=int, default=12, help="samples in each later batch")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--verbose", action="store_true", help="print a line for each batch")
    options = parser.parse_args()
    options.started = time.time()
    signal.signal(signal.SIGTERM, lambda *_: setattr(options, "seconds", 0))  # It still reports what ran.
    names = options.ops[options.shard[0] :: options.shard[1]]
    names = random.Random(options.seed).sample(names, min(options.slice or len(names), len(names)))

    finished, pool = queue.Queue(), None
    if options.workers == 1:
        set_up(options)
    else:  # Importing OpInfo initialises CUDA, after which a process cannot fork.
        pool = multiprocessing.get_context("spawn").Pool(options.workers, set_up, [options])

    def submit(task):
        if pool:
            pool.apply_async(run, [task], callback=finished.put, error_callback=finished.put)
        else:
            finished.put(run(task))

    batches = itertools.count()
    counts, left, faults = defaultdict(Counter), defaultdict(set), Counter()
    for outcome, skipped in sweep(options, names, submit, finished):
        if isinstance(outcome, Exception):
            faults["the sweep"] += 1
            print(f"FAULT the sweep: {outcome!r}", flush=True)
            continue
        if options.verbose or next(batches) % 500 == 0:
            print(f"{time.time() - options.started:.1f} s: {outcome.task} {outcome.left}", flush=True)
        task, own = outcome.task, counts[outcome.task.variant]
        own.update(outcome.counts)
        if not task.start:
            rest = max(outcome.total - task.stop, 0)
            own.update(ops=1, samples=outcome.total, skipped=rest * skipped)
        if task.variant == options.variants[0] and outcome.total:
            left[task.op] |= outcome.left | ({"untraceable"} if outcome.counts["untraceable"] else set())
        elif reasons := [x for x in outcome.left if x.startswith("(")]:
            print(f"note {task.op} {task.variant}: the whole graph is left {reasons[0]}", flush=True)
        for fault in outcome.faults:
            faults[task.op] += 1
            if faults[task.op] <= 4:
                print(f"FAULT {task.op} {task.variant} {task.start}: {fault}", flush=True)

    blocked = defaultdict(list)
    for name, ops in left.items():
        blocked[" ".join(sorted(ops))].append(name)
    for ops, users in sorted(blocked.items())[bool(blocked[""]) :] if options.slice is None else ():
        print(f"left {ops}: {' '.join(users)}")
    print(f"{len(blocked[''])} of {len(left)} ops compile whole")
    missed = len(names) * len(options.variants) - sum(own["ops"] for own in counts.values())
    for variant, own in counts.items():
        kinds = ("ran", "skipped", "untraceable", "eager fails")
        rest = own["samples"] - sum(own[kind] for kind in kinds)
        missed += 0 if options.slice else rest
        listed = ", ".join(f"{kind} {own[kind]}" for kind in kinds)
        reached = f"{own['ops']} of {len(names)} ops, {own['samples']} samples"
        print(f"{variant}: {reached}: {listed}, not reached {rest}")
    print(f"{faults.total()} faults in {time.time() - options.started:.0f} s: {dict(faults)}", flush=True)
    if pool:
        pool.terminate()
    sys.exit(1 if faults else 2 if missed else 0)


if __name__ == "__main__":
    main()
