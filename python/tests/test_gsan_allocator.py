import os
import sys
from types import SimpleNamespace

import gpumem
import pytest
from gpumem import gsan_allocator as gsan

MIB, GIB, TIB = 1 << 20, 1 << 30, 1 << 40
FD, FABRIC = 1, 8


def test_a_chosen_layout_outranks_the_imported_tritons():
    sys.modules["triton"] = SimpleNamespace(__version__="3.8.0")
    sys.modules["triton.experimental.gsan"] = SimpleNamespace()
    gsan.select_triton("3.9.0")
    assert gsan.get_reserve_size() == 2 * TIB


def test_the_default_layout():
    assert (gsan.get_reserve_size(), gsan.get_shadow_size_bytes()) == (TIB, 24)
    assert gsan.has_live_allocations() is False
    assert gsan.supports_fabric_handles(0) is True
    reserve = gsan.get_reserve_pointer()
    ptr = gsan.malloc(1, 0)
    assert ptr == reserve + TIB // 2
    assert gsan.export_allocation_memhandle_regions(ptr + 9) == (ptr, 2 * MIB, reserve, 12 * MIB)
    assert [gsan.malloc(size, 0, 0) for size in (0, -1, TIB)] == [0, 0, 0]
    assert gsan.malloc(1, 0, 0, True) == 0

    with pytest.raises(AssertionError, match="GSan allocations are still live"):
        gsan.reset()
    for pointer in (0, ptr + 1, ptr, ptr):
        assert gsan.free(pointer, 0) is None
    assert gsan.reset() is None


def test_configuration_reaches_the_state():
    gsan.configure({1: 2}, 3, None, None, None)
    gsan.configure(None, None, 0, 7, None)
    assert gsan.get_device_rank(1) == 2
    with pytest.raises(ValueError, match="no GSan device rank configured for CUDA device 0"):
        gsan.get_device_rank(0)
    with pytest.raises(RuntimeError, match="has not been mapped"):
        gsan.get_runtime_state_layout(2)
    with pytest.raises(ValueError):
        gsan.get_runtime_state_layout(3)
    gsan.freeze_config()
    with pytest.raises(RuntimeError, match="configuration is already frozen"):
        gsan.configure(None, None, 1, None, None)

    assert gsan.malloc(1, 1)
    state = gsan.get_global_state_pointer() + 2 * GIB
    assert gsan.get_runtime_state_layout(2) == {
        "global_state_ptr": state,
        "thread_state_base_ptr": state + 32,
        "thread_state_stride_bytes": 32 + 2 * 396 * 8,
        "thread_state_header_size_bytes": 30,
        "num_sms": 132,
        "num_threads": 396,
        "clock_buffer_size": 7,
    }


@pytest.mark.parametrize(("kind", "python_type"), [(FD, int), (FABRIC, bytes)])
@pytest.mark.parametrize("write_once", [False, True])
def test_handles_round_trip(kind, python_type, write_once):
    os.environ["GPUMEM_SIM_FABRIC"] = "working"
    gsan.select_triton("3.9.0")
    gsan.configure({0: 0}, 2, None, None, kind)
    ptr = gsan.malloc(4 * MIB + 1, 0, 0, write_once)
    with pytest.raises(ValueError, match="write_once does not match"):
        gsan.export_allocation_handles(ptr, kind, not write_once)
    real, shadow, size = gsan.export_allocation_handles(ptr + 1, kind, write_once)
    assert (type(real), type(shadow), size) == (python_type, python_type, 6 * MIB)
    imported = gsan.import_allocation_handles(real, shadow, size, 0, kind, write_once)
    assert imported == ptr + 8 * MIB
    assert gsan.is_write_once_allocation(imported + 1) is write_once

    state, size = gsan.export_runtime_state_handle(0, kind)
    assert gsan.import_runtime_state_handle(state, size, 1, 0, kind) is None
    assert gsan.get_runtime_state_layout(1)["num_threads"] == 264


BAD_CALLS = [
    ("malloc", (1,), TypeError),
    ("malloc", (1.0, 0), TypeError),
    ("malloc", (1 << 63, 0), OverflowError),
    ("malloc", (1, 1 << 31), OverflowError),
    ("malloc", (1, 0, None), TypeError),
    ("free", (1 << 64, 0), OverflowError),
    ("configure", (None,) * 4, TypeError),
    ("configure", ({0: 0}, None, None, None, None), ValueError),
    ("configure", (None, 1, None, None, None), ValueError),
    ("configure", ([0], 1, None, None, None), TypeError),
    ("configure", ({}, 1, None, None, None), ValueError),
    ("configure", ({}, 0, None, None, None), ValueError),
    ("configure", ({0: 0}, 33, None, None, None), ValueError),
    ("configure", ({0: 1, 1: 1}, 2, None, None, None), ValueError),
    ("configure", ({"0": 0}, 1, None, None, None), TypeError),
    ("configure", (None, None, -1, None, None), OverflowError),
    ("configure", (None, None, 1 << 32, None, None), OverflowError),
    ("configure", (None, None, None, 0, None), ValueError),
    ("configure", (None, None, None, 65536, None), ValueError),
    ("configure", (None, None, None, None, 0), ValueError),
    ("get_device_rank", (-1,), ValueError),
    ("supports_fabric_handles", (99,), RuntimeError),
    ("is_write_once_allocation", (8,), ValueError),
    ("export_allocation_handles", (8, 2), ValueError),
    ("import_allocation_handles", (b"", b"", 1, 0, FD), TypeError),
    ("import_allocation_handles", (3, 3, 1, 0, FABRIC), TypeError),
    ("import_allocation_handles", (bytes(63), bytes(64), 1, 0, FABRIC), ValueError),
    ("import_allocation_handles", (3, 3, -1, 0, FD), OverflowError),
]


@pytest.mark.parametrize(("name", "arguments", "kind"), BAD_CALLS)
def test_exception_types(name, arguments, kind):
    with pytest.raises(kind) as caught:
        getattr(gsan, name)(*arguments)
    assert type(caught.value) is kind


@pytest.mark.parametrize(
    ("name", "arguments", "c_name"),
    [
        ("export_allocation_handles", (8, FD), "ExportAllocationHandles"),
        ("export_allocation_memhandle_regions", (8,), "ExportAllocationMemhandleRegions"),
        ("import_allocation_handles", (-1, -1, MIB, 0, FD), "ImportAllocationHandles"),
        ("export_runtime_state_handle", (99, FD), "ExportRuntimeStateHandle"),
        ("import_runtime_state_handle", (-1, MIB, 1, 0, FD), "ImportRuntimeStateHandle"),
    ],
)
def test_failures_have_tritons_text_and_a_cause(name, arguments, c_name):
    with pytest.raises(RuntimeError) as caught:
        getattr(gsan, name)(*arguments)
    assert str(caught.value) == f"gsan{c_name} failed."
    assert caught.value.__cause__.status == gpumem.Status.INVALID_ARGUMENT


def test_without_a_gpu():
    os.environ["GPUMEM_SIM_DEVICES"] = "0"
    assert (gsan.malloc(1, 0), gsan.get_reserve_pointer()) == (0, 0)
    for function in (gsan.get_global_state_pointer, gsan.freeze_config):
        with pytest.raises(RuntimeError):
            function()
