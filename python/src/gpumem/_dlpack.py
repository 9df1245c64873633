"""Reading and making DLPack capsules."""

from __future__ import annotations

import ctypes
from ctypes import (
    POINTER,
    c_char_p,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    py_object,
)
from typing import Any

from ._native import library
from ._view import View

VERSION = (1, 1)
CUDA = 2
READ_ONLY = 1
#: Capsules keep the addresses of these names.
PLAIN, VERSIONED = b"dltensor", b"dltensor_versioned"
#: DLPack's codes for the kinds of element that a typestr can name.
CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
KINDS = {code: kind for kind, code in CODES.items()}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Managed(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", c_void_p), ("deleter", c_void_p))


class ManagedVersioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


class Either(ctypes.Union):
    _fields_ = (("plain", Managed), ("versioned", ManagedVersioned))


class Offer(ctypes.Structure):
    """`gpumem_dlpack_release` finds this object's own address in the word before the tensor."""

    _fields_ = (("itself", c_void_p), ("managed", Either))
    owner: object


def python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


new_capsule = python_function("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
name_of = python_function("PyCapsule_GetName", c_char_p, py_object)
content_of = python_function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
add_reference = python_function("Py_IncRef", None, py_object)


def describe(array: Any) -> tuple[int, View]:
    """The address and layout of an array that has `__dlpack__`."""
    if array.__dlpack_device__()[0] != CUDA:
        raise TypeError(f"this {type(array).__name__} is not in CUDA device memory")
    try:
        capsule = array.__dlpack__(stream=-1, max_version=VERSION, copy=False)
    except TypeError:
        # The protocol asks for this second try, for producers older than DLPack 1.0.
        capsule = array.__dlpack__(stream=-1)
    name = name_of(capsule)
    if name == PLAIN:
        tensor, readonly = Managed.from_address(content_of(capsule, name)).tensor, False
    else:
        managed = ManagedVersioned.from_address(content_of(capsule, VERSIONED))
        if managed.version[0] != VERSION[0]:
            raise BufferError(f"DLPack {managed.version[0]} is not supported")
        tensor, readonly = managed.tensor, bool(managed.flags & READ_ONLY)

    item, stray_bits = divmod(tensor.bits * tensor.lanes, 8)
    if stray_bits:
        raise ValueError(f"elements of {tensor.bits * tensor.lanes} bits cannot be exported")
    kind = KINDS.get(tensor.code, "V") if tensor.lanes == 1 else "V"
    view = View.checked(
        tensor.shape[: tensor.ndim],
        f"{'|' if item == 1 or kind == 'V' else '<'}{kind}{item}",
        [step * item for step in tensor.strides[: tensor.ndim]] if tensor.strides else None,
        readonly,
        (tensor.code, tensor.bits, tensor.lanes) if kind == "V" else None,
    )
    return (tensor.data or 0) + tensor.byte_offset, view


def element_type(view: View) -> tuple[int, int, int]:
    order, kind, bits = view.typestr[0], view.typestr[1], view.item_size() * 8
    if view.dlpack_type is not None:
        return view.dlpack_type
    if kind not in CODES or bits > 128 or (order == ">" and bits > 8):
        raise BufferError(f"DLPack has no type for {view.typestr!r}")
    return CODES[kind], bits, 1


def offer(owner: object, address: int, view: View, device: int, is_versioned: bool) -> object:
    """A capsule whose tensor keeps `owner` alive."""
    item, strides = view.item_size(), view.strides or view.dense_strides()
    if any(step % item for step in strides):
        raise BufferError(f"DLPack needs strides of whole elements, not {strides}")
    if view.readonly and not is_versioned:
        raise BufferError("a read-only buffer needs a consumer of DLPack 1.0 or later")
    numbers = c_int64 * len(view.shape)
    shape, steps = numbers(*view.shape), numbers(*(step // item for step in strides))
    tensor = Tensor(address, CUDA, device, len(shape), *element_type(view), shape, steps)
    deleter = ctypes.cast(library().gpumem_dlpack_release, c_void_p)

    made = Offer()
    made.itself, made.owner = id(made), (owner, shape, steps)
    if is_versioned:
        made.managed.versioned = ManagedVersioned(VERSION, None, deleter, view.readonly, tensor)
    else:
        made.managed.plain = Managed(tensor, None, deleter)
    name = VERSIONED if is_versioned else PLAIN
    destructor = library().gpumem_dlpack_drop_capsule
    capsule = new_capsule(ctypes.addressof(made.managed), name, destructor)
    add_reference(made)
    return capsule
