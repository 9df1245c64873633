"""What `gpumem report` says of PyTorch jobs, and what tracing costs them.

The processes start together and then take short turns, so a ratio is a median over rounds.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

WORKER = Path(__file__).with_name("worker.py")
ROUNDS = 30
# NCCL puts two ranks on one GPU if each has a host id of its own.
OVER_SOCKETS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


def start(*launcher, **env):
    command = [*launcher, sys.executable, WORKER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | env, text=True, **pipes)


def ask(worker, function):
    print(function, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def take_turns(function, workers):
    """Gives each worker's times, without the rounds in which it warmed up."""
    times = [[] for _ in workers]
    for turn in range(ROUNDS + 2):
        for offset in range(len(workers)):
            index = (turn + offset) % len(workers)
            times[index].append(ask(workers[index], function))
    return [each[2:] for each in times]


def quartiles(values):
    low, middle, high = statistics.quantiles(values)
    return f"{middle:.3f} (quartiles {low:.3f} to {high:.3f})"


def report(name):
    command = ["gpumem", "report", f"{name}.trace"]
    text = subprocess.check_output([*command, "--html", f"{name}.html"], text=True)
    print(text.partition("\nProcesses")[0], flush=True)
    return json.loads(subprocess.check_output([*command, "--json"]))


def check_healthy(name):
    healthy = report(name)
    assert (healthy["growth"], healthy["incomplete"]) == ("none", [])
    totals = healthy["traces"][0]["devices"][0]["totals"]
    owned = 1 - totals["unexplained_bytes"] / totals["process_bytes"]
    print(f"{name}: {owned:.1%} of what NVML counts for the process has an owner")
    assert owned >= 0.98, totals


def main():
    run = ["gpumem", "run"]
    training = [start(), start(*run), start(*run, "--trace", "healthy.trace")]
    training += [start(*run, "--summary")]
    ranks = [
        start(*run, "--trace", f"rank{it}.trace", RANK=it, NCCL_HOSTID=it, **OVER_SOCKETS)
        for it in "01"
    ]
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    allocating = [
        start(*run, "--cache", *trace, **uncached) for trace in ([], ["--trace", "each.trace"])
    ]
    leaking = start(*run, "--trace", "leak.trace")

    for worker in [*training, *allocating, leaking]:
        ask(worker, "allocate")
    print("train_together", file=ranks[0].stdin, flush=True)
    ask(ranks[1], "train_together")
    for worker in ranks:
        worker.communicate()

    for function in ["train", "train_small"]:
        stock, untraced, traced, summarised = take_turns(function, training)
        print(f"{function}: a step takes {1e3 * statistics.median(stock):.2f} ms without gpumem")
        for name, others in [("untraced", untraced), ("stock", stock)]:
            ratios = [a / b for a, b in zip(traced, others, strict=True)]
            print(f"{function}: traced over {name}:", quartiles(ratios))
        ratios = [a / b for a, b in zip(summarised, untraced, strict=True)]
        print(f"{function}: with a summary over without:", quartiles(ratios))
    untraced, traced = take_turns("allocate", allocating)
    added = [1e6 * (a - b) for a, b in zip(traced, untraced, strict=True)]
    print(
        "Microseconds that tracing adds to a tensor's allocation and free:",
        quartiles(added),
        flush=True,
    )
    for worker in [*training, *allocating]:
        worker.communicate()
    leaking.communicate("leak\n")

    for name in ["healthy", "rank0", "rank1"]:
        check_healthy(name)
    leak = report("leak")
    source = WORKER.read_text()
    line = source[: source.index("# leaks")].count("\n") + 1
    growing = [(it["at"]["line"], it["library"]) for it in leak["lines"] if it["growing_bytes"]]
    assert growing == [(line, "PyTorch")], growing
    failure = leak["traces"][0]["out_of_memory"][0]
    assert (failure["at"]["line"], failure["requested_bytes"]) == (line, 1 << 31), failure["at"]


main()
