"""A kernel copies a tile through each kind of TMA descriptor, and shows its shared memory."""

import ctypes
import random
import sys

import gpumem
from gpumem import cuda_utils

ROWS, COLUMNS = 40, 1024
TILE_ROWS = 16
#: Where the tile starts. A column must be on a 16-byte boundary.
ROW, COLUMN = 3, 48
TENSOR_MAP_ACCESS_SUPPORTED = 127

SOURCE = """
.version 8.0
.target sm_90
.address_size 64
.visible .entry copy_tile(
    .param .align 64 .b8 map[128], .param .u64 out, .param .u32 x, .param .u32 y, .param .u32 size)
{
    .shared .align 1024 .b8 tile[4096];
    .shared .align 8 .b64 barrier;
    .reg .pred %ready, %more;
    .reg .b32 %column, %row, %size, %tile, %barrier, %word;
    .reg .b64 %map, %out;

    mov.b64 %map, map;
    cvta.param.u64 %map, %map;
    ld.param.u64 %out, [out];
    ld.param.u32 %column, [x];
    ld.param.u32 %row, [y];
    ld.param.u32 %size, [size];
    mov.u32 %tile, tile;
    mov.u32 %barrier, barrier;

    mbarrier.init.shared::cta.b64 [%barrier], 1;
    fence.proxy.async;
    mbarrier.arrive.expect_tx.shared::cta.b64 _, [%barrier], %size;
    cp.async.bulk.tensor.RANK.shared::cluster.global.mbarrier::complete_tx::bytes
        [%tile], [%map, {COORDINATES}], [%barrier];
wait:
    mbarrier.try_wait.parity.shared::cta.b64 %ready, [%barrier], 0;
    @!%ready bra wait;
show:
    ld.shared.b32 %word, [%tile];
    st.global.b32 [%out], %word;
    add.u32 %tile, %tile, 4;
    add.u64 %out, %out, 4;
    sub.u32 %size, %size, 4;
    setp.ne.u32 %more, %size, 0;
    @%more bra show;
    ret;
}
"""


def source(rank):
    coordinates = ", ".join(["%column", "%row"][:rank])
    return SOURCE.replace("RANK", f"{rank}d").replace("COORDINATES", coordinates)


def copy_tile(cuda, function, descriptor, size):
    with gpumem.allocate(size) as out:
        values = [
            (ctypes.c_char * 128).from_buffer(descriptor),
            ctypes.c_uint64(out.ptr),
            *map(ctypes.c_uint32, (COLUMN, ROW, size)),
        ]
        parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = [1] * 6
        assert (
            cuda.cuLaunchKernel(ctypes.c_void_p(function), *shape, 0, None, parameters, None) == 0
        )
        return out.read()


def swizzled(tile, width):
    """Within each `width` bytes, the hardware permutes 16-byte pieces by bits 7 and up."""
    return bytes(tile[at ^ ((at >> 7) % (width // 16) << 4)] for at in range(len(tile)))


def main():
    cuda = ctypes.CDLL("libcuda.so.1")
    data = random.Random(1).randbytes(ROWS * COLUMNS * 4)
    tensor = gpumem.allocate(len(data))
    tensor.write(data)
    has_tma = ctypes.c_int()
    assert cuda.cuDeviceGetAttribute(ctypes.byref(has_tma), TENSOR_MAP_ACCESS_SUPPORTED, 0) == 0
    if not has_tma.value:
        print("needs a GPU with TMA")
        sys.exit(77)
    copy_1d, copy_2d = (cuda_utils.load_binary("copy_tile", source(n), 0, 0)[1] for n in (1, 2))
    descriptor = bytearray(128)

    for element in (1, 2, 4):
        cuda_utils.fill_1d_tma_descriptor(tensor.ptr, COLUMNS, 256, element, descriptor)
        expected = data[COLUMN * element : (COLUMN + 256) * element]
        assert copy_tile(cuda, copy_1d, descriptor, len(expected)) == expected
        print(f"1-D, elements of {element}: right")

        for asked in (32, 64, 128, 256):
            tile = TILE_ROWS, asked // element
            cuda_utils.fill_2d_tma_descriptor(tensor.ptr, ROWS, COLUMNS, *tile, element, descriptor)
            width = min(asked, 128)
            starts = (((ROW + row) * COLUMNS + COLUMN) * element for row in range(TILE_ROWS))
            expected = swizzled(b"".join(data[start : start + width] for start in starts), width)
            assert copy_tile(cuda, copy_2d, descriptor, len(expected)) == expected
            print(f"2-D, elements of {element}, tile rows of {asked} bytes: right")


if __name__ == "__main__":
    main()
