"""Run the MPI tests and the benchmark on MPICH, stock and relinked, and on Open MPI with UCX.

LD_LIBRARY_PATH must hold gpumem, CUDA's runtime and NCCL, and with --sim the simulator. PATH
must hold the gpumem command.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import random_jobs
import summaries
import timings
import transports
from launch import Job, Mpich, OpenMpi, run_all
from ways import CUDA_FIRST, OVER_SMCUDA, OVER_UCX, PRELOADED, WITH_CACHE, is_quiet, report, ways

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


def case_jobs(mpich: Mpich, simulated: bool) -> list[Job]:
    static = "static-sim" if simulated else "static"
    off = {"GPUMEM_INTERCEPT": "off"}
    runs = [(linking, env, []) for linking in ("shared", static) for env in ({}, off)]
    if not mpich.is_on_ucx:
        runs += [("shared", {}, ["changing-range/vmm"])]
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
        # UCX calls cuMemFree in its first send, which would wait for the stream that waits for MPI.
        settings = [streams] if mpich.is_on_ucx else [streams, events]
        runs += [("shared", env, ["enqueued/ncclMemAlloc"]) for env in settings]
    # 3.4.1 has no adapter to turn that cache off.
    usual = {"MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE": "0"} if mpich.version < "4" else {}
    usual |= {"MPI_STAGES_ANY_MEMORY": "1"} if mpich.is_on_ucx else {}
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


def preload_cases(simulated: bool, *more: str, is_on_ucx: bool = False) -> list[str]:
    """Under `gpumem run --cache`. Each kind must first show that it is mapped, and not copied."""
    kinds = ["cudaMalloc", "ncclMemAlloc", "vmm"] + ([] if simulated else ["stock-ncclMemAlloc"])
    usual = ["several-receivers", "out-of-order", "collectives", "freeing-thread", *more]
    # UCX copies the program's own VMM memory through the host, as it does on stock.
    mapped = kinds[:2] if is_on_ucx else [*kinds, "untyped-vmm"]
    return [
        *(f"given-back/{kind}" for kind in mapped),
        *(f"cached/{kind}" for kind in kinds[:2]),
        *(f"{case}/{kind}" for case in ["messages", *usual] for kind in kinds),
        "changing-range/untyped-vmm",
    ]


def all_pass(jobs: list[Job], rank_limit: int) -> bool:
    passed = True
    for job in run_all(jobs, rank_limit):
        names = job.command[job.command.index("--") + 2 :]
        done = re.findall(r"(?m)^ok (.*)", job.output)
        job.command = job.command[: -len(names)]
        note = f"({len(done)} of {len(names)} cases)"
        passed &= report(job, job.status == 0 and done == names and is_quiet(job), note)
    return passed


def preloaded_mpich(options: argparse.Namespace) -> bool:
    """Stock MPICH delivers every byte under `gpumem run`, and refuses with its cache forced on."""
    static = "static-sim" if options.sim else "static"
    more = ["windows", "user-reduction"]
    jobs = [
        Job(mpich, "stock", 3, [*WITH_CACHE, f"programs/cases-{linking}", *names])
        for mpich in options.mpich
        for names in [preload_cases(options.sim, *more, is_on_ucx=mpich.is_on_ucx)]
        for linking in ("shared", static)
    ]
    passed = all_pass(jobs, options.ranks)
    for mpich in (mpich for mpich in options.mpich if not mpich.is_on_ucx):
        on = {"MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE": "1" if mpich.version < "4.2" else "generic"}
        command = [*PRELOADED, "programs/cases-shared", "reallocate/vmm"]
        job = Job(mpich, "stock", 3, command, on, options.timeout).run()
        is_refused = job.verdict in ("send fails", "receive fails")
        passed &= report(job, is_refused and "handle cache is on" in job.output, "(refused)")
        # The ranks under gpumem must leave MPICH's handle cache on, as the first rank does.
        but_first = ["sh", "-c", '[ $PMI_RANK = 0 ] || set -- gpumem run -- "$@"; exec "$@"', "-"]
        command = [*but_first, "programs/cases-shared", "messages/cudaMalloc"]
        job = Job(mpich, "stock", 3, command, timeout=options.timeout).run()
        passed &= report(job, job.status == 0, "(one rank without gpumem)")
        # The others must not wait for the vote of a rank that has gpumem and does not share.
        unshared = ["sh", "-c", '[ $PMI_RANK != 0 ] || export GPUMEM_SHARE=off; exec "$@"', "-"]
        command = [*unshared, *PRELOADED, "programs/cases-shared", "messages/cudaMalloc"]
        job = Job(mpich, "stock", 3, command, timeout=options.timeout).run()
        passed &= report(job, job.status == 0, "(one rank with other settings)")
        # A tool with MPICH that ends before its rank begins is no such rank.
        tool = '[ $PMI_RANK != 0 ] || LD_PRELOAD=libmpi.so.12 sleep 1; exec "$@"'
        command = ["sh", "-c", tool, "-", *PRELOADED, "programs/cases-shared", "reallocate/vmm"]
        job = Job(mpich, "stock", 3, command, timeout=options.timeout).run()
        passed &= report(job, job.status == 0 and is_quiet(job), "(after a tool without gpumem)")
    return passed


def open_mpi(options: argparse.Namespace) -> bool:
    """Packaged Open MPI delivers every byte under `gpumem run --cache`, and the caches serve."""
    static = "static-sim" if options.sim else "static"
    # Over smcuda, stock Open MPI fails to create these windows too.
    over_ucx = preload_cases(options.sim, "windows", is_on_ucx=True)
    over_smcuda = preload_cases(options.sim)
    allocated = [name for name in over_ucx if name.endswith(("/cudaMalloc", "/ncclMemAlloc"))]
    runs = [
        ("shared", OVER_UCX, over_ucx),
        (static, OVER_UCX | CUDA_FIRST, allocated),
        (static, OVER_SMCUDA | CUDA_FIRST, over_smcuda),
    ]
    jobs = [
        Job(
            mpi,
            "stock",
            3,
            [*WITH_CACHE, f"programs/cases-{linking}", *names],
            env,
            options.timeout,
        )
        for mpi in options.openmpi
        for linking, env, names in runs
    ]
    return all_pass(jobs, options.ranks)


def older_ucx(options: argparse.Namespace) -> bool:
    """The same cases, over a UCX that copies VMM memory through the host, as stock does."""
    names = preload_cases(options.sim)
    names = [it for it in names if not it.startswith("given-back/") or it.endswith("/cudaMalloc")]
    jobs = []
    for mpi in options.openmpi:
        oldest = transports.wheels_of_ucx(mpi)[0]
        command = [*oldest.prefix, *WITH_CACHE, "programs/cases-shared", *names]
        jobs.append(Job(mpi, "stock", 3, command, oldest.env, options.timeout))
    return all_pass(jobs, options.ranks)


def beside_ucx(options: argparse.Namespace) -> bool:
    """UCX and gpumem share the driver's entry points, whichever of them or CUDA starts first."""
    program = "programs/beside-ucx"
    commands = [[program, *order] for order in itertools.permutations(["ucx", "gpumem", "cuda"])]
    commands += [
        ["env", f"LD_PRELOAD={ahead}", *WITH_CACHE, program, *order, "gpumem"]
        for ahead in ("", "libucp.so.0")
        for order in (["ucx", "cuda"], ["cuda", "ucx"])
    ]
    jobs = [
        Job(mpi, "stock", 1, command, {"GPUMEM_CACHE_IDLE": "300ms"}, options.timeout)
        for mpi in options.openmpi
        for command in commands
    ]
    ended = run_all(jobs, options.ranks)
    verdicts = [report(job, job.status == 0 and is_quiet(job)) for job in ended]
    return all(verdicts)


