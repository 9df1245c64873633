import struct

import pytest
from gpumem import cuda_utils

TENSOR = 1 << 32


def test_device_properties():
    assert cuda_utils.get_device_properties(1) == {
        "max_shared_mem": 227 << 10,
        "max_num_regs": 65536,
        "multiprocessor_count": 132,
        "warpSize": 32,
        "sm_clock_rate": 1_980_000,
        "mem_clock_rate": 2_619_000,
        "mem_bus_width": 5120,
    }


@pytest.mark.parametrize("image", ["text", b"text", bytearray(b"text\0")])
def test_load_query_and_unload(image):
    module, function, registers, spills = cuda_utils.load_binary("kernel", image, 100_000, 0)
    assert (registers, spills) == (40, 6)
    assert cuda_utils.cuOccupancyMaxActiveClusters(function, 100_000, 2, 2, 1) == 66
    assert cuda_utils.unload_module(module) is None
    with pytest.raises(RuntimeError, match="already unloaded"):
        cuda_utils.unload_module(module)


def test_descriptor_arguments_arrive_in_order():
    """The simulator's descriptor lists the request, innermost dimension first."""
    buffer = bytearray(129)
    assert (
        cuda_utils.fill_2d_tma_descriptor(TENSOR, 7, 64, 3, 16, 2, memoryview(buffer)[1:]) is None
    )
    assert struct.unpack_from("<Q8xQQQ4xI4xI", buffer, 1) == (TENSOR, 64, 7, 128, 16, 3)
    assert cuda_utils.fill_1d_tma_descriptor(TENSOR, 1000, 8, 4, buffer) is None
    assert struct.unpack_from("<Q8xQ4xI", buffer) == (TENSOR, 1000, 8)
    # A buffer that was still held could not be resized.
    buffer.clear()


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "text"),
    [
        ("get_device_properties", (2,), RuntimeError, r"^Triton Error \[CUDA\]: .*no device 2"),
        ("get_device_properties", (1 << 32,), OverflowError, "device"),
        ("load_binary", ("missing", "text", 0, 0), RuntimeError, "no kernel named"),
        ("load_binary", ("f", b"\x7fELF\2\1", 0, 0), RuntimeError, "truncated"),
        ("load_binary", ("f\0g", "text", 0, 0), ValueError, "null"),
        ("load_binary", (b"f", "text", 0, 0), TypeError, "str"),
        ("load_binary", ("f", 5, 0, 0), TypeError, "bytes-like"),
        ("set_printf_fifo_size", (-1,), ValueError, "non-negative"),
        ("set_printf_fifo_size", (1 << 60,), RuntimeError, "cuCtxSetLimit"),
        ("fill_1d_tma_descriptor", (TENSOR, 64, 64, 8, bytearray(128)), ValueError, "1, 2, or 4"),
        ("fill_1d_tma_descriptor", (TENSOR, 64, 16, 1, bytearray(128)), ValueError, "at least 32"),
        ("fill_1d_tma_descriptor", (TENSOR, -1, 64, 1, bytearray(128)), ValueError, "negative"),
        ("fill_1d_tma_descriptor", (TENSOR, 64, -1, 1, bytearray(128)), ValueError, "negative"),
        (
            "fill_1d_tma_descriptor",
            (TENSOR, 2**64 + 64, 64, 1, bytearray(128)),
            ValueError,
            "large",
        ),
        (
            "fill_1d_tma_descriptor",
            (TENSOR, 64, 2**32 + 64, 1, bytearray(128)),
            OverflowError,
            "tile",
        ),
        ("fill_1d_tma_descriptor", (TENSOR, 64, 64, 1, bytearray(127)), ValueError, "128 bytes"),
        ("fill_1d_tma_descriptor", (TENSOR, 64, 64, 1, bytes(128)), TypeError, "writable"),
    ],
)
def test_bad_calls(name, arguments, kind, text):
    with pytest.raises(kind, match=text):
        getattr(cuda_utils, name)(*arguments)
