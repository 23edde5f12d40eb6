"""A gated MLP split across ranks: warploom compiles each rank's share, and torch.distributed adds them up.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

It uses a GPU for each rank if there are enough, and else the CPU and the interpreter.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
from torch.nn.functional import linear, silu

from warploom.frontend.torch_backend import backend

TOKENS, WIDTH, HIDDEN = 48, 64, 256


def mlp(x, gate, up, down):
    return linear(silu(linear(x, gate)) * linear(x, up), down)


def sharded(x, gate, up, down):
    return x + all_reduce(mlp(x, gate, up, down), "sum", dist.group.WORLD)


def main():
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_gpus = torch.cuda.device_count() >= ranks
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)

    torch.manual_seed(0)  # Every rank makes the same whole model, and keeps its own hidden units.
    shapes = [(TOKENS, WIDTH), (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    x, gate, up, down = ((torch.randn(shape) / 8).to(device, torch.bfloat16) for shape in shapes)
    share = gate.chunk(ranks)[rank], up.chunk(ranks)[rank], down.chunk(ranks, dim=1)[rank]

    found = torch.compile(sharded, backend=backend, fullgraph=True)(x, *share)
    torch.testing.assert_close(found, x + mlp(x, gate, up, down), atol=1e-2, rtol=2e-2)
    print(f"rank {rank} of {ranks} agrees with the whole model")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
