"""Finding libgpumem and calling it."""

from __future__ import annotations

import ctypes
import enum
import functools
import operator
import os
from pathlib import Path
from typing import SupportsIndex

SONAME = "libgpumem.so.1"
#: The install that a wheel carries.
PREFIX = Path(__file__).resolve().parent / "prefix"


class Status(enum.IntEnum):
    """The C API's `GPUMEM_ERR_` codes."""

    INVALID_ARGUMENT = 1
    OUT_OF_MEMORY = 2
    NO_DEVICE = 3
    DRIVER = 4
    UNSUPPORTED = 5
    STALE_HANDLE = 6
    PEER = 7
    LIMIT = 8
    SYSTEM = 9
    INTERNAL = 10


class Error(RuntimeError):
    """A call into the library failed. `status` is a `Status`, or a newer library's number."""

    def __init__(self, message: str, status: int = Status.INTERNAL) -> None:
        super().__init__(message)
        self.status = status


@functools.cache
def library() -> ctypes.CDLL:
    """The copy that the process has already, if any: a second would be a second registry."""
    try:
        loaded = ctypes.CDLL(SONAME, mode=os.RTLD_NOLOAD)
    except OSError:
        bundled = PREFIX / "lib" / SONAME
        loaded = ctypes.CDLL(str(bundled) if bundled.exists() else SONAME)
    loaded.gpumem_last_error.restype = ctypes.c_char_p
    loaded.gpumem_version.restype = ctypes.c_char_p
    return loaded


def call(name: str, *arguments: object) -> None:
    """Calls a function that returns a status. Pass numbers through the converters below."""
    status = getattr(library(), name)(*arguments)
    if status != 0:
        text = library().gpumem_last_error().decode(errors="replace")
        raise Error(text.removeprefix(f"{name}: "), status)


def in_range(value: SupportsIndex, name: str, low: int, high: int) -> int:
    """ctypes would drop the high bits in silence."""
    number = operator.index(value)
    if not low <= number < high:
        raise OverflowError(f"{name} is out of range: {number}")
    return number


def to_int(value: SupportsIndex, name: str) -> int:
    return in_range(value, name, -(1 << 31), 1 << 31)


def to_size(value: SupportsIndex, name: str) -> ctypes.c_size_t:
    return ctypes.c_size_t(in_range(value, name, 0, 1 << 64))


def to_signed_size(value: SupportsIndex, name: str) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t(in_range(value, name, -(1 << 63), 1 << 63))


def to_pointer(value: SupportsIndex, name: str) -> ctypes.c_void_p:
    """Either sign, as in Python's own conversion."""
    return ctypes.c_void_p(in_range(value, name, -(1 << 63), 1 << 64))


def ask_int(name: str, *arguments: object) -> int:
    """Calls a function whose last argument receives an int."""
    answer = ctypes.c_int()
    call(name, *arguments, ctypes.byref(answer))
    return answer.value


def version() -> str:
    """The version of the library in use."""
    return str(library().gpumem_version().decode())


def library_path() -> Path:
    """The file of the library in use."""
    dl_info = (ctypes.c_char_p * 4)()
    ctypes.CDLL("libdl.so.2").dladdr(library().gpumem_version, dl_info)
    return Path(os.fsdecode(dl_info[0] or SONAME)).absolute()


def simulator_dir() -> Path:
    """The folder that, first in a process's LD_LIBRARY_PATH, gives it the simulated GPU."""
    lib_dir = PREFIX / "lib" if PREFIX.exists() else library_path().parent
    for folder in (lib_dir / "gpumem" / "sim", lib_dir / "sim"):
        if folder.is_dir():
            return folder
    raise FileNotFoundError(f"the simulator is not installed in {lib_dir}")
