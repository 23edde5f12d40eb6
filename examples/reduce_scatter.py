"""A matmul split along K over several GPUs, whose finished tiles are added up while later tiles compute.

    python examples/reduce_scatter.py                  # four ranks, in the interpreter
    torchrun --standalone --nproc-per-node 2 examples/reduce_scatter.py    # two ranks, on one or two GPUs

Each rank holds a part of K, and ends with the full sums for its own share of the rows. The ranks form a ring.
In each step a rank multiplies one share, adds what the rank before it has sent for that share, and stores the
sum straight into the next rank's memory. Two ranks have shared one GPU, but it has not run on two.
"""

import os

import ml_dtypes
import numpy as np

import warploom as wl
from warploom.interpreter.ranks import concurrent_ranks

TILE, STEP = 128, 64


@wl.kernel
def matmul_reduce_scatter(a, b, out, inbox, flags, next_inbox, next_flags, rank, call):
    """`call` counts from 0. The flags only grow, and calls alternate between the two halves of the inbox.

    A rank cannot end a call before the next rank has begun it, so that rank has read the other half by then.
    """
    ranks, (rows, columns) = inbox.shape[1] + 1, out.shape
    for step, i, j in wl.grid((ranks, rows, columns), step=(1, TILE, TILE)):
        share = (rank + ranks - 1 - step) % ranks
        acc = wl.zeros((TILE, TILE))
        for k in range(0, a.shape[1], STEP):
            acc += a.load((share * rows + i, k), (TILE, STEP)) @ b.load((k, j), (STEP, TILE))
        if step > 0:
            flags.wait((step - 1, i // TILE, j // TILE), call + 1, scope="system")
            acc += inbox[call % 2, step - 1].load((i, j), (TILE, TILE))
        if step < ranks - 1:
            next_inbox[call % 2, step].store((i, j), acc)
            next_flags.signal((step, i // TILE, j // TILE), scope="system")
        else:
            out.store((i, j), acc)


def buffer_shapes(ranks, rows, columns):
    """The shapes of a rank's inbox, in f32, and of its flags, in i32. `rows` is the size of its share."""
    return (2, ranks - 1, rows, columns), (ranks - 1, -(-rows // TILE), -(-columns // TILE))


def simulate(ranks=4, rows=128, columns=256, depth=128, level="async", calls=2):
    random, (inbox_shape, flags_shape) = np.random.default_rng(0), buffer_shapes(ranks, rows, columns)
    inboxes = [np.zeros(inbox_shape, np.float32) for _ in range(ranks)]
    flags, program = [np.zeros(flags_shape, np.int32) for _ in range(ranks)], None
    for call in range(calls):
        a = random.integers(-2, 3, (ranks, ranks * rows, depth)).astype(ml_dtypes.bfloat16)
        b = random.integers(-2, 3, (ranks, depth, columns)).astype(ml_dtypes.bfloat16)
        outs = [np.zeros((rows, columns), np.float32) for _ in range(ranks)]
        with concurrent_ranks():
            for rank in range(ranks):
                peer = (rank + 1) % ranks
                buffers = inboxes[rank], flags[rank], inboxes[peer], flags[peer]
                arguments = a[rank], b[rank], outs[rank], *buffers, rank, call
                program = program or matmul_reduce_scatter.compile(*arguments)
                program.interpret(*arguments, level=level)
        assert np.array_equal(np.concatenate(outs), (a.astype(np.float32) @ b.astype(np.float32)).sum(axis=0))


def run_on_gpus(rows=512, columns=2048, depth=2048):
    import torch
    import torch.distributed as dist
    from torch.distributed import _symmetric_memory as symmetric

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    cards = torch.cuda.device_count()
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % cards))
    # With fewer GPUs than ranks, each rank gets its share of one's multiprocessors.
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = str(int(ranks > cards))
    blocks = torch.cuda.get_device_properties(device).multi_processor_count // -(-ranks // cards)
    dist.init_process_group("gloo")
    own, theirs = [], []
    for shape, dtype in zip(buffer_shapes(ranks, rows, columns), (torch.float32, torch.int32)):
        own.append(symmetric.empty(shape, dtype=dtype, device=device).zero_())
        theirs.append(
            symmetric.rendezvous(own[-1], dist.group.WORLD).get_buffer((rank + 1) % ranks, shape, dtype)
        )
    torch.cuda.synchronize()
    dist.barrier()  # No rank may signal before every rank has cleared its flags.

    torch.manual_seed(rank)
    out, program = torch.empty(rows, columns, device=device), None
    for call in range(3):
        shapes = (ranks * rows, depth), (depth, columns)
        a, b = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in shapes)
        arguments = a, b, out, *own, *theirs, rank, call
        program = program or matmul_reduce_scatter.compile(*arguments, blocks=blocks, watchdog=True)
        dist.all_reduce(wanted := (a.float() @ b.float()).cpu())
        program(*arguments)
        assert torch.equal(out.cpu(), wanted.chunk(ranks)[rank])
    print(f"rank {rank} of {ranks} agrees with torch.distributed")
    dist.destroy_process_group()


if __name__ == "__main__":
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        run_on_gpus()
    else:
        simulate()
        print("four ranks agree with the whole matmul, and the checker found no race")
