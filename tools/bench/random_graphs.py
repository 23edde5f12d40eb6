"""The `random-graphs` suite: seeded random PyTorch graphs, at the sizes that models have.

A graph is drawn as Python source, so that one which is slow or wrong can be read and kept:

    print(drawn(seed=0, number=17).source())

Each step keeps its values near 1 and is continuous in them, so that rounding cannot change a result by much.
"""

from collections.abc import Callable, Sequence
from math import prod
from random import Random
from typing import Any, NamedTuple

import torch

from .workloads import BenchWorkload, Case

GIGABYTES = 4
COUNT = 100
MOST_ELEMENTS = 2**27  # In any one tensor.
MOST_MULTIPLY_ADDS = 2**36  # In any one matmul.

_WIDTHS = (64, 96, 128, 256, 320, 512, 768, 1024, 1280, 2048, 2560, 4096, 5120, 8192)
_UNARY = (
    *("{}.relu()", "{}.tanh()", "{}.sigmoid()", "F.gelu({})", "F.silu({})", "F.softplus({})", "F.elu({})"),
    *(
        "({} * 0.5 + 0.25)",
        "{}.clamp(-2, 2)",
        "(-{}.abs()).exp()",
        "{}.abs().log1p()",
        "({}.abs() + 1).rsqrt()",
    ),
)
_BINARY = (
    "{} + {}",
    "{} - {}",
    "{} * {}",
    "{} * {}.sigmoid()",
    "{} / ({}.abs() + 1)",
    "torch.maximum({}, {})",
)