def leak(options: argparse.Namespace) -> bool:
    """`gpumem report` names the one line and rank that leak, in a job over UCX."""
    passed = True
    for mpi in options.openmpi:
        source = (mpi.folder / "programs/leak.c").read_text()
        line = source[: source.index("/* leaks */")].count("\n") + 1
        with tempfile.TemporaryDirectory() as traces:
            command = ["gpumem", "run", "--trace", traces, "--", "programs/leak"]
            job = Job(mpi, "stock", 3, command, OVER_UCX, options.timeout).run()
            reading = ["gpumem", "report", traces]
            findings = json.loads(subprocess.check_output([*reading, "--json"]))
            job.output += subprocess.check_output(reading, text=True).partition("\nProcesses")[0]
        growing = [
            (it["at"]["line"], it["growing_bytes"], [rank["rank"] for rank in it["differing"]])
            for it in findings["lines"]
            if it["growing_bytes"]
        ]
        is_named = growing == [(line, 20 << 26, [1])] and not findings["incomplete"]
        passed &= report(job, job.status == 0 and is_named and is_quiet(job), f"(leak.c:{line})")
    return passed


def each_way_passes(
    options: argparse.Namespace, ranks: int, *commands: list[str], pool: bool = False
) -> bool:
    jobs = [
        way.job(ranks, it, options.timeout, cache=pool and way.needs_cache_for_pool)
        for it in commands
        for way in ways(options)
    ]
    verdicts = [
        report(job, job.status == 0 and "ok " in job.output and is_quiet(job))
        for job in run_all(jobs, options.ranks)
    ]
    return all(verdicts)


