"""PyTorch and CuPy allocate from gpumem, and a second process uses their arrays."""

import multiprocessing

import cupy
import gpumem
import torch

MIB = 1 << 20


def summary(tensor):
    return tensor.dtype, tuple(tensor.shape), tensor.detach().cpu().tolist()


def summarise(exported):
    buffer = gpumem.import_buffer(exported)
    return summary(torch.as_tensor(buffer, device="cuda")), summary(torch.from_dlpack(buffer))


def peer_main(pipe):
    """Reports what each array holds, then adds one to it."""
    while exported := pipe.recv():
        if isinstance(exported, tuple):
            pipe.send(summarise(exported[0]))
            continue
        buffer = gpumem.import_buffer(exported)
        tensor = torch.as_tensor(buffer, device="cuda")
        assert tensor.data_ptr() == buffer.ptr == cupy.asarray(buffer).data.ptr
        seen = tensor.cpu().numpy()
        tensor += 1
        del tensor, buffer
        pipe.send((seen, gpumem.stats().mappings_in_use))


def check_shared(pipe, tensor):
    before = tensor.cpu()
    pipe.send(gpumem.export_buffer(tensor))
    seen, mappings_left = pipe.recv()
    assert torch.equal(torch.from_numpy(seen), before)
    assert torch.equal(tensor.cpu(), before + 1)
    assert mappings_left == 0


def torch_pool(pipe):
    pool = gpumem.torch_pool()
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.arange(8 * MIB, dtype=torch.int64, device="cuda")
    assert gpumem.stats().live_bytes == 64 * MIB
    check_shared(pipe, tensor)
    check_shared(pipe, tensor.view(4096, -1)[5:90:3, 7:20].T)
    del tensor, pool
    torch.cuda.empty_cache()
    assert gpumem.stats().live_bytes == 0
    print("a second process read and wrote a tensor from the pool, and a strided view of it")


def torch_default_allocator(pipe):
    check_shared(pipe, torch.arange(1000, dtype=torch.float32, device="cuda")[10:])
    print("a second process read and wrote a tensor from PyTorch's own allocator")


def torch_kinds(pipe):
    numbers = torch.arange(6.0, device="cuda")
    types = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.complex64)
    tensors = [numbers.to(kind) for kind in types] + [
        torch.nn.Parameter(numbers.bfloat16()),
        numbers.bfloat16().view(2, 3).t(),
        numbers[:0].bfloat16(),
        numbers[:2].expand(3, 2),
        numbers.bfloat16()[3],
    ]
    for tensor in tensors:
        pipe.send((gpumem.export_buffer(tensor),))
        assert pipe.recv() == (summary(tensor),) * 2, tensor
    assert cupy.from_dlpack(gpumem.allocate(3, "<i4")).tolist() == [0, 0, 0]
    assert gpumem.stats().live_bytes == 0
    print("bfloat16, float8 and parameters arrived with their types, shapes and values")


def cupy_allocators(pipe):
    pool = gpumem.cupy_pool()
    for allocator in (gpumem.cupy_allocator, pool.malloc):
        with cupy.cuda.using_allocator(allocator):
            array = cupy.arange(MIB, dtype=cupy.int32)
            assert cupy.empty(0).size == 0
        assert gpumem.stats().live_bytes == 4 * MIB
        check_shared(pipe, torch.as_tensor(array, device="cuda"))
        assert gpumem.import_buffer(gpumem.export_buffer(array)).read(4, 4) == b"\2\0\0\0"
        del array
        pool.free_all_blocks()
        assert gpumem.stats().live_bytes == 0
    try:
        pool.malloc(1 << 40)
    except cupy.cuda.memory.OutOfMemoryError:
        print("CuPy allocated from gpumem, shared an array, and reported running out of memory")
    else:
        raise AssertionError("1 TiB was allocated")


def main():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    peer = context.Process(target=peer_main, args=(theirs,), daemon=True)
    peer.start()
    theirs.close()
    for check in (torch_pool, torch_default_allocator, torch_kinds, cupy_allocators):
        check(ours)
    ours.send(None)
    peer.join()
    assert peer.exitcode == 0
    gpumem.trim()
    assert gpumem.stats().cached_bytes == 0


if __name__ == "__main__":
    main()
