"""Device arrays, and sharing them with other processes of the node."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any, NoReturn, Protocol

from . import _dlpack
from ._native import ask_int, call, to_int, to_pointer, to_size
from ._view import View

MAGIC = b"gpumem\x00\x01"
HANDLE_SIZE = 64
#: The magic, the IPC handle and the array's offset in its buffer. The view follows.
HEADER = struct.Struct(f"<8s{HANDLE_SIZE}sQ")


class CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


class DLPackArray(Protocol):
    def __dlpack_device__(self) -> tuple[int, int]: ...


class PointerInfo(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("device", ctypes.c_int),
        ("device_pointer", c_void_p),
        ("host_pointer", c_void_p),
    )


def release_if_creator(release: Callable[[], None], creator: int) -> None:
    """A forked child has a copy of the object, but not of the memory."""
    if os.getpid() == creator:
        release()


class Buffer:
    """An array in device memory, from `allocate` or `import_buffer`.

    The memory goes at `close`, at the end of a `with`, or with the last reference. A tensor made
    from it holds a reference, but must not be used after a `close`.
    """

    def __init__(self, address: int, view: View, device: int, release: Callable[[], None]) -> None:
        self._address = address
        self._view = view
        self.device = device
        self._finalizer = weakref.finalize(self, release_if_creator, release, os.getpid())
        self._finalizer.atexit = False

    @property
    def ptr(self) -> int:
        """The address of the first element."""
        if self.closed:
            raise ValueError("the buffer is closed")
        return self._address

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def typestr(self) -> str:
        return self._view.typestr

    @property
    def nbytes(self) -> int:
        return self._view.nbytes()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        view = self._view
        if view.dlpack_type is not None:
            # Frameworks then turn to `__dlpack__`, and do not take the elements for raw bytes.
            raise AttributeError("__cuda_array_interface__ has no name for this element type")
        return {
            "version": 3,
            "data": (self.ptr, view.readonly),
            "shape": view.shape,
            "typestr": view.typestr,
            "strides": view.strides,
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A buffer has no work of its own for `stream` to wait for."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a Buffer is offered only where it is, and never as a copy")
        is_versioned = max_version is not None and max_version[0] >= 1
        return _dlpack.offer(self, self.ptr, self._view, self.device, is_versioned)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Waits for the device, then copies `size` bytes to the host: by default all the rest."""
        size = max(self.nbytes - offset, 0) if size is None else size
        source = self._locate(offset, size)
        data = ctypes.create_string_buffer(size)
        call("gpumem_copy", data, source, c_size_t(size), self.device)
        return data.raw

    def write(self, data: bytes | bytearray | memoryview, offset: int = 0) -> None:
        """Waits for the device, then copies `data` in. Other processes see it on return."""
        if self._view.readonly:
            raise ValueError("the buffer is read-only")
        data = data if isinstance(data, bytes) else memoryview(data).tobytes()
        call("gpumem_copy", self._locate(offset, len(data)), data, c_size_t(len(data)), self.device)

    def _locate(self, offset: int, size: int) -> c_void_p:
        if self._view.strides is not None:
            raise ValueError("the buffer is not contiguous")
        if not 0 <= offset <= offset + size <= self.nbytes:
            raise ValueError(f"{size} bytes at offset {offset} are not in {self.nbytes} bytes")
        return c_void_p(self.ptr + operator.index(offset))

    def close(self) -> None:
        """Waits for the device, then frees or unmaps the memory. A second call does nothing."""
        self._finalizer()

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Buffer cannot be pickled or copied: send export_buffer(buffer)")

    def __repr__(self) -> str:
        place = "closed" if self.closed else f"at {self._address:#x}"
        return f"<gpumem.Buffer {self.shape} {self.typestr} on device {self.device}, {place}>"


def choose_device(device: int | None) -> int:
    return ask_int("gpumem_current_device") if device is None else to_int(device, "device")


