"""PyTorch and CuPy programs that know nothing of gpumem. compare.py describes their protocol."""

import functools
import hashlib
import os
import sys
import time


class Transformer:
    """A training step with AdamW, in single precision."""

    steps = 5

    def __init__(self, layers, width, batch):
        import torch

        self.torch = torch
        torch.manual_seed(1)
        layer = torch.nn.TransformerEncoderLayer(
            width, nhead=8, dim_feedforward=4 * width, batch_first=True, device="cuda"
        )
        self.model = torch.nn.TransformerEncoder(layer, layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.inputs, self.targets = torch.randn(2, batch, 128, width, device="cuda")

    def step(self):
        self.optimizer.zero_grad()
        self.torch.nn.functional.mse_loss(self.model(self.inputs), self.targets).backward()
        self.optimizer.step()

    def wait(self):
        self.torch.cuda.synchronize()

    def result(self):
        # The public switch does the same, after importing the compiler for several seconds.
        self.torch._C._set_deterministic_algorithms(True)
        for _ in range(3):
            self.step()
        self.torch._C._set_deterministic_algorithms(False)
        return b"".join(each.detach().cpu().numpy().tobytes() for each in self.model.parameters())


class Stencil:
    """Jacobi iteration, in which every operator makes a temporary array."""

    steps = 20

    def __init__(self):
        import cupy

        if os.environ.get("WORKLOAD_POOL") == "off":
            cupy.cuda.set_allocator(None)
        self.cupy = cupy
        self.grid = cupy.zeros((2048, 2048), cupy.float32)
        self.grid[::7] = 1

    def step(self):
        grid = self.grid
        grid[1:-1, 1:-1] = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4

    def wait(self):
        self.cupy.cuda.Device().synchronize()

    def result(self):
        for _ in range(self.steps):
            self.step()
        return self.grid.get().tobytes()


WORKLOADS = {
    "transformer": functools.partial(Transformer, layers=6, width=512, batch=32),
    "tiny-transformer": functools.partial(Transformer, layers=6, width=256, batch=8),
    "stencil": Stencil,
}


def seconds_per_step(workload):
    workload.step()
    workload.wait()
    start = time.perf_counter()
    for _ in range(workload.steps):
        workload.step()
    workload.wait()
    return (time.perf_counter() - start) / workload.steps


def main():
    workload = None
    for line in sys.stdin:
        request, name = line.split()
        if request == "result":
            workload = WORKLOADS[name]()
            print(hashlib.sha256(workload.result()).hexdigest(), flush=True)
        else:
            print(seconds_per_step(workload), flush=True)


if __name__ == "__main__":
    main()
