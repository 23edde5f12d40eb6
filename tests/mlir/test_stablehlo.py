"""JAX functions and their gradients, from StableHLO's text, against JAX's own results."""

import re
import sys

import numpy as np
import pytest

import warploom as wl
from warploom.tools.bench import xla

from ..support.commands import command
from ..support.graphs import PLACES, THOROUGH, assert_close, normal, run

pytest.importorskip("iree.compiler", reason="needs the extra `stablehlo`")
jax = pytest.importorskip("jax", reason="needs JAX, to write StableHLO and to say what it gives")
jnp, lax = jax.numpy, jax.lax

ODD = np.float32([0, -0.0, 1, -np.inf, np.nan, np.inf, -np.inf, 2.5, 1, -np.nan, -1, 2.5])
BYTES = np.uint8([200, 3, 255, 128, 7, 90, 131, 0])
(X, Y), ROWS = normal((6, 6), (6, 6)), np.int32([1, 9, -1, 1, -8, 3])


def gradient(function):
    return jax.grad(lambda *arguments: jnp.sin(function(*arguments)).sum())


def scatters(x, rows, y):
    """Each has indices that repeat or lie out of range, which JAX skips."""
    return (
        x.at[rows].add(y),
        x.at[:, rows].max(y),
        x.at[rows[:3]].apply(lambda row: 2 * row + 1),
        x.at[rows[1], 2:4].set(9.0),
        x.at[2:, 2:].add(y[:4, :4]).at[3, 1:4].set(y[0, :3]).at[:, 5].max(0.0).at[9].set(1.0),
        jax.vmap(lambda row, at: lax.dynamic_update_slice(row, y[0, :2], (at,)))(x, rows),
        gradient(lambda x: jnp.take_along_axis(x, rows[:, None] % 6, 1))(x),
    )


def pooling_gradients(x):
    """Of equal elements, the first gets the gradient."""
    windows = [((2, 2), (2, 2), "VALID"), ((3, 2), (2, 1), "SAME")]
    return [gradient(lambda x, w=w: lax.reduce_window(x, -jnp.inf, lax.max, *w))(x.round()) for w in windows]


def unsigned(a):
    square = a.reshape(2, 4)
    product = lax.dot(square, square.T, preferred_element_type=jnp.int32)
    return product, a[::-1], a[a % 8], a.at[1].max(a[0]), jnp.cumsum(a, dtype=a.dtype), lax.cummax(a), a // 3


def loops(x, n):
    """The last loop would never end, but its branch is not taken."""

    def doubled(x):
        return lax.while_loop(lambda x: x.sum() < 100, lambda x: 2 * x, x)

    counted = lax.fori_loop(0, n, lambda i, x: x / 2 + i, x)
    return doubled(abs(x)), counted, lax.cond(n < 0, doubled, jnp.negative, -abs(x))


def recurrence(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs, reverse=True)[1]


def convolution(x, w):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), layout, feature_group_count=2)


CASES = {
    "orders": (lambda x: (jnp.sort(x), jnp.argsort(x, descending=True), lax.top_k(x, 11), x.argmax()), ODD),
    "best": (lambda x: lax.top_k(x, 1), X),
    "scatters": (scatters, X, ROWS, Y),
    "computed places": (
        lambda x, y: x.at[:, :, 2 * jnp.arange(9) - 1].set(jnp.resize(y, (33, 8, 9))),
        *normal((33, 8, 3), (5,)),
    ),
    "pooling": (pooling_gradients, X),
    "unsigned": (unsigned, BYTES),
    "loops": (loops, X[0], np.int32(3)),
    "scans": (
        lambda x: lax.reduce_window(x, 1.0, lambda a, b: jnp.maximum(a, b) + 0, (6,), (1,), [(5, 0)]),
        X[0],
    ),
}
if THOROUGH:
    CASES |= {
        "recurrence": (gradient(recurrence), X, Y),
        "convolution": (gradient(convolution), *normal((2, 5, 6, 4), (3, 2, 2, 6))),
        "random": (
            lambda key: (jax.random.normal(key, (7,)), jax.random.permutation(key, 9)),
            np.uint32([1, 2]),
        ),
        "long rows": (lambda x: (jnp.argsort(x), lax.top_k(x, 5)), (normal((2, 700))[0] * 20).round()),
        "vocabulary": (lambda x: lax.top_k(x, 7), (normal((2, 9001))[0] * 3).round()),
        "statistics": (lambda x: (jnp.median(x, 1), jnp.unique(x.round(), size=4), jnp.histogram(x, 5)), X),
        "solver": (lambda x, b: jax.scipy.sparse.linalg.cg(x @ x.T + 9 * jnp.eye(6), b)[0], X, Y[0]),
        "special": (
            lambda x: (jax.scipy.special.gammaln(x * x), jax.scipy.special.gammainc(2.0, x * x)),
            X[0],
        ),
    }


