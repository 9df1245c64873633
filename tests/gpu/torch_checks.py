"""gpumem under PyTorch, through ctypes: torch_checks.py CHECK."""

import ctypes
import os
import sys

import torch
import torch.distributed as dist

MIB = 1 << 20
FreeHook = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


def load_gpumem():
    gpumem = ctypes.CDLL("libgpumem.so.1")
    gpumem.gpumem_last_error.restype = ctypes.c_char_p
    return gpumem


def live_blocks_and_bytes(gpumem):
    first_fields = (ctypes.c_uint64 * 2)()
    assert gpumem.gpumem_get_stats(first_fields, ctypes.c_size_t(ctypes.sizeof(first_fields))) == 0
    return tuple(first_fields)


def nccl_pool():
    """PyTorch's NCCL memory pool allocates from the preloaded gpumem."""
    gpumem = load_gpumem()
    device = torch.device("cuda", 0)
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    backend = dist.group.WORLD._get_backend(device)
    pool = torch.cuda.MemPool(backend.mem_allocator)

    blocks_before, bytes_before = live_blocks_and_bytes(gpumem)
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.ones(64 * MIB, dtype=torch.uint8, device=device)
    blocks, size = live_blocks_and_bytes(gpumem)
    print(f"gpumem's live blocks: {blocks_before} -> {blocks}; bytes: {bytes_before} -> {size}")
    assert (blocks - blocks_before, size - bytes_before) == (1, 64 * MIB)

    backend.register_mem_pool(pool)
    dist.all_reduce(tensor)
    assert tensor.sum().item() == 64 * MIB
    backend.deregister_mem_pool(pool)
    dist.destroy_process_group()


class HookWatcher:
    def __init__(self):
        self.gpumem = load_gpumem()
        self.freed = []
        self.hook = FreeHook(lambda base, size, user: self.freed.append(base))
        self.id = ctypes.c_uint64()
        assert self.gpumem.gpumem_free_hook_add(self.hook, None, 0, ctypes.byref(self.id)) == 0

    def check_one_free(self, when):
        tensor = torch.ones(64 * MIB, dtype=torch.uint8, device="cuda")
        address = tensor.data_ptr()
        self.freed.clear()
        del tensor
        torch.cuda.empty_cache()
        assert self.freed.count(address) == 1, (when, address, self.freed)
        assert self.gpumem.gpumem_is_intercepting(), self.gpumem.gpumem_last_error()
        print(f"the hook fired once {when}", flush=True)

    def close(self):
        assert self.gpumem.gpumem_free_hook_remove(self.id) == 0


def profile(watcher):
    """Hooks fire during and after a profile, and the profiler still sees the frees and kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        watcher = watcher or HookWatcher()
        watcher.check_one_free("under the profiler")
    names = {event.name for event in profiler.events()}
    assert "cudaFree" in names and any("kernel" in name for name in names), names
    watcher.check_one_free("after the profiler")
    watcher.close()


def profiler_after_gpumem():
    watcher = HookWatcher()
    watcher.check_one_free("before the profiler")
    profile(watcher)


def profiler_before_gpumem():
    torch.ones(1, device="cuda")
    profile(None)


CHECKS = {
    "nccl-pool": nccl_pool,
    "profiler-after-gpumem": profiler_after_gpumem,
    "profiler-before-gpumem": profiler_before_gpumem,
}

if __name__ == "__main__":
    CHECKS[sys.argv[1]]()
