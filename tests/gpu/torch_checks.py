"""gpumem under PyTorch, through ctypes: torch_checks.py CHECK."""

import ctypes
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory

MIB = 1 << 20
MULTICAST_SUPPORTED = 132
FreeHook = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


def load_gpumem():
    gpumem = ctypes.CDLL("libgpumem.so.1")
    gpumem.gpumem_last_error.restype = ctypes.c_char_p
    return gpumem


def live_blocks_and_bytes(gpumem):
    first_fields = (ctypes.c_uint64 * 2)()
    assert gpumem.gpumem_get_stats(first_fields, ctypes.c_size_t(ctypes.sizeof(first_fields))) == 0
    return tuple(first_fields)


def allocate_from_nccl(backend, device):
    """A tensor of ones, from memory that PyTorch's own code takes from ncclMemAlloc."""
    if backend.supports_tensor_alloc(device):
        print("through the NCCL backend's memory pool")
        pool = torch.cuda.MemPool(backend.mem_allocator)
        with torch.cuda.use_mem_pool(pool):
            tensor = torch.ones(64 * MIB, dtype=torch.uint8, device=device)
        backend.register_mem_pool(pool)
        return tensor, pool
    print("PyTorch offers that pool only with multicast; through symmetric memory's NCCL backend")
    symmetric_memory.set_backend("NCCL")
    return symmetric_memory.empty(64 * MIB, dtype=torch.uint8, device=device).fill_(1), None


def nccl_pool():
    """PyTorch's NCCL allocator gets its memory from the preloaded gpumem."""
    gpumem = load_gpumem()
    device = torch.device("cuda", 0)
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    dist.all_reduce(torch.ones(1, device=device))
    backend = dist.group.WORLD._get_backend(device)
    multicast = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(
        ctypes.byref(multicast), MULTICAST_SUPPORTED, 0
    )
    print(f"multicast: {multicast.value}", flush=True)

    blocks_before, bytes_before = live_blocks_and_bytes(gpumem)
    tensor, pool = allocate_from_nccl(backend, device)
    blocks, size = live_blocks_and_bytes(gpumem)
    print(f"gpumem's live blocks: {blocks_before} -> {blocks}; bytes: {bytes_before} -> {size}")
    assert blocks > blocks_before and size - bytes_before >= 64 * MIB

    dist.all_reduce(tensor)
    assert tensor.sum().item() == 64 * MIB
    if pool is not None:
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
