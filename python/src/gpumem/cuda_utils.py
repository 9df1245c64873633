"""Triton 3.0's `cuda_utils` module, prebuilt, with `unload_module` added.

Modules, functions and addresses are ints. What the driver or the library refuses is a RuntimeError.
"""

from __future__ import annotations

import ctypes
import operator
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING

from ._native import Error, Status, call, to_int, to_pointer, to_signed_size

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

__all__ = [
    "cuOccupancyMaxActiveClusters",
    "fill_1d_tma_descriptor",
    "fill_2d_tma_descriptor",
    "get_device_properties",
    "load_binary",
    "set_printf_fifo_size",
    "unload_module",
]

#: In the order of gpumem_device_properties_t.
_PROPERTIES = (
    "max_shared_mem",
    "max_num_regs",
    "multiprocessor_count",
    "warpSize",
    "sm_clock_rate",
    "mem_clock_rate",
    "mem_bus_width",
)


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("module", c_void_p),
        ("function", c_void_p),
        ("registers", c_int),
        ("spills", c_int),
        ("max_threads", c_int),
    )


def _call(name: str, *arguments: object, invalid: type[Exception] | None = None) -> None:
    try:
        call(f"gpumem_kernel_{name}", *arguments)
    except Error as error:
        if invalid is not None and error.status == Status.INVALID_ARGUMENT:
            raise invalid(str(error)) from error
        raise RuntimeError(f"Triton Error [CUDA]: {error}") from error


def get_device_properties(device: int, /) -> dict[str, int]:
    values = (c_int * len(_PROPERTIES))()
    _call("device_properties", to_int(device, "device"), values)
    return {name: values[index] for index, name in enumerate(_PROPERTIES)}


def load_binary(
    name: str, data: ReadableBuffer | str, shared: int, device: int, /
) -> tuple[int, int, int, int]:
    """Loads a cubin, fat binary or PTX. Returns the module, function, registers and spills."""
    if not isinstance(name, str):
        raise TypeError(f"name must be str, not {type(name).__name__}")
    if "\0" in name:
        raise ValueError("name holds a null character")
    image = data.encode() if isinstance(data, str) else memoryview(data).tobytes()
    numbers = c_size_t(len(image)), to_int(shared, "shared"), to_int(device, "device")
    kernel = _Kernel()
    _call("load", name.encode(), image, *numbers, byref(kernel))
    return kernel.module, kernel.function, kernel.registers, kernel.spills


def unload_module(module: int, /) -> None:
    """Unloads a module from `load_binary`."""
    _call("unload", to_pointer(module, "module"))


def cuOccupancyMaxActiveClusters(function: int, shared: int, x: int, y: int, z: int, /) -> int:
    """How many clusters of x * y * z blocks run at once. The function is left as it was."""
    cluster = (to_int(blocks, "a cluster dimension") for blocks in (x, y, z))
    handle, count = to_pointer(function, "function"), c_int()
    _call("max_active_clusters", handle, to_int(shared, "shared"), *cluster, byref(count))
    return count.value


def set_printf_fifo_size(size: int, /) -> None:
    """Once a kernel has printed, the size can no longer change."""
    checked = to_signed_size(size, "size")
    if checked.value < 0:
        raise ValueError("fifo size must be non-negative")
    _call("set_printf_fifo_size", checked)


def _unsigned(value: int, name: str, bits: int) -> int:
    number = operator.index(value)
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{name} is negative or too large: {number}")
    return number


def _fill(
    address: int, shape: list[int], tile: list[int], element_size: int, descriptor: WriteableBuffer
) -> None:
    with memoryview(descriptor) as view:
        if view.readonly or not view.c_contiguous:
            raise TypeError("the descriptor buffer must be writable and contiguous")
        size = view.nbytes
    _call(
        f"tma_{len(shape)}d",
        c_void_p(_unsigned(address, "the address", 64)),
        *(c_uint64(_unsigned(extent, "a dimension", 64)) for extent in shape),
        *(c_uint32(_unsigned(to_int(n, "a tile dimension"), "a tile dimension", 32)) for n in tile),
        to_int(element_size, "element_size"),
        (ctypes.c_char * size).from_buffer(descriptor),
        c_size_t(size),
        invalid=ValueError,
    )


def fill_1d_tma_descriptor(
    address: int, length: int, tile: int, element_size: int, descriptor: WriteableBuffer, /
) -> None:
    """Writes 128 bytes to `descriptor`. ValueError for a shape that TMA cannot describe."""
    _fill(address, [length], [tile], element_size, descriptor)


def fill_2d_tma_descriptor(
    address: int,
    rows: int,
    columns: int,
    tile_rows: int,
    tile_columns: int,
    element_size: int,
    descriptor: WriteableBuffer,
    /,
) -> None:
    """As `fill_1d_tma_descriptor`, for a dense row-major matrix."""
    _fill(address, [rows, columns], [tile_rows, tile_columns], element_size, descriptor)
