"""The exporter's programs, unedited, at every level."""

import functools

import pytest

import warploom as wl

from ..support import corpus
from ..support.graphs import THOROUGH, kernels, run, tiled
from ..support.ptxas import assemble

# One of each kind of kernel. WARPLOOM_THOROUGH=1 takes the whole corpus all the way down.
SAMPLE = ["argmax_f32", "conv_relu_maxpool_f16", "cross_entropy_f32", "cumsum_f32", "sdpa_causal_f16"]
LOWERED = corpus.NAMES if THOROUGH else SAMPLE
LAUNCHES = {
    "bert_block_dyn_f16": 5,
    "conv_relu_maxpool_f16": 2,
    "cross_entropy_f32": 2,
    "gda_scatter_f32": 2,  # Its operand is first stored in bf16 parts.
    "hand_contract_f16": 2,
    "llama_layer_bf16": 8,
    "mlp_const_f16": 2,
    "resnet_block_const_f32": 2,
    "swiglu_dyn_f16": 2,
}


@functools.cache
def compiled(name):
    return wl.compile(corpus.path_of(name))


@pytest.mark.parametrize("place", ["tile", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", corpus.NAMES)
def test_results(name, place):
    inputs = corpus.inputs_of(name)
    corpus.check(name, inputs, run(corpus.path_of(name), inputs, place))


@pytest.mark.parametrize("name", corpus.NAMES if THOROUGH else ["layernorm_f32", "sdpa_causal_f16"])
def test_results_with_no_liberties(name):
    inputs = corpus.inputs_of(name)
    corpus.check(name, inputs, run(corpus.path_of(name), inputs, exact=True))


@pytest.mark.parametrize("level", ["async", "ptx"])
@pytest.mark.parametrize("name", LOWERED)
def test_lower_levels(name, level):
    inputs = corpus.inputs_of(name)
    results = compiled(name).interpret(*inputs, level=level)
    corpus.check(name, inputs, results if isinstance(results, tuple) else [results])


@pytest.mark.parametrize("name", LOWERED)
def test_ptxas_accepts_it(name):
    assert assemble(compiled(name).ptx)


@pytest.mark.parametrize("name", [name for name in corpus.NAMES if name in LAUNCHES or "hand_" not in name])
def test_launches(name):
    assert len(kernels(tiled(corpus.path_of(name)))) <= LAUNCHES.get(name, 1)
