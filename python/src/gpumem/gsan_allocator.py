"""Triton's `gsan_allocator` module, prebuilt: the functions of Triton 3.8 and 3.9.

Addresses and streams are ints. A handle is a descriptor (type 1), which the caller closes, or 64
bytes (type 8, fabric). Where Triton's callers match an exception's text it is Triton's, and the
reason is in `__cause__`.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import byref, c_int, c_size_t, c_ssize_t, c_void_p
from operator import index

from . import _gsan_types as types
from ._native import (
    Error,
    Status,
    call,
    in_range,
    library,
    to_int,
    to_pointer,
    to_signed_size,
    to_size,
)

__all__ = [
    "configure",
    "export_allocation_handles",
    "export_allocation_memhandle_regions",
    "export_runtime_state_handle",
    "free",
    "freeze_config",
    "get_device_rank",
    "get_global_state_pointer",
    "get_reserve_pointer",
    "get_reserve_size",
    "get_runtime_state_layout",
    "get_shadow_size_bytes",
    "has_live_allocations",
    "import_allocation_handles",
    "import_runtime_state_handle",
    "is_write_once_allocation",
    "malloc",
    "reset",
    "select_triton",
    "supports_fabric_handles",
]

_is_selected = False


def select_triton(version: str, /) -> None:
    """Uses that Triton's memory layout; RuntimeError if it is unknown.

    Without this call the layout is that of the Triton whose GSan is imported, or else 3.8's.
    """
    call("gpumem_gsan_select_triton", version.replace("\0", "\\0").encode())
    global _is_selected
    _is_selected = True


@functools.cache
def _library() -> ctypes.CDLL:
    if not _is_selected and "triton.experimental.gsan" in sys.modules:
        select_triton(sys.modules["triton"].__version__)
    loaded = library()
    for allocate in (loaded.gsanMalloc, loaded.gsanMallocWriteOnce):
        allocate.argtypes, allocate.restype = (c_ssize_t, c_int, c_void_p), c_void_p
    loaded.gsanFree.argtypes = c_void_p, c_ssize_t, c_int, c_void_p
    loaded.gsanFree.restype = None
    return loaded


def _call(
    name: str, *arguments: object, invalid: type[Exception] = RuntimeError, text: str = ""
) -> None:
    """Raises `invalid` for a bad argument and otherwise RuntimeError, with `text` if given."""
    _library()
    try:
        call(f"gpumem_gsan_{name}", *arguments)
    except Error as error:
        kind = invalid if error.status == Status.INVALID_ARGUMENT else RuntimeError
        raise kind(text or str(error)) from error


def _check_ranges(ptr: int, size: int, device: int, stream: int) -> None:
    """Slow beside the calls that it guards, so they skip it for plainly good numbers."""
    to_pointer(ptr, "ptr")
    to_signed_size(size, "size")
    to_int(device, "device")
    to_pointer(stream, "stream")


def malloc(size: int, device: int, stream: int = 0, write_once: bool = False, /) -> int:
    """The address of new memory, or 0. Its shadow is zero for later work on `stream`."""
    size, device, stream = index(size), index(device), index(stream)
    if (size | stream) >> 63 or device >> 31:
        _check_ranges(0, size, device, stream)
    allocate = _library().gsanMallocWriteOnce if write_once else _library().gsanMalloc
    return allocate(size, device, stream) or 0


def free(ptr: int, device: int, size: int = 0, stream: int = 0, /) -> None:
    """Waits for `stream`, then frees. A bad pointer is logged and otherwise ignored."""
    ptr, size, device, stream = index(ptr), index(size), index(device), index(stream)
    if (ptr | size | stream) >> 63 or device >> 31:
        _check_ranges(ptr, size, device, stream)
    _library().gsanFree(ptr, size, device, stream)


def configure(
    device_ranks: dict[int, int] | None,
    num_devices: int | None,
    rng_seed: int | None,
    clock_buffer_size: int | None,
    handle_type: int | None,
    /,
) -> None:
    """None leaves a choice as it was. RuntimeError once the configuration is frozen."""
    config = types.Config()
    if device_ranks is not None and num_devices is not None:
        if not isinstance(device_ranks, dict):
            raise TypeError("device_ranks must be a dict[int, int]")
        config.num_devices = to_int(num_devices, "num_devices")
        ranks = [
            types.Rank(to_int(device, "cuda_device"), to_int(rank, "global_device_id"))
            for device, rank in device_ranks.items()
        ]
        config.ranks, config.rank_count = (types.Rank * len(ranks))(*ranks), len(ranks)
    elif device_ranks is not None or num_devices is not None:
        raise ValueError("device_ranks and num_devices must be configured together")
    if rng_seed is not None:
        config.has_rng_seed, config.rng_seed = 1, in_range(rng_seed, "rng_seed", 0, 1 << 32)
    if clock_buffer_size is not None:
        config.clock_buffer_size = to_int(clock_buffer_size, "clock_buffer_size")
        if config.clock_buffer_size <= 0:
            raise ValueError(f"clock_buffer_size must be positive, got {clock_buffer_size}")
    if handle_type is not None:
        config.handle_type = types.to_handle_type(handle_type)
    _call("configure", byref(config), invalid=ValueError)


def freeze_config() -> None:
    _call("freeze")


def has_live_allocations() -> bool:
    live = c_int()
    _call("has_live_allocations", byref(live))
    return bool(live.value)


def supports_fabric_handles(device: int, /) -> bool:
    """Whether the device advertises them. The process may still lack the permission."""
    supported = c_int()
    _call("supports_fabric", to_int(device, "device"), byref(supported))
    return bool(supported.value)


def reset() -> None:
    """Makes the runtime state new again. AssertionError while an allocation is live."""
    _call("reset", invalid=AssertionError)


def _bases() -> tuple[int, int]:
    reserve, globals_ = c_size_t(), c_size_t()
    _call("get_bases", byref(reserve), byref(globals_))
    return reserve.value, globals_.value


def get_reserve_pointer() -> int:
    """0 if the addresses cannot be reserved."""
    _library()
    try:
        return _bases()[0]
    except RuntimeError:
        return 0


def get_global_state_pointer() -> int:
    return _bases()[1]


def _layout() -> types.Layout:
    layout = types.Layout()
    _call("get_layout", byref(layout))
    return layout


def get_reserve_size() -> int:
    return int(_layout().reserve_size)


def get_shadow_size_bytes() -> int:
    """The size of a shadow cell in the normal pool."""
    return int(_layout().shadow_cell_size)


def get_device_rank(device: int, /) -> int:
    rank = c_int()
    _call("get_rank", to_int(device, "device"), byref(rank), invalid=ValueError)
    return rank.value


def get_runtime_state_layout(rank: int, /) -> dict[str, int]:
    """RuntimeError until the rank's device has been used, or its state imported."""
    layout = types.StateLayout()
    _call("get_state_layout", to_int(rank, "device"), byref(layout), invalid=ValueError)
    return {
        "global_state_ptr": layout.global_state,
        "thread_state_base_ptr": layout.thread_states,
        "thread_state_stride_bytes": layout.thread_state_stride,
        "thread_state_header_size_bytes": layout.thread_state_header_size,
        "num_sms": layout.num_sms,
        "num_threads": layout.num_threads,
        "clock_buffer_size": layout.clock_buffer_size,
    }


