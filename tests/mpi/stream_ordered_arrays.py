"""mpi4py sends PyTorch tensors and CuPy arrays from their stream-ordered allocators."""

import os

os.environ["PYTORCH_ALLOC_CONF"] = "backend:cudaMallocAsync"

import cupy
import torch

# smcuda needs a context before MPI starts.
torch.cuda.synchronize()

from mpi4py import MPI  # noqa: E402

WORLD = MPI.COMM_WORLD


def exchange(name, filled, empty_cache):
    for step, count in enumerate([8, 1 << 16, 1 << 22, 1 << 22, 3 << 20, 1 << 16] * 2):
        is_sender = WORLD.rank == step % 2
        neighbour, array = filled(count, -1), filled(count, step if is_sender else -2)
        del neighbour
        torch.cuda.synchronize()
        (WORLD.Send if is_sender else WORLD.Recv)(array, 1 - WORLD.rank)
        assert bool((array == step).all()), f"{name}: wrong data in message {step}"
        del array
        if step % 3 == 0:
            empty_cache()
    print(f"ok {name}", flush=True)


assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
exchange(
    "PyTorch",
    lambda count, value: torch.full((count,), value, dtype=torch.int32, device="cuda"),
    torch.cuda.empty_cache,
)
pool = cupy.cuda.MemoryAsyncPool()
cupy.cuda.set_allocator(pool.malloc)
exchange("CuPy", lambda count, value: cupy.full(count, value, cupy.int32), pool.free_all_blocks)
