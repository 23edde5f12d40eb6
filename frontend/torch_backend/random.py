"""ATen's random ops, as a pure function of a seed that PyTorch's generator draws for each call.

The generator is Philox2x32-10. The seed's first word and the op's number make its key, and the second word is
added to an element's position to make its counter. So no number depends on the tiling or on the device.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
from xdsl.dialects import arith
from xdsl.dialects.builtin import i32, i64
from xdsl.ir import SSAValue

from ...dialects.builder import Builder
from ...interpreter.elements import is_float
from ..graph_builder.graph import Output
from ..graph_builder.scalars import cast, op
from ..graph_builder.tensor import SymbolicTensor, as_tensor, product
from ..model import SEED_LIMIT, SEED_WORDS
from .shaping import INT64, positions
from .table import FLOAT32, ResultMetadata, Unsupported, translates, widened, working_dtype, xp

ROUNDS, MULTIPLIER, KEY_STEP = 10, 0xD256D193 - 2**32, 0x9E3779B9 - 2**32  # As signed words.
_WORD, _WORD_BITS = np.dtype(np.int32), 32


def draw_seed(device: torch.device) -> torch.Tensor:
    """It is drawn on the device, so each replay of a CUDA graph gets another."""
    return torch.randint(SEED_LIMIT, [SEED_WORDS], device=device)


def is_random(node: torch.fx.Node) -> bool:
    """Attention counts only if it has dropout."""
    target: Any = node.target
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return False
    names = [argument.name for argument in target._schema.arguments]
    return "dropout_p" not in names or bool((dict(zip(names, node.args)) | node.kwargs).get("dropout_p"))


def _words(result: ResultMetadata) -> list[SymbolicTensor]:
    """Two random words for each element of the result. Each call gives others."""
    graph, (seed, number) = result.graph, result.seed()
    counters = positions(graph, product(graph, result.sizes)).reshape(result.shape) + seed[1]

    def body(builder: Builder, counter: SSAValue, key: SSAValue, *old: SSAValue) -> list[SSAValue]:
        upper = op("arith.shrui")(builder, counter, builder.constant(_WORD_BITS, i64))
        left, right, key = (cast(builder, x, i32) for x in (counter, upper, key))
        xor, multiplier = op("arith.xori"), builder.constant(MULTIPLIER, i32)
        for _ in range(ROUNDS):
            low, high = builder.insert(arith.MulUIExtendedOp(left, multiplier)).results
            left, right = xor(builder, xor(builder, high, key), right), low
            key = op("arith.addi")(builder, key, builder.constant(KEY_STEP, i32))
        return [left, right]

    inputs = [(counters.value, range(counters.ndim)), ((seed[0] + number).value, [])]
    values = graph.nest(result.sizes, inputs, [Output(_WORD)] * 2, body)
    return [SymbolicTensor(graph, value, result.sizes, _WORD) for value in values]


def _bits(result: ResultMetadata) -> SymbolicTensor:
    """A random int64 for each element."""
    upper, lower = (word.astype(INT64) for word in _words(result))
    return upper << _WORD_BITS | lower & (2**_WORD_BITS - 1)


def _fraction(bits: SymbolicTensor, dtype: np.dtype) -> SymbolicTensor:
    digits = np.finfo(dtype).nmant + 1
    return (bits & (2**digits - 1)).astype(dtype) * 2.0**-digits


def _unit(result: ResultMetadata, dtype: np.dtype) -> SymbolicTensor:
    """Uniform from 0 up to but not including 1, in f32 or f64."""
    return _fraction(_words(result)[0] if dtype == FLOAT32 else _bits(result), dtype)


def _draws(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a rule that needs none of the keywords which describe its result."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(rule)
        def with_default_generator(*arguments: Any, generator: Any = None, **keywords: Any) -> Any:
            if generator is not None:
                raise Unsupported("it has a generator of its own")
            return rule(*arguments, **{name: keywords[name] for name in keywords.keys() & {"p"}})

        translates(*names)(with_default_generator)
        return rule

    return register


def _float_dtype(result: ResultMetadata) -> np.dtype:
    if not is_float(result.dtype):
        raise Unsupported("its result is not of floats")
    return working_dtype(result.dtype)


@_draws("uniform")
def _uniform(result: ResultMetadata, _: Any = None, low: Any = 0.0, high: Any = 1.0) -> SymbolicTensor:
    """A number that would round up to `high` becomes the one before it."""
    if not isinstance(low, int | float) or not isinstance(high, int | float) or low > high:
        raise Unsupported("its bounds are known only at run time, or are in the wrong order")
    ends = np.array([high, low], result.dtype)
    unit = _unit(result, _float_dtype(result))
    return xp.minimum(unit * (high - low) + low, float(np.nextafter(ends[0], ends[1])))


_draws("rand", "rand_like")(lambda result, _: _uniform(result))


@_draws("randn", "randn_like")
def _standard_normal(result: ResultMetadata, _: Any = None) -> SymbolicTensor:
    """By the Box-Muller transform."""
    if (dtype := _float_dtype(result)) == FLOAT32:
        radius, angle = (_fraction(word, dtype) for word in _words(result))
    else:
        radius, angle = _unit(result, dtype), _unit(result, dtype)
    return xp.sqrt(-2 * xp.log(1 - radius)) * xp.cos(math.tau * angle - math.pi)


@_draws("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor", "normal.float_float")
def _normal(result: ResultMetadata, mean: Any, deviation: Any = 1.0, _: Any = None) -> SymbolicTensor:
    if isinstance(deviation, int | float) and deviation < 0:
        raise Unsupported("its standard deviation is negative")
    return _standard_normal(result) * deviation + mean


_draws("normal_functional")(lambda result, _, mean=0.0, deviation=1.0: _normal(result, mean, deviation))


@_draws("exponential")
def _exponential(result: ResultMetadata, _: Any, rate: Any = 1.0) -> SymbolicTensor:
    """Never zero, since samplers divide by it."""
    if isinstance(rate, int | float) and rate <= 0:
        raise Unsupported("its rate is not positive")
    dtype = _float_dtype(result)
    return xp.maximum(-xp.log1p(-_unit(result, dtype)), float(np.finfo(dtype).eps) / 2) / rate


@_draws("log_normal")
def _log_normal(result: ResultMetadata, _: Any, mean: float = 1.0, deviation: float = 2.0) -> SymbolicTensor:
    return xp.exp(_normal(result, mean, deviation))


@_draws("cauchy")
def _cauchy(result: ResultMetadata, _: Any, median: float = 0.0, scale: float = 1.0) -> SymbolicTensor:
    return xp.tan(math.pi * (_unit(result, _float_dtype(result)) - 0.5)) * scale + median


@_draws("geometric")
def _geometric(result: ResultMetadata, _: Any, p: float) -> SymbolicTensor:
    return xp.floor(xp.log1p(-_unit(result, FLOAT32)) / math.log1p(-p)) + 1


@_draws("randint.low")
def _integers(result: ResultMetadata, low: Any, high: Any, _: Any = None) -> SymbolicTensor:
    if isinstance(low, int) and isinstance(high, int) and not 0 < high - low < 2**63:
        raise Unsupported("its range is empty, or holds 2^63 numbers or more")
    return (_bits(result) & (2**63 - 1)) % (high - low) + low


_draws("randint")(lambda result, high, _: _integers(result, 0, high))
_draws("randint_like")(lambda result, _, high: _integers(result, 0, high))
_draws("randint_like.low_dtype")(lambda result, _, low, high: _integers(result, low, high))


@_draws("bernoulli.p", "bernoulli.Tensor")
def bernoulli(result: ResultMetadata, _: Any, p: Any = 0.5) -> SymbolicTensor:
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise Unsupported("its probability is not between 0 and 1")
    return _unit(result, FLOAT32) < as_tensor(result.graph, p, FLOAT32).astype(FLOAT32)


_draws("bernoulli")(lambda result, p: bernoulli(result, None, p))


@_draws("native_dropout")
def _dropout(
    result: ResultMetadata, x: SymbolicTensor, p: Any, train: bool | None
) -> tuple[SymbolicTensor, SymbolicTensor]:
    """As in PyTorch, a NaN or an infinity that is dropped gives a NaN."""
    if train is False:
        return x, xp.ones_like(x, dtype=bool)
    if not isinstance(p, int | float):
        raise Unsupported("its probability is known only at run time")
    kept = bernoulli(result, None, 1 - p)
    return widened(x) * kept.astype(_float_dtype(result)) * (1 / (1 - p) if p < 1 else 0.0), kept
