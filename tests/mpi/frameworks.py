"""mpi4py on a framework's memory, with every byte checked: frameworks.py FRAMEWORK, on 3 ranks."""

import os
import sys

MIB = 1 << 20
SIZES = [2 * MIB, 30 * MIB + 4096, 64 * 1024, 50 * MIB, 2 * MIB, 24 * MIB]


class Cupy:
    def __init__(self):
        import cupy

        self.cupy = cupy
        self.wait = cupy.cuda.runtime.deviceSynchronize
        self.empty_cache = cupy.get_default_memory_pool().free_all_blocks

    def pattern(self, size, seed):
        return self.cupy.arange(size // 8, dtype="int64") + (seed << 32)


class Torch:
    def __init__(self):
        import torch

        self.torch = torch
        self.wait = torch.cuda.synchronize
        self.empty_cache = torch.cuda.empty_cache

    def pattern(self, size, seed):
        return self.torch.arange(size // 8, dtype=self.torch.int64, device="cuda") + (seed << 32)


def run(gpu, comm):
    def new(size, seed):
        array = gpu.pattern(size, seed if comm.rank == 0 else 0)
        gpu.wait()
        return array

    def check(array, size, seed):
        assert bool((array == gpu.pattern(size, seed)).all()), (comm.rank, size, seed)

    kept = new(8 * MIB, 1)
    for turn, size in enumerate(SIZES * 2):
        seed, receiver = 10 * turn + 2, 1 + turn // 2 % 2
        beside, first = new(40 * MIB, 0), new(size, seed)
        # The cache is emptied between the messages, while the first is on its way.
        requests = [comm.Isend(first, receiver, 0)] if comm.rank == 0 else []
        del beside
        gpu.empty_cache()
        second = new(size, seed + 1)
        if comm.rank == 0:
            requests.append(comm.Isend(second, receiver, 1))
        comm.Barrier()
        if comm.rank == receiver:
            requests = [comm.Irecv(second, 0, 1), comm.Irecv(first, 0, 0)]
        for request in requests:
            request.Wait()
        if requests:
            check(first, size, seed)
            check(second, size, seed + 1)
        for array, length, value in ((second, size, seed + 1), (kept, 8 * MIB, 1)):
            comm.Bcast(array)
            check(array, length, value)
        del first, second, array, requests
        gpu.empty_cache()


def maps():
    """Counts gpumem's first maps, without which the messages went through the host."""
    from gpumem import stats

    return stats().map_misses


def main():
    if sys.argv[1] == "torch-expandable":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    gpu = Cupy() if sys.argv[1] == "cupy" else Torch()
    # smcuda needs a context before MPI starts.
    gpu.pattern(8, 0)
    from mpi4py import MPI

    try:
        run(gpu, MPI.COMM_WORLD)
        mapped = MPI.COMM_WORLD.allreduce(maps())
        assert mapped == 0 if "MPI_MAPS_BY_ITSELF" in os.environ else mapped > 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        MPI.COMM_WORLD.Abort(1)
    if MPI.COMM_WORLD.rank == 0:
        print(f"ok with {mapped} first maps")


if __name__ == "__main__":
    main()