def pool(options: argparse.Namespace) -> bool:
    """Each MPI sends stream-ordered memory from gpumem's pool."""
    passed = each_way_passes(options, 2, ["programs/stream-ordered"], pool=True)
    for way in (way for way in ways(options) if way.title == "UCX"):
        for mode in ("reset", "contexts", "full"):
            # UCX complains of its own streams and events, once they have ended with their context.
            job = way.job(2, ["programs/stream-ordered", mode], options.timeout, cache=True).run()
            passed &= report(job, job.status == 0 and "ok " in job.output)
    return passed


def datatypes(options: argparse.Namespace) -> bool:
    """Vectors, subarrays and structs in device memory arrive whole, and touch no gap."""
    return each_way_passes(options, 2, ["programs/datatypes"])


def python_command(script: str, *arguments: str) -> list[str]:
    return [sys.executable, str(Path(__file__).resolve().with_name(script)), *arguments]


def pool_arrays(options: argparse.Namespace) -> bool:
    """mpi4py sends from the stream-ordered allocators of PyTorch and CuPy."""
    return each_way_passes(options, 2, python_command("stream_ordered_arrays.py"), pool=True)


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


def frameworks(options: argparse.Namespace) -> bool:
    """mpi4py sends CuPy's arrays and PyTorch's tensors."""
    names = ("cupy", "torch", "torch-expandable")
    return each_way_passes(options, 3, *(python_command("frameworks.py", it) for it in names))


MPICH_STAGES = {
    "cases": cases,
    "stock": stock,
    "example": example,
    "own-tests": own_tests,
    "preloaded": preloaded_mpich,
    "bench": timings.bench,
}
OPEN_MPI_STAGES = {
    "open-mpi": open_mpi,
    "older-ucx": older_ucx,
    "beside-ucx": beside_ucx,
    "leak": leak,
    "staged": summaries.staged,
}
STAGES = {
    **MPICH_STAGES,
    **OPEN_MPI_STAGES,
    "pool": pool,
    "random": random_jobs.stage,
    "datatypes": datatypes,
    "frameworks": frameworks,
    "pool-arrays": pool_arrays,
    "preload-bench": timings.preload_bench,
    "tuned": timings.tuned,
    "pool-bench": timings.pool_bench,
    "new-buffers": timings.new_buffers,
    "halo": timings.halo,
    "forecast": summaries.forecast,
    "columns": timings.columns,
}
WITHOUT_GPU = {
    "cases",
    "preloaded",
    "preload-bench",
    "tuned",
    "new-buffers",
    "pool",
    "random",
    *OPEN_MPI_STAGES,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--mpich", action="append", type=lambda path: Mpich(Path(path).resolve()))
    parser.add_argument(
        "--openmpi", action="append", type=lambda path: OpenMpi(Path(path).resolve())
    )
    parser.add_argument("--sim", action="store_true", help="skip the stages that need a GPU")
    parser.add_argument("--ranks", type=int, default=os.cpu_count(), help="how many run at once")
    parser.add_argument("--timeout", type=int, default=120, help="for a job that stock may hang in")
    parser.add_argument("--rounds", type=int, default=3, help="of the benchmark")
    random_jobs.add_options(parser)
    options = parser.parse_args()
    passed = True
    for stage in options.stages:
        takes_mpich, takes_open_mpi = stage not in OPEN_MPI_STAGES, stage not in MPICH_STAGES
        if not (takes_mpich and options.mpich) and not (takes_open_mpi and options.openmpi):
            parser.error(f"{stage} needs {'--mpich' if takes_mpich else '--openmpi'}")
        if options.sim and stage not in WITHOUT_GPU:
            print(f"skip {stage}: needs a real GPU")
        else:
            passed &= STAGES[stage](options)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