def allocate(shape: int | Sequence[int], typestr: str = "|u1", device: int | None = None) -> Buffer:
    """A zeroed array from `ncclMemAlloc`, by default of bytes and on the current device."""
    view = View.checked(shape if isinstance(shape, Sequence) else (shape,), typestr)
    size, ordinal = to_size(view.nbytes(), "the size"), choose_device(device)
    block = c_void_p()
    call("gpumem_block_alloc", byref(block), size, ordinal)
    return Buffer(
        block.value or 0, view, ordinal, lambda: call("gpumem_block_free", block, ordinal)
    )


def check_inside(view: View, offset: int, size: int) -> None:
    span = view.span()
    if offset + span.start < 0 or offset + span.stop > size:
        raise ValueError(f"the array reaches outside its buffer of {size} bytes")


def describe(array: Any) -> tuple[int, View]:
    """The address and layout. DLPack serves where the array interface is missing or has no type."""
    if getattr(array, "requires_grad", False):
        array = array.detach()
    has_dlpack = hasattr(array, "__dlpack__")
    try:
        interface = getattr(array, "__cuda_array_interface__", None)
    except KeyError:
        # This is PyTorch's answer for float8.
        interface = None
    if has_dlpack and (interface is None or "V" in interface["typestr"]):
        # Records and other raw items have no DLPack type, and travel as they are.
        with contextlib.suppress(*() if interface is None else (BufferError, ValueError)):
            return _dlpack.describe(array)
    if interface is None:
        raise TypeError(f"{type(array).__name__} has no __cuda_array_interface__ or __dlpack__")
    if interface.get("mask") is not None:
        raise ValueError("a masked array cannot be exported")
    address, readonly = interface["data"]
    strides = interface.get("strides")
    return address, View.checked(interface["shape"], interface["typestr"], strides, readonly)


def export_buffer(array: CudaArray | DLPackArray) -> bytes:
    """Bytes with which another process of this node can import `array`.

    Waits for the array's device, so that the importer sees all that was queued. Keep the array
    until every importer is done with it.
    """
    address, view = describe(array)
    if view.nbytes() == 0:
        return HEADER.pack(MAGIC, b"", 0) + view.to_bytes()

    pointer = to_pointer(address, "the address")
    handle = ctypes.create_string_buffer(HANDLE_SIZE)
    base, size, info = c_void_p(), c_size_t(), PointerInfo()
    call("gpumem_ipc_export", pointer, handle)
    call("gpumem_buffer_bounds", pointer, byref(base), byref(size))
    offset = address - (base.value or 0)
    check_inside(view, offset, size.value)
    call("gpumem_pointer_query", pointer, byref(info))
    call("gpumem_device_synchronize", info.device)
    return HEADER.pack(MAGIC, handle.raw, offset) + view.to_bytes()


def import_buffer(exported: bytes, device: int | None = None) -> Buffer:
    """Maps the array behind `export_buffer`'s bytes, by default for the current device."""
    exported = memoryview(exported).tobytes()
    if len(exported) < HEADER.size or not exported.startswith(MAGIC):
        raise ValueError("these bytes are not from this version's export_buffer")
    _, handle, offset = HEADER.unpack_from(exported)
    view = View.from_bytes(exported[HEADER.size :])
    ordinal = choose_device(device)
    if view.nbytes() == 0:
        return Buffer(0, view, ordinal, lambda: None)

    base, size = c_void_p(), c_size_t()
    call("gpumem_ipc_map", handle, ordinal, 0, byref(base), byref(size))

    def unmap() -> None:
        call("gpumem_device_synchronize", ordinal)
        call("gpumem_ipc_unmap", base)

    try:
        check_inside(view, offset, size.value)
    except ValueError:
        call("gpumem_ipc_unmap", base)
        raise
    return Buffer((base.value or 0) + offset, view, ordinal, unmap)
