"""The GPU memory layer for MPI and NCCL programs.

Importing this loads neither CUDA nor PyTorch, CuPy or Triton.
"""

from ._buffer import Buffer, allocate, export_buffer, import_buffer
from ._cache import Stats, stats, trim
from ._frameworks import cupy_allocator, cupy_pool, torch_allocator, torch_pool
from ._native import Error, Status, library_path, simulator_dir, version
from ._triton import use_in_triton

__all__ = [
    "Buffer",
    "Error",
    "Stats",
    "Status",
    "allocate",
    "cupy_allocator",
    "cupy_pool",
    "export_buffer",
    "import_buffer",
    "library_path",
    "simulator_dir",
    "stats",
    "torch_allocator",
    "torch_pool",
    "trim",
    "use_in_triton",
    "version",
]
