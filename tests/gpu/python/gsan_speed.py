"""Times GSan's allocate + free, and its first allocation, for gpumem and for Triton's own.

Each has processes of its own, so that gpumem's interception is not in Triton's figures. They take
turns, and both are called through Triton's Python functions.
"""

import multiprocessing
import os
import statistics
import tempfile
import time

MIB = 1 << 20
#: The turns for each size. The driver's own times drift by tens of percent, so there are many.
TURNS = {2 * MIB: 800, 64 * MIB: 200, 1024 * MIB: 16}
PAIRS_IN_A_TURN = 5
#: For each allocator: the same calls are steadily slower in one process than in another.
PROCESSES = 4
NAMES = ("gpumem", "Triton")


def worker(name, cache, pipe):
    os.environ.update(TRITON_CACHE_DIR=cache, GPUMEM_TRITON="off")
    import torch
    import triton
    from triton.experimental.gsan._allocator import gsan_free, gsan_malloc

    # Either way, a program that runs kernels needs a context and Triton's launcher.
    torch.zeros(1, device="cuda")
    triton.runtime.driver.active.get_current_target()
    pipe.send(f"Triton {triton.__version__} on {torch.cuda.get_device_name()}")

    def first_allocation():
        if name == "gpumem":
            import gpumem

            gpumem.use_in_triton()
        assert gsan_malloc(1, 0)

    def pair(size):
        ptr = gsan_malloc(size, 0)
        assert ptr
        gsan_free(ptr, 0)

    pipe.recv()
    pipe.send(seconds(first_allocation))
    while size := pipe.recv():
        pipe.send(statistics.median(seconds(pair, size) for _ in range(PAIRS_IN_A_TURN)))


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def ask(pipe, request):
    pipe.send(request)
    return pipe.recv()


def report(pipes):
    # The first of Triton's processes compiles its module, and the others find it in the cache.
    first = {name: [ask(pipe, "go") for pipe in pipes[name]] for name in NAMES}
    print(
        f"first allocation, cold cache: gpumem {first['gpumem'][0] * 1e3:.1f} ms, "
        f"Triton {first['Triton'][0] * 1e3:.1f} ms"
    )
    for size, count in TURNS.items():
        turns = []
        for turn in range(count):
            order = sorted(NAMES, reverse=turn // PROCESSES % 2 == 1)
            turns.append({name: ask(pipes[name][turn % PROCESSES], size) for name in order})
        ours, theirs = (statistics.median(turn[name] for turn in turns) for name in NAMES)
        ratios = sorted(turn["gpumem"] / turn["Triton"] for turn in turns)
        # The ranks that hold the true median with 95% confidence.
        edge = int(count / 2 - 0.98 * count**0.5)
        low, ratio, high = ratios[edge - 1], statistics.median(ratios), ratios[-edge]
        print(
            f"allocate + free, {size // MIB} MiB: gpumem {ours * 1e6:.0f} us, Triton "
            f"{theirs * 1e6:.0f} us, ratio {ratio:.3f} (95%: {low:.3f} to {high:.3f})"
        )


def main():
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as caches:
        pipes, workers = {name: [] for name in NAMES}, []
        for name in NAMES * PROCESSES:
            ours, theirs = context.Pipe()
            pipes[name].append(ours)
            arguments = name, os.path.join(caches, name), theirs
            workers.append(context.Process(target=worker, args=arguments, daemon=True))
            workers[-1].start()
            theirs.close()
        everyone = [pipe for name in NAMES for pipe in pipes[name]]
        print(*{pipe.recv() for pipe in everyone})
        report(pipes)
        for pipe in everyone:
            pipe.send(None)
        for process in workers:
            process.join()


if __name__ == "__main__":
    main()
