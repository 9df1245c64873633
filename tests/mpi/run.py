"""Run the MPI tests and the benchmark on stock MPICH and on gpumem.

LD_LIBRARY_PATH must hold gpumem, CUDA's runtime and NCCL, and with --sim the simulator.
"""

import argparse
import os
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from launch import Job, Mpich, run_all

STOCK_CASES = [
    "messages/cudaMalloc",
    "messages/stock-ncclMemAlloc",
    "messages/vmm",
    "messages/cudaMallocAsync",
    "reallocate/cudaMalloc",
    "several-receivers/cudaMalloc",
    "out-of-order/cudaMalloc",
]
PASSES = "passes"
# What NCCL needs to put two ranks on one GPU, besides a host id for each.
SHARED_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


def report(job: Job, passed: bool, note: str = "") -> bool:
    print(f"{'ok  ' if passed else 'FAIL'} {job} {note} [{job.seconds:.0f} s]", flush=True)
    if not passed:
        print(*(f"     | {line}" for line in job.output.splitlines()[-20:]), sep="\n")
    return passed


def case_jobs(mpich: Mpich, simulated: bool) -> list[Job]:
    static = "static-sim" if simulated else "static"
    off = {"GPUMEM_INTERCEPT": "off"}
    runs = [(linking, env, []) for linking in ("shared", static) for env in ({}, off)]
    runs += [(linking, {}, ["several-receivers"]) for linking in ("gpumem-first", "gpumem-last")]
    # With MPICH's own cache forced on, 4.0 and 4.1 depend on the free hook.
    cached = ["reallocate", "several-receivers", "freeing-thread"]
    if mpich.version < "4.2":
        cache = {"MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE": "1"}
    else:
        cache = {"MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE": "generic"}
    runs += [(static, cache, cached), (static, cache | off, cached)]
    if mpich.version >= "4.1":
        streams = {"MPIR_CVAR_CH4_RESERVE_VCIS": "1"}
        events = streams | {"MPIR_CVAR_CH4_ENABLE_STREAM_WORKQ": "1"}
        runs += [("shared", env, ["enqueued/ncclMemAlloc"]) for env in (streams, events)]
    # 3.4.1 has no adapter to turn that cache off.
    usual = {"MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE": "0"} if mpich.version < "4" else {}
    return [
        Job(mpich, "gpumem", 3, [f"programs/cases-{linking}", *names], usual | env)
        for linking, env, names in runs
    ]


def cases(options: argparse.Namespace) -> bool:
    """Every case passes on gpumem, whose only error is the refusal that a case provokes."""
    jobs = [job for mpich in options.mpich for job in case_jobs(mpich, options.sim)]
    passed = True
    for job in run_all(jobs, options.ranks):
        done, skipped = (len(re.findall(f"(?m)^{word} ", job.output)) for word in ("ok", "skip"))
        errors = re.findall(r"gpumem\[.*\] error: (.*)", job.output)
        refusals = job.output.count("ok refused/")
        explained = len(errors) == refusals and all("ncclMemAlloc" in text for text in errors)
        note = f"({done} passed, {skipped} skipped for want of NCCL)"
        passed &= report(job, job.status == 0 and done > 0 and explained, note)
    return passed


def stock(options: argparse.Namespace) -> bool:
    """What stock MPICH does with the same cases. Nothing is required of it."""
    jobs = [
        Job(mpich, "stock", 3, ["programs/cases-static", name], timeout=options.timeout)
        for mpich in options.mpich
        for name in STOCK_CASES
    ]
    for job in run_all(jobs, options.ranks):
        verdict = "skipped" if job.output.startswith("skip") else job.verdict
        print(f"     {job}: {verdict}", flush=True)
    return True


def example(options: argparse.Namespace) -> bool:
    command = ["sh", "-c", "NCCL_HOSTID=rank$PMI_RANK exec programs/example"]
    jobs = [Job(mpich, "gpumem", 2, command, SHARED_GPU) for mpich in options.mpich]
    ended = run_all(jobs, options.ranks)
    verdicts = [report(job, job.status == 0 and ": 0 wrong" in job.output) for job in ended]
    return all(verdicts)


