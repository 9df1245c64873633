"""Train a transformer on PyTorch's cudaMallocAsync back end, with the driver's pool and gpumem's.

The two processes take turns, so that both meet the same machine.
"""

import os
import statistics
import subprocess
import sys
import time

ROUNDS, STEPS = 9, 3
# Layers, width, batch and length: one is bound by the GPU, and one by the host.
MODELS = {"large": (12, 1024, 32, 512), "small": (4, 256, 8, 128)}


def train():
    import torch

    torch._C._set_deterministic_algorithms(True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    torch.backends.cuda.matmul.allow_tf32 = True
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    for line in sys.stdin:
        if name := line.strip():
            model = optimizer = loss = None
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            torch.manual_seed(1)
            layers, width, batch, length = MODELS[name]
            layer = torch.nn.TransformerEncoderLayer(
                width, 8, 4 * width, batch_first=True, device="cuda"
            )
            model = torch.nn.TransformerEncoder(layer, layers)
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
            inputs, targets = torch.randn(2, batch, length, width, device="cuda")
        losses, began = [], time.perf_counter()
        for _ in range(STEPS if layers > 4 else 10 * STEPS):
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
    command, pipe = [sys.executable, __file__, "train"], subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | settings, stdin=pipe, stdout=pipe, text=True)


def ask(children, request):
    for child in children:
        print(request, file=child.stdin, flush=True)
    return [child.stdout.readline().split() for child in children]


def main():
    children = [start(), start(LD_PRELOAD="libgpumem-preload.so", GPUMEM_POOL="on")]
    agree = True
    for name in reversed(MODELS):
        rounds = [ask(children, name)]
        rounds += [[ask([child], "")[0] for child in children] for _ in range(ROUNDS)]
        agree &= all(stock[2] == ours[2] for stock, ours in rounds)
        step = statistics.median(float(stock[0]) for stock, _ in rounds[1:])
        ratio = statistics.median(float(ours[0]) / float(stock[0]) for stock, ours in rounds[1:])
        stock, ours = (int(last[1]) >> 20 for last in rounds[-1])
        print(
            f"{name}: stock's step {step * 1e3:.1f} ms, gpumem's {ratio:.3f} of that;",
            f"peak reserved {stock} and {ours} MiB, {ours / stock:.3f}; same losses: {agree}",
            flush=True,
        )
    for child in children:
        child.stdin.close()
    statuses = [child.wait() for child in children]
    sys.exit(any(statuses) or not agree)


if __name__ == "__main__":
    train() if sys.argv[1:] else main()
