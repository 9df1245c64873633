import ctypes
import threading
from types import SimpleNamespace

import gpumem
import pytest
from gpumem import _dlpack
from gpumem._view import View

BFLOAT16 = (4, 16, 1)
USED = b"used_dltensor_versioned"


class Producer:
    """An array that has only DLPack, in the form from before its version 1.0."""

    def __init__(self, buffer, view, offset=0):
        self.parts = buffer, buffer.ptr + offset, view, buffer.device

    def __dlpack_device__(self):
        return _dlpack.CUDA, self.parts[-1]

    def __dlpack__(self, stream=None):
        return _dlpack.offer(*self.parts, is_versioned=False)


def consume(capsule):
    """Takes the tensor as a framework does, and gives the function that lets go of it."""
    address = _dlpack.content_of(capsule, _dlpack.VERSIONED)
    rename = _dlpack.python_function("PyCapsule_SetName", None, ctypes.py_object, ctypes.c_char_p)
    rename(capsule, USED)
    deleter = _dlpack.ManagedVersioned.from_address(address).deleter
    return lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(deleter)(address)


def test_the_structs_have_the_layout_of_dlpack_h():
    structs = _dlpack.Tensor, _dlpack.Managed, _dlpack.ManagedVersioned
    assert [ctypes.sizeof(struct) for struct in structs] == [48, 64, 80]
    assert _dlpack.ManagedVersioned.tensor.offset == 32


def test_a_type_with_no_typestr_travels_and_is_offered_by_dlpack_alone():
    buffer = gpumem.allocate(64)
    view = View.checked((2, 3), "|V2", (2, 4), dlpack_type=BFLOAT16)
    imported = gpumem.import_buffer(gpumem.export_buffer(Producer(buffer, view, 8)))
    assert not hasattr(imported, "__cuda_array_interface__")
    assert _dlpack.describe(imported) == (buffer.ptr + 8, view)


def test_a_parameter_is_detached():
    buffer = gpumem.allocate(4, "<f4")
    parameter = SimpleNamespace(requires_grad=True, detach=lambda: buffer)
    assert gpumem.export_buffer(parameter) == gpumem.export_buffer(buffer)


@pytest.mark.parametrize("typestr", ["|b1", "|i1", "<u8", "<f2", "<c16"])
def test_both_protocols_describe_an_array_alike(typestr):
    buffer = gpumem.allocate((2, 3), typestr)
    assert _dlpack.describe(buffer) == (buffer.ptr, View((2, 3), typestr))


def test_a_tensor_keeps_the_memory_until_any_thread_lets_go():
    let_go = consume(gpumem.allocate(1).__dlpack__(max_version=(1, 0)))
    assert gpumem.stats().live_blocks == 1
    thread = threading.Thread(target=let_go)
    thread.start()
    thread.join()
    assert gpumem.stats().live_blocks == 0


def test_an_unused_capsule_lets_go_even_while_an_exception_is_raised():
    with pytest.raises(ZeroDivisionError):
        print(gpumem.allocate(1).__dlpack__(), 1 / 0)
    assert gpumem.stats().live_blocks == 0


def test_what_dlpack_cannot_say_is_refused():
    for typestr in (">f4", "|V3"):
        buffer = gpumem.allocate(1, typestr)
        with pytest.raises(BufferError, match="no type"):
            buffer.__dlpack__()
        assert gpumem.import_buffer(gpumem.export_buffer(buffer)).typestr == typestr
    with pytest.raises(BufferError, match="never as a copy"):
        buffer.__dlpack__(copy=True)
    with pytest.raises(TypeError, match="not in CUDA device memory"):
        gpumem.export_buffer(SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (1, 0)))
    with pytest.raises(ValueError, match="damaged"):
        View.from_bytes(b'[[1],"|V2",null,false,[4,32,1]]')