def own_test(mpich: Mpich, build: str, line: str, timeout: int) -> Job:
    program, ranks, *words = line.split()
    arguments = [word.removeprefix("arg=") for word in words if word.startswith("arg=")]
    settings = [
        word.removeprefix("env=").partition("=") for word in words if word.startswith("env=")
    ]
    env = {name: value for name, _, value in settings}
    return Job(mpich, build, int(ranks), [f"tests/{program}", *arguments], env, timeout)


def own_tests(options: argparse.Namespace) -> bool:
    """MPICH's own GPU tests pass on gpumem wherever they pass on stock."""
    jobs = [
        own_test(mpich, build, line, options.timeout)
        for mpich in options.mpich
        for line in (mpich.folder / "tests/list").read_text().splitlines()
        for build in ("stock", "gpumem")
    ]
    passed = True
    ended = run_all(jobs, options.ranks)
    for theirs, ours in zip(ended, ended, strict=True):
        note = f"(stock {outcome(theirs)} in {theirs.seconds:.0f} s, gpumem {outcome(ours)})"
        if PASSES in (outcome(theirs), outcome(ours)):
            passed &= report(ours, outcome(ours) == PASSES, note)
        else:
            print(f"skip {ours} {note}", flush=True)
    return passed


def outcome(own_test: Job) -> str:
    if own_test.status == 0:
        return PASSES if "No Errors" in own_test.output else "finds errors"
    return own_test.verdict


def bench(options: argparse.Namespace) -> bool:
    """Print one-way microseconds: the median over rounds, in which the builds take turns."""
    off = {"MPIR_CVAR_ENABLE_GPU": "0"}
    passed = True
    for mpich in options.mpich:
        times: dict[tuple[str, str], list[float]] = defaultdict(list)
        for _ in range(options.rounds):
            for build in ("stock", "gpumem"):
                for suffix, arguments, env in (("", [], {}), (", GPU support off", ["host"], off)):
                    job = Job(mpich, build, 2, ["programs/latency", *arguments], env, 30).run()
                    for name, time in re.findall(r"(?m)^(.*)\t([\d.]+)$", job.output):
                        times[name + suffix, build].append(float(time))
                    if job.status != 0 and build == "gpumem":
                        passed = report(job, False)
        print(
            f"| MPICH {mpich.version}, bytes | Stock | gpumem | gpumem / stock |\n|---|---|---|---|"
        )
        for name in dict.fromkeys(name for name, _ in times):
            samples = [times.get((name, build), []) for build in ("stock", "gpumem")]
            cells = [
                f"{statistics.median(s):.2f} ({min(s):.2f}-{max(s):.2f})" if s else "no result"
                for s in samples
            ]
            ratio = (
                f"{statistics.median(samples[1]) / statistics.median(samples[0]):.2f}"
                if all(samples)
                else ""
            )
            print(f"| {name} | {cells[0]} | {cells[1]} | {ratio} |", flush=True)
    return passed


STAGES = {
    "cases": cases,
    "stock": stock,
    "example": example,
    "own-tests": own_tests,
    "bench": bench,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument(
        "--mpich", action="append", required=True, type=lambda path: Mpich(Path(path).resolve())
    )
    parser.add_argument("--sim", action="store_true", help="skip the stages that need a GPU")
    parser.add_argument("--ranks", type=int, default=os.cpu_count(), help="how many run at once")
    parser.add_argument("--timeout", type=int, default=120, help="for a job that stock may hang in")
    parser.add_argument("--rounds", type=int, default=3, help="of the benchmark")
    options = parser.parse_args()
    passed = True
    for stage in options.stages:
        if options.sim and stage != "cases":
            print(f"skip {stage}: needs a real GPU")
        else:
            passed &= STAGES[stage](options)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
