"""The `networks` suite: whole models with random weights, in bf16. It needs `transformers` and `timm`."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .workloads import BenchWorkload, Case

GIGABYTES = 10

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
PROMPT, CACHE_LENGTH = 1024, 2048


def _transformer(kind: str, head: str = "", **settings: Any) -> Any:
    library = import_module("transformers")
    config = library.AutoConfig.for_model(kind, **settings)
    return getattr(library, f"AutoModel{head}").from_config(config).bfloat16().eval()


def _tokens(batch: int, length: int) -> Tensor:
    return torch.randint(30000, (batch, length))


def _text_inference(model: Any, batch: int, length: int, **keywords: Any) -> BenchWorkload:
    return BenchWorkload(lambda ids: model(input_ids=ids, **keywords)[0], (_tokens(batch, length),))


def _text_training(model: Any, batch: int, length: int) -> BenchWorkload:
    def loss(ids: Tensor) -> Tensor:
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    return BenchWorkload(loss, (_tokens(batch, length),), trained=model.train())


def _decoding(batch: int) -> BenchWorkload:
    """Decode one token after a prompt. Each call rewinds the KV cache, so that all calls do the same work."""
    model = _transformer("llama", "ForCausalLM", **LLAMA_1B)
    cache = import_module("transformers").StaticCache(config=model.config, max_cache_len=CACHE_LENGTH)
    model(input_ids=_tokens(batch, PROMPT), past_key_values=cache, logits_to_keep=1)
    position = torch.tensor([[PROMPT]])
    counters = [getattr(layer, "cumulative_length", None) for layer in cache.layers]
    counters = [counter for counter in counters if isinstance(counter, Tensor)]

    def next_logits(ids: Tensor) -> Tensor:
        logits = model(input_ids=ids, past_key_values=cache, position_ids=position).logits
        for counter in counters:
            counter.sub_(1)
        return logits

    return BenchWorkload(next_logits, (_tokens(batch, 1),))


def _audio_inference() -> BenchWorkload:
    heads: dict[str, Any] = {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
    model = _transformer(
        "whisper", d_model=768, encoder_layers=12, encoder_ffn_dim=3072, decoder_layers=1, **heads
    )
    encoder = model.encoder
    return BenchWorkload(lambda sound: encoder(sound)[0], (torch.randn(8, 80, 3000).bfloat16(),))


def vision(name: str, batch: int = 64, training: bool = False) -> BenchWorkload:
    layout = torch.channels_last
    model = import_module("timm").create_model(name).to(torch.bfloat16, memory_format=layout).train(training)
    images = torch.randn(batch, 3, 224, 224).to(torch.bfloat16, memory_format=layout)
    if training:
        return BenchWorkload(lambda x: model(x).float().square().mean(), (images,), trained=model)
    return BenchWorkload(model, (images,))


def cases(seed: int) -> dict[str, Case]:
    no_dropout: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    shallow: dict[str, Any] = LLAMA_1B | {"num_hidden_layers": 4, "vocab_size": 32000}
    return {
        "llama1b_decode_b1": partial(_decoding, 1),
        "llama1b_decode_b32": partial(_decoding, 32),
        "llama1b_prefill": lambda: _text_inference(
            _transformer("llama", **LLAMA_1B), 2, 2048, use_cache=False
        ),
        "bert_base": lambda: _text_inference(_transformer("bert"), 32, 512),
        "gpt2": lambda: _text_inference(_transformer("gpt2", "ForCausalLM"), 8, 1024, use_cache=False),
        "t5_encoder": lambda: _text_inference(_transformer("t5").encoder, 32, 512),
        "whisper_encoder": _audio_inference,
        "vit_b16": partial(vision, "vit_base_patch16_224"),
        "swin_tiny": partial(vision, "swin_tiny_patch4_window7_224"),
        "resnet50": partial(vision, "resnet50"),
        "mobilenet_v3": partial(vision, "mobilenetv3_large_100", 128),
        "convnext_tiny": partial(vision, "convnext_tiny"),
        "train_gpt2": lambda: _text_training(_transformer("gpt2", "ForCausalLM", **no_dropout), 8, 1024),
        "train_llama_4_layers": lambda: _text_training(
            _transformer("llama", "ForCausalLM", **shallow), 4, 2048
        ),
        "train_resnet18": partial(vision, "resnet18", training=True),
    }
