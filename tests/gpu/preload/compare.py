"""Run real programs with and without the preload library, and compare results, time and memory.

Each program reads lines. "result NAME" sets that workload up and prints a digest of what it
computed; "time NAME" prints the seconds of one step. The programs start together and are timed in
turns. BENCH_OTHER_PRELOAD and BENCH_OTHER_SETTING add a library, as they do for gpumem-bench.
"""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pynvml

ROUNDS = 3
PYTHON = [sys.executable, str(Path(__file__).with_name("workloads.py"))]
# The command, its workloads, and what turns its own cache off.
PROGRAMS = {
    "PyTorch": (PYTHON, ["transformer", "tiny-transformer"], "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),
    "CuPy": (PYTHON, ["stencil"], "WORKLOAD_POOL=off"),
    "Thrust": ([f"{os.environ['PROGRAMS']}/thrust_sort"], ["sort"], None),
}


class Process:
    def __init__(self, label, command, settings):
        self.label = label
        self.peak = None
        self.times = []
        self.digest = None
        # cuBLAS repeats its results only with a fixed workspace.
        environment = dict(os.environ, CUBLAS_WORKSPACE_CONFIG=":4096:8", OMP_NUM_THREADS="1")
        environment.update(setting.split("=", 1) for setting in settings if setting)
        self.child = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, request):
        print(request, file=self.child.stdin, flush=True)
        answer = self.child.stdout.readline().strip()
        if not answer:
            sys.exit(f"{self.label}: no answer to '{request}'; exit status {self.child.wait()}")
        return answer

    def warm_up(self, workload):
        self.digest = self.ask(f"result {workload}")
        self.ask(f"time {workload}")


def start(command, uncached):
    preload = [uncached, "LD_PRELOAD=libgpumem-preload.so"]
    setups = {"stock": [uncached]}
    if uncached:
        setups["its own cache"] = []
    setups["gpumem"] = preload
    setups["gpumem, GPUMEM_MALLOC_WAIT=off"] = [*preload, "GPUMEM_MALLOC_WAIT=off"]
    if other := os.environ.get("BENCH_OTHER_PRELOAD"):
        setting = os.environ.get("BENCH_OTHER_SETTING")
        setups[Path(other).name] = [uncached, f"LD_PRELOAD={other}", setting]
    return [Process(label, command, settings) for label, settings in setups.items()]


def warm_up(work):
    """Peak memory is sampled here and not while timing, since asking NVML slows allocation."""
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    by_pid = {process.child.pid: process for process, _ in work}
    with ThreadPoolExecutor(len(work)) as pool:
        jobs = [pool.submit(process.warm_up, workload) for process, workload in work]
        is_done = False
        while not is_done:
            is_done = all(job.done() for job in jobs)
            for seen in pynvml.nvmlDeviceGetComputeRunningProcesses(device):
                if (process := by_pid.get(seen.pid)) and seen.usedGpuMemory:
                    process.peak = max(process.peak or 0, seen.usedGpuMemory)
            time.sleep(0.005)
        for job in jobs:
            job.result()


def compare(title, workload, processes, shows_memory):
    for process in processes:
        process.times = []
    for _ in range(ROUNDS):
        for process in processes:
            process.times.append(1e3 * float(process.ask(f"time {workload}")))
    stock = processes[0]
    print(f"{title}, {workload}: ms a step, range, speed-up, result, peak MiB with the context")
    for process in processes:
        median = statistics.median(process.times)
        print(
            f"  {process.label:32} {median:8.3f} {min(process.times):8.3f} to",
            f"{max(process.times):<8.3f} {statistics.median(stock.times) / median:6.2f}x",
            "same" if process.digest == stock.digest else "DIFFERENT",
            process.peak >> 20 if shows_memory and process.peak else "-",
            flush=True,
        )
    return all(process.digest == stock.digest for process in processes)


def main():
    pynvml.nvmlInit()
    running = {title: start(command, off) for title, (command, _, off) in PROGRAMS.items()}
    warm_up([(each, PROGRAMS[title][1][0]) for title, group in running.items() for each in group])
    verdicts = []
    for title, group in running.items():
        first, *later = PROGRAMS[title][1]
        verdicts.append(compare(title, first, group, shows_memory=True))
        # What the first workload left in a cache would count towards a later one's peak.
        for workload in later:
            warm_up([(each, workload) for each in group])
            verdicts.append(compare(title, workload, group, shows_memory=False))
    children = [each.child for group in running.values() for each in group]
    for child in children:
        child.stdin.close()
    statuses = [child.wait() for child in children]
    if any(statuses) or not all(verdicts):
        sys.exit(f"results agree: {verdicts}; exit statuses: {statuses}")


if __name__ == "__main__":
    main()
