"""PyTorch's own sharing between processes, of tensors from a pool on ncclMemAlloc."""

import gpumem
import torch
import torch.multiprocessing

SIZES = [1 << 10, 3 << 20, 3 << 20, 1 << 24]


def consume(tensors, done):
    for seed, size in enumerate(SIZES):
        tensor = tensors.get()
        assert torch.equal(tensor, torch.arange(size, device="cuda") + seed)
        tensor.neg_()
        torch.cuda.synchronize()
        del tensor
        done.put(gpumem.stats().map_misses)


def main():
    context = torch.multiprocessing.get_context("spawn")
    tensors, done = context.Queue(), context.Queue()
    consumer = context.Process(target=consume, args=(tensors, done), daemon=True)
    consumer.start()
    pool = gpumem.torch_pool()
    for seed, size in enumerate(SIZES):
        with torch.cuda.use_mem_pool(pool):
            tensor = torch.arange(size, device="cuda") + seed
        assert gpumem.stats().live_blocks > 0
        tensors.put(tensor)
        assert done.get(timeout=40) > 0, "the consumer mapped nothing through gpumem"
        assert torch.equal(tensor, -(torch.arange(size, device="cuda") + seed))
    consumer.join(20)
    assert consumer.exitcode == 0
    print(f"{len(SIZES)} tensors were shared")


if __name__ == "__main__":
    main()