def on_cpu(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(function).lower(*arguments)
        results = lowered.compile({"xla_backend_optimization_level": 0})(*arguments)
    return lowered.as_text(), list(map(np.asarray, jax.tree.leaves(results)))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("case", CASES)
def test_a_function_gives_what_jax_gives(case, place):
    function, *arguments = CASES[case]
    text, wanted = on_cpu(function, *arguments)
    for pair in zip(run(text, list(map(np.asarray, arguments)), place), wanted, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("case", ["block", *["gradient"] * THOROUGH])
def test_the_benchmarks_transformer_block(case, place):
    sizes = xla.Sizes(batch=1, tokens=16, width=32, heads=2, hidden=64)
    arguments = jax.tree.map(np.asarray, xla.arguments(sizes))
    text, wanted = on_cpu(xla.functions(sizes)[case], *arguments)
    for pair in zip(run(text, jax.tree.leaves(arguments), place), wanted, strict=True):
        assert_close(*pair, xla.TOLERANCE)


def test_jaxs_spellings_are_fused_and_parallel():
    """Its masks and labels are i32, and its argmax has a body of its own."""

    def best_of_attention(q):
        return jax.nn.dot_product_attention(q, q, q, is_causal=True), q.argmax(1)

    text = jax.jit(best_of_attention).lower(jax.ShapeDtypeStruct((1, 512, 2, 64), jnp.bfloat16)).as_text()
    fused = command("warploom-opt", "-p", "graph-inline,loops-fuse", stdin=text).stdout
    assert fused.count("loops.kernel") == 2
    assert "loops.fold" not in fused
    assert re.search(r"loops.index %p\d - %r\d|loops.index -%r\d", fused)


def test_a_product_rounds_its_operands_if_its_algorithm_says_so():
    text = jax.jit(lambda x: lax.dot(x, x, precision="BF16_BF16_F32")).lower(X).as_text()
    rounded = X.astype(jnp.bfloat16).astype(np.float32)
    assert_close(*run(text, [X]), rounded @ rounded)


def test_symbolic_shapes_take_any_size_and_jax_arrays_come_back():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6"), jnp.float32)
    function = jax.jit(lambda x: jax.nn.softmax(x.reshape(-1, 3)) / x.shape[0])
    result = wl.compile(jax.export.export(function)(shape).mlir_module())(jnp.asarray(X[:5]))
    assert isinstance(result, jax.Array)
    assert_close(np.asarray(result), np.asarray(function(X[:5])))


@pytest.mark.parametrize("place", PLACES)
def test_indexing_scans_and_unsigned_integers_with_symbolic_shapes(place):
    def function(x, rows, codes):
        updated = lax.dynamic_update_slice(x, x[:2, :3], (codes[0], codes[4]))
        columns = lax.dynamic_slice_in_dim(x, rows[1], 2, 1)
        return x[rows], x[:, 1:3], columns, updated, lax.cumsum(x[:, :4], 1, reverse=True), jnp.sign(codes)

    arguments, shapes = (X, ROWS, BYTES), jax.export.symbolic_shape("a + 4, b + 4, c, d + 5")
    specs = [
        jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip((shapes[:2], shapes[2:3], shapes[3:]), arguments)
    ]
    text = jax.export.export(jax.jit(function))(*specs).mlir_module()
    for pair in zip(run(text, list(arguments), place), on_cpu(function, *arguments)[1], strict=True):
        assert_close(*pair)


def test_a_function_that_needs_concrete_shapes_says_so():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    text = jax.export.export(jax.jit(lambda x: lax.pad(x, 0.0, [(-1, 0, 0)])))(shape).mlir_module()
    with pytest.raises(wl.CompileError, match=r"cannot lower this stablehlo\.pad; try concrete shapes"):
        wl.compile(text)


@pytest.mark.parametrize("place", PLACES)
def test_forms_that_jax_never_writes(place):
    """A sum of booleans is their `or`, an index past 2^63 is large, and a tuple is several results."""
    text = """func.func @main(%b: tensor<2xi1>, %x: tensor<3xi32>, %far: tensor<ui64>)
        -> tuple<tensor<2xi1>, tensor<1xi32>> {
      %sum = stablehlo.add %b, %b : tensor<2xi1>
      %last = stablehlo.dynamic_slice %x, %far, sizes = [1] : (tensor<3xi32>, tensor<ui64>) -> tensor<1xi32>
      %both = stablehlo.tuple %sum, %last : tuple<tensor<2xi1>, tensor<1xi32>>
      return %both : tuple<tensor<2xi1>, tensor<1xi32>>
    }"""
    found = run(text, [np.array([True, False]), np.int32([4, 5, 6]), np.array(2**63 + 1, np.uint64)], place)
    assert [x.tolist() for x in found] == [[True, False], [6]]


def test_shardings_are_ignored():
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:1])
    sharding = jax.NamedSharding(mesh, jax.P("rows"))
    text, (wanted,) = on_cpu(
        lambda x: lax.with_sharding_constraint(x * 2, sharding), jax.device_put(X, sharding)
    )
    assert "sdy.mesh" in text
    assert_close(*run(text, [X]), wanted)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: abs(lax.complex(x, x)), "complex numbers are not supported; keep the real"),
        (lambda x: jnp.fft.rfft(x).real, "FFTs are not supported"),
        (lambda x: lax.approx_max_k(x, 2), r"the custom call @ApproxTopK .*; use jax\.lax\.top_k"),
        (lambda x: lax.rng_uniform(x[0, 0], x[0, 1], (4,)), "stablehlo.rng has no seed"),
        (lambda x: x.astype(jnp.int4), "on i4 is not supported"),
    ],
)
def test_a_refusal_points_at_the_python_line(function, message):
    text = jax.jit(function).lower(X).as_text(debug_info=True)
    line = function.__code__.co_firstlineno
    with pytest.raises(wl.CompileError, match=rf"test_stablehlo\.py:{line}:\d+: .*{message}"):
        wl.compile(text)