def _regions(ptr: int, invalid: type[Exception], text: str) -> types.Regions:
    regions = types.Regions()
    _call("get_regions", to_pointer(ptr, "ptr"), byref(regions), invalid=invalid, text=text)
    return regions


def is_write_once_allocation(ptr: int, /) -> bool:
    return bool(_regions(ptr, ValueError, "").pool)


def export_allocation_memhandle_regions(ptr: int, /) -> tuple[int, int, int, int]:
    """The address and size of the allocation that holds `ptr`, and those of its shadow."""
    regions = _regions(ptr, RuntimeError, "gsanExportAllocationMemhandleRegions failed.")
    return regions.real, regions.real_size, regions.shadow, regions.shadow_size


def export_allocation_handles(
    ptr: int, handle_type: int, write_once: bool = False, /
) -> tuple[int | bytes, int | bytes, int]:
    """The real and shadow handles and the size. The importer needs the same `write_once`."""
    failure = "gsanExportAllocationHandles failed."
    pointer, kind = to_pointer(ptr, "ptr"), types.to_handle_type(handle_type)
    if bool(_regions(ptr, RuntimeError, failure).pool) != bool(write_once):
        raise ValueError("write_once does not match the allocation mode")
    shared = types.Shared()
    _call("export", pointer, kind, byref(shared), text=failure)
    return shared.real.to_python(), shared.shadow.to_python(), shared.size


def import_allocation_handles(
    real_handle: int | bytes,
    shadow_handle: int | bytes,
    alloc_size: int,
    device: int,
    handle_type: int,
    write_once: bool = False,
    /,
) -> int:
    """The address of the mapping, which `free` ends."""
    ordinal, kind = to_int(device, "device"), types.to_handle_type(handle_type)
    shared = types.Shared(
        types.Handle.of(real_handle, kind, "real_handle"),
        types.Handle.of(shadow_handle, kind, "shadow_handle"),
        to_size(alloc_size, "alloc_size"),
        bool(write_once),
    )
    address = c_size_t()
    failure = "gsanImportAllocationHandles failed."
    _call("import", byref(shared), ordinal, byref(address), text=failure)
    return address.value


def export_runtime_state_handle(device: int, handle_type: int, /) -> tuple[int | bytes, int]:
    """The handle and size of a local device's runtime state."""
    ordinal, kind = to_int(device, "device"), types.to_handle_type(handle_type)
    handle, size = types.Handle(), c_size_t()
    failure = "gsanExportRuntimeStateHandle failed."
    _call("export_state", ordinal, kind, byref(handle), byref(size), text=failure)
    return handle.to_python(), size.value


def import_runtime_state_handle(
    handle: int | bytes, alloc_size: int, peer_device: int, device: int, handle_type: int, /
) -> None:
    """Maps the state of the rank `peer_device` for kernels on the CUDA device `device`."""
    rank, ordinal = to_int(peer_device, "peer_device"), to_int(device, "device")
    received = types.Handle.of(handle, types.to_handle_type(handle_type), "handle")
    size = to_size(alloc_size, "alloc_size")
    failure = "gsanImportRuntimeStateHandle failed."
    _call("import_state", byref(received), size, rank, ordinal, text=failure)
