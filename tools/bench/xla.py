"""The `xla` suite: a transformer block in JAX, and its gradient, against XLA on the same function.

XLA's calls cannot be captured in a CUDA graph of ours, so both sides are timed by the host's clock, over
enough queued calls to hide the time that launching takes.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

from ...frontend.compile import compile
from ..command import ToolError
from .contest import medians
from .report import Row, with_progress

CALLS, ROUNDS, QUICK_ROUNDS = 20, 15, 5
TOLERANCE = 0.03  # Of a result's norm: a few roundings to bf16.


class Sizes(NamedTuple):
    batch: int = 4
    tokens: int = 2048
    width: int = 2048
    heads: int = 16
    hidden: int = 8192

    def shapes(self) -> tuple[dict[str, tuple[int, ...]], tuple[int, ...]]:
        """Of the weights, and of the input."""
        batch, tokens, width, _, hidden = self
        weights = dict.fromkeys(("query", "key", "value", "out"), (width, width))
        weights |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        return weights | dict.fromkeys(("first_gain", "second_gain"), (width,)), (batch, tokens, width)


def functions(sizes: Sizes) -> dict[str, Callable[..., Any]]:
    """Each takes the weights and the input, in bf16."""
    jax: Any = import_module("jax")
    jnp = jax.numpy

    def norm(x: Any, gain: Any) -> Any:
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(x.dtype) * gain

    def block(weights: Mapping[str, Any], x: Any) -> Any:
        normed, heads = norm(x, weights["first_gain"]), (*x.shape[:2], sizes.heads, -1)
        q, k, v = ((normed @ weights[name]).reshape(heads) for name in ("query", "key", "value"))
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["out"]
        normed = norm(x, weights["second_gain"])
        return x + (jax.nn.silu(normed @ weights["gate"]) * (normed @ weights["up"])) @ weights["down"]

    def loss(weights: Mapping[str, Any], x: Any) -> Any:
        return jnp.mean(jnp.square(block(weights, x).astype(jnp.float32)))

    return {"block": block, "gradient": jax.grad(loss, (0, 1))}


def arguments(sizes: Sizes) -> tuple[dict[str, Any], Any]:
    jnp, generator = import_module("jax.numpy"), np.random.default_rng(0)

    def normal(shape: tuple[int, ...], scale: float) -> Any:
        return jnp.asarray(generator.standard_normal(shape, np.float32) * scale, jnp.bfloat16)

    weights, x = sizes.shapes()
    return {
        name: normal(shape, shape[0] ** -0.5 if shape[1:] else 1) for name, shape in weights.items()
    }, normal(x, 1)


def _seconds(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    wait(call())
    start = time.perf_counter()
    for _ in range(CALLS - 1):
        call()
    wait(call())
    return (time.perf_counter() - start) / CALLS


def measure(case: str, jitted: Any, given: tuple[Any, ...], quick: bool) -> Row:
    jax = import_module("jax")
    program = compile(jitted.lower(*given).as_text())
    # A call on JAX's own arrays would wait for the GPU each time, so ours gets the same memory as tensors.
    tensors = [torch.from_dlpack(x) for x in jax.block_until_ready(jax.tree.leaves(given))]
    expected = map(torch.from_dlpack, jax.block_until_ready(jax.tree.leaves(jitted(*given))))
    for number, (got, wanted) in enumerate(zip(jax.tree.leaves(program(*tensors)), expected, strict=True)):
        if not (error := float((got.float() - wanted.float()).norm() / wanted.float().norm())) <= TOLERANCE:
            return {"case": case, "failure": f"result {number} is off by {error:.3g} of its size"}
    runs = {
        "XLA": (lambda: jitted(*given), jax.block_until_ready),
        "warploom": (lambda: program(*tensors), lambda _: torch.cuda.synchronize()),
    }
    seconds = medians(list(runs), lambda name: _seconds(*runs[name]), QUICK_ROUNDS if quick else ROUNDS)
    return {
        "case": case,
        "ratio": seconds["XLA"] / seconds["warploom"],
        **{f"{name} us": value * 1e6 for name, value in seconds.items()},
        "predicted us": program.explain(*tensors).data["seconds"] * 1e6,
    }


def rows(quick: bool) -> Iterator[Row]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX would take most of the memory.
    try:
        jax: Any = import_module("jax")
        jax.devices("gpu")
    except (ImportError, RuntimeError):
        raise ToolError("the suite xla needs JAX with CUDA; install `jax[cuda13]` or `jax[cuda12]`") from None
    cases, given = functions(Sizes()), arguments(Sizes())
    for case in with_progress("xla", list(cases)):
        yield measure(case, jax.jit(cases[case]), given, quick)
