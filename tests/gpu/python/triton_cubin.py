"""Triton's cubins, loaded by gpumem, run correctly and have the figures that Triton reports."""

import torch
import triton
import triton.language as tl
from gpumem import cuda_utils

SIDE = 512


@triton.jit
def add(a, b, out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(a + offsets) + tl.load(b + offsets))


@triton.jit
def multiply(a, b, out, SIDE: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, SIDE, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * SIDE + inner[None, :])
        right = tl.load(b + inner[:, None] * SIDE + columns)
        total += tl.dot(left, right)
    tl.store(out + rows * SIDE + columns, total.to(tl.float16))


def run(kernel, grid, inputs, constants, expected, **options):
    out = torch.zeros_like(expected)
    arguments = (*inputs, out, *constants)
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    launch = compiled.run  # makes Triton load its own copy
    shared = compiled.metadata.shared
    module, function, registers, spills = cuda_utils.load_binary(
        compiled.name, compiled.kernel, shared, 0
    )
    print(f"{compiled.name}: {registers} registers, {spills} spills, {shared} bytes shared")
    assert (registers, spills) == (compiled.n_regs, compiled.n_spills)

    clusters = cuda_utils.cuOccupancyMaxActiveClusters(function, 0, 2, 1, 1)
    stream = torch.cuda.current_stream().cuda_stream
    launch(*grid, stream, function, compiled.packed_metadata, None, None, None, *arguments)
    assert torch.equal(out, expected)
    occupancy = triton.runtime.driver.active.utils.cuOccupancyMaxActiveClusters
    assert clusters == occupancy(compiled.function, 0, 2)
    cuda_utils.unload_module(module)

    for length in (0, 3, 63, len(compiled.kernel) // 2, len(compiled.kernel) - 1):
        try:
            cuda_utils.load_binary(compiled.name, compiled.kernel[:length], shared, 0)
        except RuntimeError as error:
            assert "the image is" in str(error), error
        else:
            raise AssertionError(f"the first {length} bytes loaded")
    return spills, shared


def main():
    print("Triton", triton.__version__)
    # Small integers, whose products and sums are exact.
    a, b = (torch.randint(-1, 2, (SIDE, SIDE), device="cuda").half() for _ in range(2))
    product = (a.cpu().float() @ b.cpu().float()).half().cuda()
    run(add, (SIDE, 1, 1), (a, b), (SIDE,), a + b)
    _, shared = run(multiply, (4, 4, 1), (a, b), (SIDE, 128, 64), product, num_stages=3)
    assert shared > 48 << 10
    spills, _ = run(add, (SIDE // 32, 1, 1), (a, b), (32 * SIDE,), a + b, maxnreg=24)
    assert spills > 0

    ours = cuda_utils.get_device_properties(0)
    assert ours.items() <= triton.runtime.driver.active.utils.get_device_properties(0).items()


if __name__ == "__main__":
    main()
