"""Generate text from a Hugging Face causal model, with each token computed by one merged kernel.

    python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct --check

It needs `transformers`. Without a GPU the kernel runs in the interpreter, which takes seconds for each token.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

from warploom.frontend.torch_backend import backend


@torch.no_grad()
def generate(model, prompt, count, options=None):
    """The greedy tokens after `prompt`, and the tokens a second once the step is compiled.

    With no `options`, PyTorch runs the step eagerly.
    """
    length = -(-(prompt.shape[1] + count) // 64) * 64
    cache = StaticCache(config=model.config, max_cache_len=length)
    token = model(input_ids=prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
    position = torch.full_like(token, prompt.shape[1])

    def step():
        """It updates its tensors in place, so a CUDA graph can replay it."""
        logits = model(input_ids=token, past_key_values=cache, position_ids=position).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)

    if options is not None:
        step = torch.compile(step, backend=backend, fullgraph=True, dynamic=False, options=options)
    tokens = [token.clone()]
    step()
    tokens.append(token.clone())
    if token.is_cuda and options is not None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    start = time.perf_counter()
    while len(tokens) < count:
        step()
        tokens.append(token.clone())
    return torch.cat(tokens, 1).tolist(), (count - 2) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt", default="The loom was invented")
    parser.add_argument("--tokens", type=int, default=256 if torch.cuda.is_available() else 8)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--unmerged", action="store_true", help="launch each kernel by itself")
    parser.add_argument(
        "--check", action="store_true", help="fail unless eager PyTorch gives the same tokens"
    )
    arguments = parser.parse_args()
    if arguments.tokens < 3:
        parser.error("--tokens must be at least 3, since the first two are not timed")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype).to(device).eval()
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(device)

    tokens, speed = generate(model, prompt, arguments.tokens, {"merge": not arguments.unmerged})
    print(arguments.prompt + tokenizer.decode(tokens[0]))
    print(f"{speed:.4g} tokens a second, {'on the GPU' if device == 'cuda' else 'in the interpreter'}")
    if arguments.check:
        eager, _ = generate(model, prompt, arguments.tokens)
        if tokens != eager:
            raise SystemExit(f"eager PyTorch gives other tokens: {tokenizer.decode(eager[0])!r}")
        print("eager PyTorch gives the same tokens")


if __name__ == "__main__":
    main()
