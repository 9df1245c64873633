"""PyTorch and CuPy memory from `ncclMemAlloc`. Each framework is imported when first used."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ._buffer import allocate
from ._native import Error, Status, library_path

if TYPE_CHECKING:
    import cupy
    import torch

CUDA_ERROR_MEMORY_ALLOCATION = 2


@functools.cache
def torch_allocator() -> Any:
    """For `change_current_allocator`. It is kept for good, since blocks can outlive a pool."""
    from torch.cuda.memory import CUDAPluggableAllocator

    return CUDAPluggableAllocator(str(library_path()), "gpumem_torch_alloc", "gpumem_torch_free")


def torch_pool(**options: Any) -> torch.cuda.MemPool:
    """A new pool for `torch.cuda.use_mem_pool`. The options are `torch.cuda.MemPool`'s."""
    import torch

    return torch.cuda.MemPool(torch_allocator().allocator(), **options)


def cupy_allocator(size: int) -> cupy.cuda.MemoryPointer:
    """For `cupy.cuda.set_allocator`: each array gets a block of its own."""
    import cupy

    device = cupy.cuda.runtime.getDevice()
    try:
        block = allocate(size, device=device)
    except Error as error:
        if error.status != Status.OUT_OF_MEMORY:
            raise
        # This is what makes a CuPy pool free its idle blocks and try again.
        raise cupy.cuda.runtime.CUDARuntimeError(CUDA_ERROR_MEMORY_ALLOCATION) from error
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, size, block, device), 0)


def cupy_pool() -> cupy.cuda.MemoryPool:
    """A new CuPy pool over `cupy_allocator`; give its `malloc` to `cupy.cuda.set_allocator`."""
    import cupy

    return cupy.cuda.MemoryPool(cupy_allocator)