def test_without_locations_an_error_points_into_the_text(tmp_path):
    (path := tmp_path / "f.mlir").write_text(
        "func.func @f(%x: tensor<2xf32>) {\n  %y = stablehlo.abs %x : tensor<3xf32>\n  return\n}"
    )
    outcome = command("warploom-run", path)
    assert outcome.status == 1
    assert f"{path}:2:22: use of value '%x' expects different type" in outcome.stderr


def test_without_the_extra_the_message_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "iree", None)
    with pytest.raises(wl.CompileError, match=r"StableHLO needs .*pip install 'warploom\[stablehlo\]'"):
        wl.compile(jax.jit(jnp.negative).lower(X).as_text())


@pytest.mark.parametrize("place", PLACES)
def test_tosa_in_the_syntax_of_mlir_22(place):
    text = """func.func @main(%u: tensor<4xui8>, %x: tensor<2x2xf32>) -> (tensor<4xi8>, tensor<2x1xf32>) {
      %scale = "tosa.const"() <{values = dense<1073741824> : tensor<1xi32>}> : () -> tensor<1xi32>
      %shift = "tosa.const"() <{values = dense<30> : tensor<1xi8>}> : () -> tensor<1xi8>
      %middle = "tosa.const"() <{values = dense<-128> : tensor<1xi8>}> : () -> tensor<1xi8>
      %zero = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
      %signed = tosa.rescale %u, %scale, %shift, %middle, %zero {input_unsigned = true,
          output_unsigned = false, per_channel = false, rounding_mode = SINGLE_ROUND, scale32 = true}
          : (tensor<4xui8>, tensor<1xi32>, tensor<1xi8>, tensor<1xi8>, tensor<1xi8>) -> tensor<4xi8>
      %top = tosa.reduce_max %x {axis = 1 : i32} : (tensor<2x2xf32>) -> tensor<2x1xf32>
      return %signed, %top : tensor<4xi8>, tensor<2x1xf32>
    }"""
    signed, top = run(text, [BYTES[:4], np.float32([[-np.inf, -np.inf], [1, 2]])], place)
    assert_close(signed, np.int8([72, -125, 127, 0]))
    assert_close(top, np.float32([[-np.inf], [2]]))


def test_the_benchmark_checks_before_it_times(monkeypatch):
    torch = pytest.importorskip("torch")
    sizes = xla.Sizes(batch=1, tokens=8, width=8, heads=1, hidden=8)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(xla, "CALLS", 1)
    with jax.default_device(jax.devices("cpu")[0]):
        function, given = jax.jit(lambda weights, x: x @ weights), (jnp.eye(8), xla.arguments(sizes)[1] * 1.0)
        assert list(xla.measure("f", function, given, quick=True)) == [
            "case",
            "ratio",
            "XLA us",
            "warploom us",
            "predicted us",
        ]
        monkeypatch.setattr(xla, "TOLERANCE", -1)
        assert "result 0 is off by" in xla.measure("f", function, given, quick=True)["failure"]