class GraphInput(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    scale: float
    """The standard deviation of floats, or the bound of integers."""

    def make(self) -> torch.Tensor:
        if self.dtype.is_floating_point:
            return torch.randn(self.shape, dtype=self.dtype) * self.scale
        return torch.randint(int(self.scale), self.shape, dtype=self.dtype)


def _namespace() -> dict[str, Any]:
    return {"__name__": __name__, "torch": torch, "F": torch.nn.functional}


class RandomGraph:
    """A chain of steps from one input. A step may take in new inputs and earlier values."""

    def __init__(self, random: Random) -> None:
        self.random, self.values = random, _namespace()
        self.inputs: dict[str, GraphInput] = {}
        self.steps: dict[str, str] = {}
        self.kinds: list[str] = []
        self.outputs: list[str] = []
        self.last = self.input(_first_shape(random), random.choice([torch.bfloat16] * 3 + _OTHER_FLOATS))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values[self.last].shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.values[self.last].dtype

    def input(self, shape: Sequence[int], dtype: torch.dtype | None = None, scale: float = 1) -> str:
        name = f"x{len(self.inputs)}"
        self.inputs[name] = GraphInput(tuple(shape), dtype or self.dtype, scale)
        self.values[name] = torch.empty(tuple(shape), dtype=self.inputs[name].dtype, device="meta")
        return name

    def axis(self) -> int:
        """Choose a random axis that is longer than 1, favouring the last such axis."""
        axes = [axis for axis, extent in enumerate(self.shape) if extent > 1]
        return self.random.choice([*axes, axes[-1]])

    def extend(self, step: "Step") -> None:
        """Add a step, unless it does not apply or gives a tensor of an unlikely size."""
        inputs, outputs = dict(self.inputs), list(self.outputs)
        expression = step(self, self.last)
        result = eval(expression, self.values) if expression else None
        largest = max(prod(x.shape) for x in self.inputs.values())
        if result is None or result.numel() < 2 or max(result.numel(), largest) > MOST_ELEMENTS:
            self.inputs, self.outputs = inputs, outputs
            return
        self.last = f"v{len(self.steps)}"
        self.steps[self.last], self.values[self.last] = str(expression), result
        self.kinds.append(step.__name__.strip("_"))

    def source(self) -> str:
        lines = [f"# {name}: {x.dtype} {list(x.shape)}" for name, x in self.inputs.items()]
        lines += [f"{name} = {expression}" for name, expression in self.steps.items()]
        lines.append(f"return {', '.join([self.last, *self.outputs])}")
        return "\n    ".join([f"def graph({', '.join(self.inputs)}):", *lines])

    def workload(self) -> BenchWorkload:
        namespace = _namespace()
        exec(self.source(), namespace)
        floats = {self.values[name].dtype for name in (*self.inputs, *self.steps)}
        precision = next(x for x in (torch.bfloat16, *_OTHER_FLOATS) if x in floats)
        return BenchWorkload(namespace["graph"], tuple(x.make() for x in self.inputs.values()), precision)


Step = Callable[[RandomGraph, str], str | None]
"""An expression in the graph's last value, or None where the step does not apply."""

_OTHER_FLOATS = [torch.float16, torch.float32]


def _width(random: Random) -> int:
    return random.choice(_WIDTHS) + (random.choice([-8, -1, 1, 3, 8]) if random.random() < 0.25 else 0)


def _first_shape(random: Random) -> tuple[int, ...]:
    """Activations of language and image models, a few tokens, and rows that are very long or very short."""
    size, side = 2 ** random.uniform(21, 26), random.choice([7, 14, 28, 56, 112])
    inner = random.choice(
        [
            *([(_width(random),)] * 3),
            *([(random.choice([77, 128, 197, 512, 1024, 2048]), _width(random))] * 3),
            (
                random.choice([8, 12, 16, 32]),
                random.choice([128, 197, 1024]),
                random.choice([32, 64, 80, 128]),
            ),
            (random.choice([3, 32, 64, 256]), side, side),
            (random.choice([2, 3, 4, 6, 10, 16, 24]),),
            (random.choice([32000, 50257, 2**18, 1_000_003]),),
            (),
        ]
    )
    if random.random() < 0.1:
        return random.choice([1, 1, 2, 4, 7, 16, 32]), random.choice(_WIDTHS[-6:])
    count = max(1, round(size / prod(inner)))
    return (2 ** (count.bit_length() - 1) if random.random() < 0.6 else count), *inner


def _elementwise(graph: RandomGraph, x: str) -> str:
    for form in graph.random.choices(_UNARY, k=graph.random.randint(1, 3)):
        x = form.format(x)
    return x


def _broadcast(graph: RandomGraph, x: str) -> str:
    random = graph.random
    shape = [extent if random.random() < 0.6 else 1 for extent in graph.shape]
    if random.random() < 0.2:
        return f"{x}.masked_fill({graph.input(shape, torch.bool, 2)}, 0.5)"
    other = graph.input(shape, torch.float32 if random.random() < 0.15 else None)
    return random.choice(_BINARY).format(x, other)


def _residual(graph: RandomGraph, x: str) -> str | None:
    alike = [name for name in ("x0", *graph.steps) if name != x and graph.values[name].shape == graph.shape]
    return f"{x} + {graph.random.choice(alike)}" if alike else None


def _cast(graph: RandomGraph, x: str) -> str:
    return f"{x}.bfloat16()" if graph.dtype == torch.float32 else f"{x}.float()"


def _transpose(graph: RandomGraph, x: str) -> str | None:
    order = graph.random.sample(range(len(graph.shape)), len(graph.shape))
    return (
        None
        if order == sorted(order)
        else f"{x}.permute({order}){graph.random.choice(['', '.contiguous()'])}"
    )


def _reshape(graph: RandomGraph, x: str) -> str | None:
    axis, parts = graph.axis(), graph.random.choice([2, 4, 8, 16, 32])
    if graph.shape[axis] % parts == 0 and len(graph.shape) < 4:
        return f"{x}.unflatten({axis}, ({parts}, -1))"
    return f"{x}.flatten({axis - 1}, {axis})" if axis else None


def _slice(graph: RandomGraph, x: str) -> str:
    axis = graph.axis()
    half = graph.shape[axis] // 2
    part = graph.random.choice(["1:", ":-1", "::2", f":{half}", f"{half}:"])
    return f"{x}[{':, ' * axis}{part}]"


def _concat(graph: RandomGraph, x: str) -> str:
    axis, shape = graph.axis(), list(graph.shape)
    shape[axis] = graph.random.choice([1, shape[axis], shape[axis] // 2])
    other = _elementwise(graph, x) if graph.random.random() < 0.3 else graph.input(shape)
    return f"torch.cat([{x}, {other}], {axis})"


def _statistic(graph: RandomGraph, x: str, keep: bool) -> str:
    """A reduction over some axes. f16 is widened for the sums that could overflow it."""
    random, wide = graph.random, f"{x}.float()" if graph.dtype == torch.float16 else x
    axes = sorted({graph.axis() for _ in range(random.choice([1, 1, 2, 3]))})
    over, scale = f"({axes}, keepdim={keep})", prod(graph.shape[axis] for axis in axes) ** -0.5
    forms = [f"{wide}.sum{over} * {scale:.3g}", f"{wide}.square().mean{over}.sqrt()", f"{wide}.var{over}"]
    return random.choice([*forms, *(f"{x}.{name}{over}" for name in ("mean", "amax", "amin", "logsumexp"))])


def _reduce(graph: RandomGraph, x: str) -> str:
    return _statistic(graph, x, keep=graph.random.random() < 0.3)


def _center(graph: RandomGraph, x: str) -> str:
    return f"{x} - {_statistic(graph, x, keep=True)}"


def _norm(graph: RandomGraph, x: str) -> str | None:
    shape = list(graph.shape[-graph.random.choice([1, 1, 1, 2]) :])
    if prod(shape) < 16:  # Elements that are nearly equal would have their rounding errors blown up.
        return None
    if graph.random.random() < 0.5:
        return f"F.rms_norm({x}, {shape}, {graph.input(shape)}, 1e-5)"
    return f"F.layer_norm({x}, {shape}, {graph.input(shape)}, {graph.input(shape)})"


def _softmax(graph: RandomGraph, x: str) -> str:
    wide = f"{x}.float()" if graph.dtype == torch.float16 else x  # A long row's terms are subnormal in f16.
    return f"{wide}.{graph.random.choice(['softmax', 'softmax', 'log_softmax'])}({graph.axis()})"


def _argmax(graph: RandomGraph, x: str) -> str:
    """Only an input's argmax is an output, since rounding may move the maximum of a computed value."""
    axis, name = graph.axis(), graph.random.choice(["argmax", "argmin"])
    if x in graph.inputs:
        graph.outputs.append(f"{x}.{name}({axis})")
    return f"{x} - {x}.gather({axis}, {x}.{name}({axis}, keepdim=True))"


def _scan(graph: RandomGraph, x: str) -> str:
    axis = graph.axis()
    return f"{x}.cumsum({axis}, dtype=torch.float32) * {graph.shape[axis] ** -0.5:.3g}"


def _gather(graph: RandomGraph, x: str) -> str:
    axis, shape, random = graph.axis(), list(graph.shape), graph.random
    extent, shape[axis] = shape[axis], max(1, round(shape[axis] * random.choice([0.1, 0.5, 1, 2])))
    match random.randrange(3):
        case 0:
            return f"{x}.index_select({axis}, {graph.input([shape[axis]], torch.int64, extent)})"
        case 1:
            return f"{x}.gather({axis}, {graph.input(shape, torch.int64, extent)})"
    rows = random.choice([512, 8192, 50257])
    ids, table = graph.input(graph.shape[:-1], torch.int64, rows), graph.input([rows, graph.shape[-1]])
    return f"{x} + F.embedding({ids}, {table})"


def _matmul(graph: RandomGraph, x: str) -> str | None:
    random, (*outer, k) = graph.random, graph.shape
    n = random.choice([_width(random)] * 4 + [random.choice([1, 2, 8, 10, 24]), 4 * _width(random)])
    if prod(graph.shape) * n * (16 if graph.dtype == torch.float32 else 1) > MOST_MULTIPLY_ADDS:
        return None
    scale = min(k**-0.5, 64 / k)
    if len(outer) > 1 and random.random() < 0.5:
        if random.random() < 0.5:
            return f"{x} @ {graph.input([*outer[:-1], n, k], scale=scale)}.mT"
        return f"{x} @ {graph.input([*outer[:-1], k, n], scale=scale)}"
    if random.random() < 0.3:
        return f"{x} @ {graph.input([k, n], scale=scale)}"
    return f"F.linear({x}, {graph.input([n, k], scale=scale)}, {graph.input([n])})"


_VIEWS: dict[Step, int] = {_transpose: 3, _reshape: 1, _slice: 2}
_COMPUTATIONS: dict[Step, int] = {
    **{_elementwise: 4, _broadcast: 4, _residual: 2, _cast: 1, _concat: 2, _gather: 2, _matmul: 6},
    **{_reduce: 3, _center: 2, _norm: 2, _softmax: 2, _argmax: 1, _scan: 1},
}
"""The relative frequency of each step."""


def drawn(seed: int, number: int) -> RandomGraph:
    random = Random(f"{seed} {number}")
    graph, length = RandomGraph(random), random.randint(2, 7)
    if prod(graph.shape) < 2**20:  # A few tokens are worth a launch only when multiplied by a weight matrix.
        graph.extend(random.choice([_norm, _elementwise]))
        graph.extend(_matmul)
    while len(graph.steps) < length:
        steps = _COMPUTATIONS if len(graph.steps) == length - 1 else _COMPUTATIONS | _VIEWS
        graph.extend(*random.choices(list(steps), list(steps.values())))
    if random.random() < 0.2:
        graph.outputs.append(random.choice(_UNARY).format(random.choice(list(graph.steps)[:-1])))
    return graph


def cases(seed: int) -> dict[str, Case]:
    """A case is drawn only when it is built."""
    return {f"{number:02}": lambda number=number: drawn(seed, number).workload() for number in range(COUNT)}
