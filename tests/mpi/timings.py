"""The stages that measure. Each prints microseconds, and fails only for a fault of gpumem's."""

import argparse
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import mps
from launch import Job, Mpich
from ways import Way, is_quiet, report, ways


def times_of(job: Job) -> dict[str, float]:
    return {name: float(time) for name, time in re.findall(r"(?m)^(.*)\t([\d.]+)$", job.output)}


def is_right(job: Job) -> bool:
    return (job.status == 0 and is_quiet(job)) or report(job, False)


def print_table(title: str, times: dict[tuple[str, str], list[float]]) -> None:
    print(f"| {title} | Stock | gpumem | gpumem / stock |\n|---|---|---|---|")
    for name in dict.fromkeys(name for name, _ in times):
        samples = [times.get((name, build), []) for build in ("stock", "gpumem")]
        cells = [
            f"{statistics.median(s):.4g} ({min(s):.4g}-{max(s):.4g})" if s else "no result"
            for s in samples
        ]
        theirs, ours = (statistics.median(s or [0]) for s in samples)
        ratio = f"{ours / theirs:.3g}" if theirs and all(samples) else ""
        print(f"| {name} | {cells[0]} | {cells[1]} | {ratio} |", flush=True)


@contextmanager
def under_mps(options: argparse.Namespace) -> Iterator[dict[str, str]]:
    """Yield the settings that lead jobs to a daemon of their own, or none without `--mps`."""
    with mps.daemon() if options.mps else nullcontext({}) as env:
        yield env
        if options.mps and not mps.has_served(env):
            raise SystemExit("FAIL no job has reached the MPS daemon")


def bench(options: argparse.Namespace) -> bool:
    """Print one-way microseconds: the median over rounds, in which the builds take turns."""
    with under_mps(options) as mps_env:
        outcomes = [bench_one(mpich, mps_env, options.rounds) for mpich in options.mpich]
    return all(outcomes)


def bench_one(mpich: Mpich, mps_env: dict[str, str], rounds: int) -> bool:
    off = {"MPIR_CVAR_ENABLE_GPU": "0"}
    passed = True
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(rounds):
        for build in ("stock", "gpumem"):
            for suffix, arguments, env in (("", [], {}), (", GPU support off", ["host"], off)):
                job = Job(
                    mpich, build, 2, ["programs/latency", *arguments], env | mps_env, 30
                ).run()
                for name, time in times_of(job).items():
                    times[name + suffix, build].append(time)
                if job.status != 0 and build == "gpumem":
                    passed = report(job, False)
    print_table(f"MPICH {mpich.version}", times)
    return passed


def against_stock(way: Way, command: list[str], rounds: int) -> bool:
    passed = True
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(rounds):
        jobs = {"stock": way.stock_job(2, command, 30), "gpumem": way.job(2, command, 30)}
        for build, job in jobs.items():
            for name, time in times_of(job.run()).items():
                times[name, build].append(time)
        passed &= is_right(jobs["gpumem"])
    print_table(way.title, times)
    return passed


def timed_ways(options: argparse.Namespace) -> Iterator[Way]:
    """Yield the ways that `--only` names, under an MPS daemon of their own with `--mps`."""
    with under_mps(options) as env:
        for way in ways(options, timed=True):
            if re.search(options.only or "", way.title):
                yield replace(way, env=way.env | env, binds=not options.sim)


def preload_bench(options: argparse.Namespace) -> bool:
    """Print one-way microseconds with and without `gpumem run`, which take turns."""
    passed = True
    for way in timed_ways(options):
        if way.is_relinked:
            continue
        if way.title == "UCX":
            unbound = replace(way, binds=False)
            passed &= against_stock(unbound, ["programs/latency", "queries"], options.rounds)
        rows = ["kept/cudaMalloc", "held/cudaMalloc"]
        # Stock MPICH fails in each of these.
        rows += ["new/cudaMalloc", "kept/vmm", "kept/stock-ncclMemAlloc", "new/ncclMemAlloc"]
        rows += ["new/vmm", "held/stock-ncclMemAlloc"]
        passed &= against_stock(way, ["programs/latency", *rows], options.rounds)
    return passed


def tuned(options: argparse.Namespace) -> bool:
    """Print the times of a program that keeps its buffers, with and without `gpumem run`."""
    passed = True
    for way in timed_ways(options):
        rows = ["host", "stream", "sizes/cudaMalloc", "over/ncclMemAlloc"]
        passed &= against_stock(way, ["programs/latency", *rows], options.rounds)
    return passed


def print_over_first(title: str, times: dict[str, float]) -> None:
    first = next(iter(times.values()), 0)
    cells = [f"{name} {time:.4g} ({time / first:.2f})" for name, time in times.items()]
    print(f"{title}: {'; '.join(cells)}", flush=True)


def each_way(options: argparse.Namespace, command: list[str], cache: bool = False) -> bool:
    passed = True
    for way in timed_ways(options):
        job = way.job(2, command, 30, cache).run()
        passed &= is_right(job)
        print_over_first(way.title, times_of(job))
    return passed


def pool_bench(options: argparse.Namespace) -> bool:
    """A 16 MiB message from stream-ordered memory, over one from a kept `cudaMalloc` buffer."""
    return each_way(options, ["programs/stream-ordered", "time"], cache=True)


def new_buffers(options: argparse.Namespace) -> bool:
    """Under `--cache`, a new `cudaMalloc` buffer for each message, over a kept one."""
    return each_way(options, ["programs/latency", "same/cudaMalloc", "new/cudaMalloc"], cache=True)


def halo(options: argparse.Namespace) -> bool:
    """A step of the halo exchange: stock with kept buffers, and each way with new ones."""
    passed = True
    for way in timed_ways(options):
        # Over smcuda, a message from managed memory takes a tenth of a second.
        for kind in ["device", "managed", "pinned"] if way.title == "UCX" else ["device"]:
            command = ["programs/halo", kind]
            jobs: dict[str, list[Job]] = defaultdict(list)
            for _ in range(options.rounds):
                jobs["kept by hand"].append(way.stock_job(4, [*command, "keep"], 20).run())
                jobs["cache"].append(way.job(4, command, 20, cache=True).run())
                # With no cache the other kinds are slow, and gpumem leaves them to the driver.
                if kind == "device":
                    jobs["plain run"].append(way.job(4, command, 20).run())
                if kind == "device" or not jobs["stock"]:
                    jobs["stock"].append(way.stock_job(4, command, 10).run())
            passed &= all(is_right(job) for job in jobs["cache"] + jobs["plain run"])
            failures, medians = "", {}
            for name, each in jobs.items():
                failures += "".join(f" ({name}: {job.verdict})" for job in each if job.status)
                if times := [time for job in each for time in times_of(job).values()]:
                    medians[name] = statistics.median(times)
            print_over_first(f"{way.title}, {kind}{failures}", medians)
    return passed


def columns(options: argparse.Namespace) -> bool:
    """The time of one message of a derived datatype, without gpumem and with it."""
    passed = True
    for way in (way for way in timed_ways(options) if not way.is_relinked):
        passed &= against_stock(way, ["programs/datatypes", "time"], rounds=1)
    return passed
