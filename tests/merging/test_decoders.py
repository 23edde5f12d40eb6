"""Whole decoders from PyTorch, as one kernel."""

import runpy
from pathlib import Path

import pytest

import warploom as wl

from ..support.graphs import THOROUGH
from ..support.ptxas import assemble

torch = pytest.importorskip("torch")

from warploom.frontend.torch_backend import backend, programs  # noqa: E402
from warploom.tools.bench import decoders, measuring, workloads  # noqa: E402

TINY = decoders.Llama(layers=2, width=128, hidden=128, heads=4, key_heads=1, vocabulary=48, cache_length=256)
EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"
thorough = pytest.mark.skipif(not THOROUGH, reason="set WARPLOOM_THOROUGH=1 to run it")


@torch.no_grad()
@pytest.mark.parametrize("batch", [1, pytest.param(8, marks=thorough)])
def test_an_exported_decoder_is_one_launch_that_reads_only_what_the_mask_leaves(batch):
    torch.manual_seed(0)
    model, inputs = decoders.Decoder(TINY, batch), (torch.randint(48, (batch, 1)), torch.tensor([20]))
    program = wl.compile(torch.export.export(model, inputs), merge=True, blocks=4)
    assert len(program.launches(*inputs)) == 1
    caches = [x for layer in model.layers for x in (layer.keys, layer.values)]
    wanted, rows = model(*inputs), [x[:, :, 20].clone() for x in caches]
    for level in ("tile", "async", "ptx") if THOROUGH else ("async",):
        for cache in caches:
            cache[:, :, 20] = 0
            if level != "tile":  # A NaN that was read would reach the result, even with a weight of 0.
                cache[:, :, 128:] = torch.nan
        assert measuring.distance(program.interpret(*inputs, level=level), wanted) < 0.03
        assert all(measuring.distance(x[:, :, 20], row) < 0.03 for x, row in zip(caches, rows))


def test_torch_compile_merges_or_says_why_not():
    inputs = torch.randn(3, 8, 32), torch.randn(8, 32), torch.randn(32, 32) / 8
    programs(clear=True)
    found = torch.compile(decoders.recurrent, backend=backend, options={"merge": True})(*inputs)
    torch.testing.assert_close(found, decoders.recurrent(*inputs))
    (called,) = programs(clear=True)
    assert called.program.ir("tile").count("tile.grid") == 1
    with pytest.raises(Exception, match=r"linalg_inv.*cannot be merged"):
        torch.compile(lambda x: torch.linalg.inv(x + 1) + 1, backend=backend, options={"merge": True})(
            inputs[2]
        )


@thorough
@pytest.mark.parametrize("name", [x for x in decoders.cases(0) if not x.startswith("transformers")])
def test_a_benchmark_is_one_launch_that_assembles(name):
    workload = workloads.built(decoders.cases(0)[name], "meta")
    with torch.no_grad():
        is_model = isinstance(workload.function, torch.nn.Module)
        graph = torch.export.export(*workload[:2]) if is_model else workloads.exported(workload)
    program = wl.compile(graph, merge=True, arch="sm_90a")
    assert program.ir("tile").count("tile.grid") == 1
    assemble(program.ptx)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=thorough), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_pretrained_model_gives_the_tokens_that_it_gives_eagerly(device):
    transformers = pytest.importorskip("transformers")
    name, generate = "distilbert/distilgpt2", runpy.run_path(str(EXAMPLE))["generate"]
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device).eval()
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    prompt = torch.tensor([[464, 300, 4207, 373]], device=device)
    assert generate(model, prompt, 5, {"merge": True})[0] == generate(model, prompt, 5)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_model_with_random_weights_generates_eager_s_tokens(kind):
    """This needs no download."""
    transformers, generate = pytest.importorskip("transformers"), runpy.run_path(str(EXAMPLE))["generate"]
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_hidden_layers": 3, "vocab_size": 4099}
    sizes |= {"intermediate_size": 1536, "num_key_value_heads": 3} if kind == "llama" else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).cuda().eval()
    prompt = torch.tensor([[464, 300, 4007, 373]], device="cuda")
    (wanted,), _ = generate(model, prompt, 80)
    assert generate(model, prompt, 80, {"merge": True})[0] == [wanted] and len(set(wanted)) > 8


@pytest.mark.gpu
@torch.no_grad()
def test_a_decoder_ends_on_a_few_multiprocessors():
    size = decoders.Llama(layers=2, width=2048, hidden=8192, vocabulary=8192)
    model, inputs = workloads.built(lambda: decoders._step(size, 1), "cuda")[:2]
    program = wl.compile(torch.export.export(model, inputs), merge=True)
    wanted, green = program(*inputs), torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    torch.cuda.synchronize()
    green.set_context()
    try:
        assert torch.equal(program(*inputs), wanted)
    finally:
        green.pop_context()


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("batch", [1, 8])
def test_a_decoder_shares_the_card_with_itself_and_with_long_kernels(batch):
    """Two calls at once cannot both have a block on every multiprocessor."""
    size = decoders.Llama(layers=3, width=2048, hidden=8192, vocabulary=8192)
    model, inputs = workloads.built(lambda: decoders._step(size, batch), "cuda")[:2]
    program, wanted = wl.compile(torch.export.export(model, inputs), merge=True), model(*inputs)
    streams, large, found = [torch.cuda.Stream() for _ in range(3)], torch.randn(4096, 4096).cuda(), []
    torch.cuda.synchronize()
    for _ in range(50):
        with torch.cuda.stream(streams[0]):
            large @ large
        for stream in streams[1:]:
            with torch.cuda.stream(stream):
                found.append(program(*inputs))
    torch.cuda.synchronize()
    assert measuring.distance(found[0], wanted) < 0.03 and all(torch.equal(x, found[0]) for x in found)
