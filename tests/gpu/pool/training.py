"""Train a transformer on PyTorch's cudaMallocAsync back end, on stock and under `--cache`.

    training.py MPI_LIBRARY

The two processes take turns, so that both meet the same machine.
"""

import contextlib
import ctypes
import os
import random
import statistics
import subprocess
import sys
import time

ROUNDS, STEPS = 9, 3
# Layers, width, batch, and the shortest and longest sequence. The small one is bound by the host.
MODELS = {
    "small": (4, 256, 8, 128, 128),
    "large": (12, 1024, 32, 512, 512),
    "changing": (12, 1024, 32, 128, 512),
}
# On a nearly full device, a model has this multiple of the memory that stock reserved for it.
CROWDED = {"large": 1.05, "changing": 1.05}


@contextlib.contextmanager
def leaving_free(available, wanted):
    driver, rest = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if wanted is not None:
        assert driver.cuMemAlloc_v2(ctypes.byref(rest), ctypes.c_size_t(available - wanted)) == 0
    yield
    assert driver.cuMemFree_v2(rest) == 0


def train():
    import torch

    torch._C._set_deterministic_algorithms(True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    torch.backends.cuda.matmul.allow_tf32 = True
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    for line in sys.stdin:
        if line.strip():
            name, room = line.split()
            model = optimizer = loss = None
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            torch.manual_seed(1)
            random.seed(1)
            layers, width, batch, shortest, longest = MODELS[name]
            layer = torch.nn.TransformerEncoderLayer(
                width, 8, 4 * width, batch_first=True, device="cuda"
            )
            model = torch.nn.TransformerEncoder(layer, layers)
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
            data = torch.randn(2, batch, longest, width, device="cuda")
        wanted = max(int(room) - torch.cuda.memory_reserved(), 0) if int(room) else None
        with leaving_free(torch.cuda.mem_get_info()[0], wanted):
            losses, began = [], time.perf_counter()
            for _ in range(STEPS if layers > 4 else 10 * STEPS):
                inputs, targets = data[:, :, : random.randint(shortest, longest)]
                optimizer.zero_grad()
                loss = torch.nn.functional.mse_loss(model(inputs), targets)
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            seconds = (time.perf_counter() - began) / len(losses)
        print(seconds, torch.cuda.max_memory_reserved(), hash(tuple(losses)), flush=True)


def start(**settings):
    settings |= {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}
    settings |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "OMP_NUM_THREADS": "1"}
    # The pool serves only in a job whose ranks gpumem knows.
    settings |= {"OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
    command, pipe = [sys.executable, __file__, "train"], subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | settings, stdin=pipe, stdout=pipe, text=True)


def ask(child, request):
    print(request, file=child.stdin, flush=True)
    return child.stdout.readline().split()


def compare(children, name, room):
    """Print one line, and give stock's peak memory and whether the losses agree."""
    rounds = [[ask(child, f"{name} {room}") for child in children]]
    rounds += [[ask(child, "") for child in children] for _ in range(ROUNDS)]
    agree = all(stock[2] == ours[2] for stock, ours in rounds)
    step = statistics.median(float(stock[0]) for stock, _ in rounds[1:])
    ratio = statistics.median(float(ours[0]) / float(stock[0]) for stock, ours in rounds[1:])
    stock, ours = (int(last[1]) for last in rounds[-1])
    print(
        f"{name}{f', in {room >> 20} MiB' if room else ''}:",
        f"stock's step {step * 1e3:.1f} ms, gpumem's {ratio:.3f} of that;",
        f"peak reserved {stock >> 20} and {ours >> 20} MiB, {ours / stock:.3f};",
        f"same losses: {agree}",
        flush=True,
    )
    return stock, agree


def main():
    children = [start(), start(LD_PRELOAD=f"libgpumem-preload.so {sys.argv[1]}")]
    results = []
    for name in MODELS:
        results.append(compare(children, name, 0))
        if name in CROWDED:
            results.append(compare(children, name, int(CROWDED[name] * results[-1][0])))
    agree = all(agree for _, agree in results)
    for child in children:
        child.stdin.close()
    statuses = [child.wait() for child in children]
    sys.exit(any(statuses) or not agree)


if __name__ == "__main__":
    train() if sys.argv[1] == "train" else main()
