"""PyTorch takes as much of the device under `gpumem run --cache` as it does under stock.

Each side is a child process that prints one JSON object. The children start together and then
take turns, since each needs the whole device.
"""

import json
import subprocess
import sys

import workloads

MIB = 1 << 20
# These lie just above the edge of a bin of one allocator or another.
TENSOR_BYTES = [16 * MIB + 1, 36 * MIB + 1, 288 * MIB + 1, 512 * MIB + 1, 960 * MIB + 1]
FILL_TOLERANCE = 0.005
FOOTPRINT_TOLERANCE = 0.02


def bytes_that_fit(torch, size):
    tensors = []
    try:
        while True:
            tensors.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        return len(tensors) * size
    finally:
        tensors.clear()
        torch.cuda.empty_cache()


def measure():
    import pynvml
    import torch

    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    input()
    before = pynvml.nvmlDeviceGetMemoryInfo(device).used
    model = workloads.WORKLOADS["transformer"]()
    for _ in range(10):
        model.step()
    model.wait()
    figures = {"training": pynvml.nvmlDeviceGetMemoryInfo(device).used - before}
    torch.cuda.empty_cache()
    figures["after empty_cache"] = pynvml.nvmlDeviceGetMemoryInfo(device).used - before
    figures |= {f"fill with {size}": bytes_that_fit(torch, size) for size in TENSOR_BYTES}
    print(json.dumps(figures))


def compare():
    child = [sys.executable, __file__, "child"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    sides = [
        subprocess.Popen(start + child, **pipes)
        for start in ([], ["gpumem", "run", "--cache", "--"])
    ]
    stock, cached = (json.loads(side.communicate("\n")[0]) for side in sides)
    wrong = []
    for name in stock:
        ratio = cached[name] / stock[name]
        print(
            f"{name}: {cached[name] / MIB:.0f} MiB, {ratio:.4f} of stock's {stock[name] / MIB:.0f}"
        )
        if (
            ratio < 1 - FILL_TOLERANCE
            if name.startswith("fill")
            else ratio > 1 + FOOTPRINT_TOLERANCE
        ):
            wrong.append(name)
    assert wrong == []


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["child"] else compare()
