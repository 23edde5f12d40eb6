"""A training step under DistributedDataParallel: each rank takes a share of the batch.

    torchrun --standalone --nproc-per-node 2 examples/data_parallel.py

It uses a GPU for each rank if there are enough, and else the CPU and the interpreter.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

from warploom.frontend.torch_backend import backend, leftovers


def main():
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_gpus = torch.cuda.device_count() >= ranks
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)

    torch.manual_seed(0)  # Every rank makes the same model and the same batch.
    model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Tanh(), nn.Linear(512, 512, bias=False)).to(
        device
    )
    batch = torch.randn(ranks, 2, 8, 512).to(device)
    wanted = torch.autograd.grad(model(batch).square().sum() / ranks, list(model.parameters()))

    # Each weight fills a bucket, so PyTorch divides the graph there, to overlap communication with it.
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    compiled, (first, second) = torch.compile(parallel, backend=backend), batch[rank]
    with parallel.no_sync():
        compiled(first).square().sum().backward()
    compiled(second).square().sum().backward()

    torch.testing.assert_close([x.grad for x in model.parameters()], list(wanted), atol=1e-4, rtol=1e-4)
    assert not leftovers()
    print(f"rank {rank} of {ranks} has the gradients of the whole batch")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
