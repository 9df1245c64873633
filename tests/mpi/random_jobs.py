"""The `random` stage: each seed of random.c that passes on stock must pass under gpumem."""

import argparse
import os
import re
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import mps
import transports
from launch import Job, Mpich
from transports import Transport
from ways import PRELOADED, WITH_CACHE

RANKS = 3
# With more failures on stock, a feature must be left out by name, in STOCK_CANNOT.
TOLERATED_SHARE = 0.1
WHEELS_OF_UCX = ["1.17", "1.18", "1.19", "1.20", "1.21", "1.22"]

# docs/internals/testing.md says how each of these fails.
STOCK_CANNOT = {
    "smcuda": ["windows"],
    "libfabric": ["windows", "held-messages", "busy-ranges"],
    "ucx": ["held-messages"],
    "mpich": ["ncclMemAlloc", "vmm", "untyped-vmm", "cudaMallocAsync"],
}
STOCK_CANNOT_WHEN_HIDDEN = {"libfabric": ["cudaMalloc"]}

RANK = "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"
BARE_RANK = 2
PREFIXES = {
    "stock": [],
    "gpumem": PRELOADED,
    "cache": WITH_CACHE,
    "mixed": ["sh", "-c", f'[ {RANK} = {BARE_RANK} ] || set -- gpumem run -- "$@"; exec "$@"', "-"],
}


@dataclass(frozen=True)
class Layout:
    name: str
    devices: int
    ways: tuple[str, ...]
    """The keys of PREFIXES that it runs, after stock."""
    hides_peers: bool = False


LAYOUTS = [
    Layout("one-device", 1, ("gpumem", "cache", "mixed")),
    # Two ranks share a device, and the third has another.
    Layout("two-devices", 2, ("gpumem", "cache")),
    Layout("hidden", RANKS, ("gpumem",), hides_peers=True),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the random stage")
    group.add_argument("--seeds", type=int, default=20, help="how many each job runs")
    group.add_argument("--first-seed", type=int, default=1)
    group.add_argument("--only", default="", help="a pattern for TRANSPORT/LAYOUT/WAY")
    group.add_argument("--without", action="append", default=[], help="a feature or a kind")
    group.add_argument("--patience", type=int, default=60, help="seconds that a step may take")
    group.add_argument("--verbose", action="store_true", help="print a failed job's every step")
    group.add_argument("--mps", action="store_true", help="run the jobs under MPS")


def seeds_passed(job: Job) -> list[int]:
    return [int(seed) for seed in re.findall(r"(?m)^ok seed (\d+)$", job.output)]


def missing_proof(transport: Transport, way: str, job: Job) -> str:
    """Say what shows that a rank did not run on the libraries that the job was meant to test."""
    for rank in range(RANKS):
        is_bare = way == "stock" or (way == "mixed" and rank == BARE_RANK)
        lines = [f"runs {'without' if is_bare else 'with'} gpumem"]
        lines += [f"loaded {library}" for library in transport.libraries]
        lines += [f"has UCX {transport.ucx_version}"] if transport.ucx_version else []
        for line in lines:
            if f"rank {rank} {line}" not in job.output:
                return f"no line says that rank {rank} {line}"
    return ""


def complaint(job: Job, on_stock: str) -> str:
    """Give a line that the job should not have logged. UCX 1.18 logs errors on stock too."""
    if error := re.search(r"gpumem\[.*?\] error:.*", job.output):
        return error[0]
    warnings = Counter(re.findall(r"gpumem\[.*?\] warning:", job.output))
    for start, count in warnings.items():
        if count > 1:
            return f"{count} lines start with {start}"
    for place, text in re.findall(r"(\S+) +UCX +ERROR +(.*)", job.output):
        if place not in on_stock:
            return f"UCX logs {text}"
    return ""


def where_it_stopped(job: Job) -> str:
    stop = re.search(r"stopped at (seed \d+, step \d+)", job.output)
    verdict = "does not end" if "a step does not end" in job.output else job.verdict
    return f"{verdict} at {stop[1]}" if stop else verdict


@dataclass
class Trial:
    """The jobs of one transport in one layout, and the lines that report them."""

    options: argparse.Namespace
    transport: Transport
    layout: Layout
    devices: list[str]
    env: dict[str, str]
    lines: list[str] = field(default_factory=list)
    passed: bool = True

    def name(self, way: str) -> str:
        return f"{self.transport.name}/{self.layout.name}/{way}"

    def chosen_ways(self) -> list[str]:
        ways = ["stock", *self.layout.ways]
        return [way for way in ways if re.search(self.options.only, self.name(way))]

    def must_beat_stock(self, way: str) -> bool:
        """MPICH sends every kind of memory once all of its ranks run under gpumem."""
        return self.transport.family == "mpich" and way in ("gpumem", "cache")

    def left_out(self, way: str) -> list[str]:
        family = self.transport.family
        names = [] if self.must_beat_stock(way) else STOCK_CANNOT[family]
        if self.layout.hides_peers:
            names = names + STOCK_CANNOT_WHEN_HIDDEN.get(family, [])
        return [*names, *self.options.without]

    def run_job(self, way: str, seeds: range) -> Job:
        env = self.transport.env | self.env | {"GPUMEM_SIM_DEVICES": str(self.layout.devices)}
        # On a GPU, streams that share a queue would wait behind the one that is held.
        env |= {"CUDA_DEVICE_MAX_CONNECTIONS": "8" if self.options.mps else "32"}
        if len(self.devices) > 1:
            env |= {"CUDA_VISIBLE_DEVICES": ",".join(self.devices[: self.layout.devices])}
        if self.transport.family == "mpich" and not self.must_beat_stock(way):
            # With its cache of handles, stock MPICH delivers old data after a free.
            off = "0" if self.transport.mpi.version < "4.2" else "disabled"
            env |= {"MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE": off}
        own_device = f'$(echo "$CUDA_VISIBLE_DEVICES" | cut -d, -f$(({RANK} + 1)))'
        hiding = ["sh", "-c", f'CUDA_VISIBLE_DEVICES={own_device} exec "$@"', "-"]
        command = [*(hiding if self.layout.hides_peers else []), *self.transport.prefix]
        command += [*PREFIXES[way], "programs/random", f"--first-seed={seeds.start}"]
        command += [f"--seeds={len(seeds)}", f"--patience={self.options.patience}"]
        command += [f"--without={name}" for name in self.left_out(way)]
        command += ["--verbose"] if self.options.verbose else []
        # The program ends a step that hangs, so this limit is for a job that never starts.
        timeout = self.options.timeout + self.options.patience * len(seeds)
        return Job(self.transport.mpi, "stock", RANKS, command, env, timeout).run()

    def report(self, way: str, fault: str, jobs: list[Job], note: str) -> None:
        seconds = sum(job.seconds for job in jobs)
        verdict = "FAIL" if fault else "ok  "
        self.lines.append(f"{verdict} random {self.name(way)} ({fault or note}) [{seconds:.0f} s]")
        if not fault:
            return
        self.passed = False
        # The outer frames of a backtrace, and the lines of proof, would crowd out the cause.
        noise = r".*\] \[( [4-9]|\d\d)\] |rank \d (loaded|runs|has|opened) |ok seed|[-=]*$"
        lines = [line for line in jobs[-1].output.splitlines() if not re.match(noise, line)]
        lines = list(dict.fromkeys(lines))
        self.lines += [f"     | {line}" for line in lines[0 if self.options.verbose else -20 :]]
        if stop := re.search(r"stopped at seed (\d+)", jobs[-1].output):
            repeat = f"random --only {self.name(way)} --first-seed {stop[1]} --seeds 1 --verbose"
            repeat += "".join(f" --without {name}" for name in self.options.without)
            repeat += " --mps" if self.options.mps else ""
            self.lines.append(f"     To repeat that seed alone: {repeat}")

    def run_stock(self, seeds: range) -> tuple[list[range], str]:
        """Give the stretches of seeds that passed, each in one job, and what those jobs printed."""
        stretches: list[range] = []
        jobs: list[Job] = []
        failures: list[str] = []
        rest, fault = seeds, ""
        while rest and not fault:
            jobs.append(job := self.run_job("stock", rest))
            count = len(seeds_passed(job))
            stretches.append(rest[:count])
            rest = rest[count + 1 :]
            if job.status != 0:
                failures.append(where_it_stopped(job))
            if len(failures) > TOLERATED_SHARE * len(seeds):
                fault = f"too few seeds pass: {'; '.join(failures)}"
            fault = fault or missing_proof(self.transport, "stock", job)
        output = "".join(job.output for job in jobs)
        opened = sum(map(int, re.findall(r"opened (\d+) handles", output)))
        # Only the simulator counts calls, and a single seed may send no cudaMalloc memory.
        expects_ipc = self.options.sim and len(seeds) >= 10 and not self.layout.hides_peers
        if not fault and expects_ipc and not opened and "cudaMalloc" not in self.options.without:
            fault = "no rank opened an IPC handle"
        notes = [f"{sum(map(len, stretches))} of {len(seeds)} seeds", *failures]
        if self.transport.family == "ucx":
            notes += re.findall(r"has (UCX .*)", output)[:1]
        notes += [f"{opened} handles opened"] if self.options.sim else []
        self.report("stock", fault, jobs, ", ".join(notes))
        return [stretch for stretch in stretches if stretch], output

    def run_way(self, way: str, stretches: list[range], on_stock: str) -> None:
        jobs, fault = [], ""
        for seeds in stretches:
            jobs.append(job := self.run_job(way, seeds))
            if job.status != 0 or seeds_passed(job) != list(seeds):
                fault = where_it_stopped(job)
            fault = fault or missing_proof(self.transport, way, job) or complaint(job, on_stock)
            if fault:
                break
        self.report(way, fault, jobs, f"{sum(map(len, stretches))} seeds")

    def run(self) -> "Trial":
        seeds = range(self.options.first_seed, self.options.first_seed + self.options.seeds)
        stretches, on_stock = self.run_stock(seeds)
        for way in self.chosen_ways():
            if self.must_beat_stock(way):
                self.run_way(way, [seeds], on_stock)
            elif way != "stock" and stretches:
                self.run_way(way, stretches, on_stock)
        return self


def visible_devices(options: argparse.Namespace) -> list[str]:
    if options.sim:
        return [str(index) for index in range(RANKS)]
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return listed.split(",")
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).split()


def skip_missing(names: list[str]) -> bool:
    for name in names:
        print(f"skip random {name}: it is not installed", flush=True)
    return not names or os.environ.get("GPUMEM_TEST_NO_SKIP") != "1"


def plan(options: argparse.Namespace, found: list[Transport], env: dict[str, str]) -> list[Trial]:
    devices = visible_devices(options)
    trials = []
    for layout in LAYOUTS:
        if layout.devices > len(devices):
            print(f"skip random {layout.name}: needs {layout.devices} devices", flush=True)
            continue
        for transport in found:
            trial = Trial(options, transport, layout, devices, env)
            if layout.hides_peers and isinstance(transport.mpi, Mpich):
                print(f"skip random {transport.name}/hidden: stock MPICH aborts in MPI_Init")
            elif trial.chosen_ways():
                trials.append(trial)
    return trials


def run_trials(options: argparse.Namespace, env: dict[str, str]) -> bool:
    found = [it for mpi in options.openmpi or [] for it in transports.of_open_mpi(mpi)]
    wanted = ["libfabric", *(f"ucx-{minor}" for minor in WHEELS_OF_UCX)] if found else []
    passed = skip_missing([name for name in wanted if name not in {it.name for it in found}])
    found += [transports.of_mpich(mpi) for mpi in options.mpich or []]
    trials = plan(options, found, env)
    if not trials:
        print(f"FAIL random: no job matches {options.only}")
        return False
    # In most steps only one rank works, so two jobs fit on two cores.
    with ThreadPoolExecutor(max(2, options.ranks // RANKS)) as pool:
        for trial in pool.map(Trial.run, trials):
            print(*trial.lines, sep="\n", flush=True)
            passed &= trial.passed
    return passed


def stage(options: argparse.Namespace) -> bool:
    """Whatever the random program can do on stock, it can do under gpumem, and quietly."""
    if options.seeds < 1:
        print("FAIL random: --seeds must be 1 or more")
        return False
    if not options.mps:
        return run_trials(options, {})
    if options.sim or not shutil.which(mps.CONTROL):
        print(f"skip random under MPS: needs a real GPU and {mps.CONTROL}")
        return True
    # All clients of an MPS server share about a hundred connections to the device.
    options.ranks = min(options.ranks, 4 * RANKS)
    with mps.daemon() as env:
        passed = run_trials(options, env)
        if not mps.has_served(env):
            print("FAIL random: no job reached the MPS daemon")
            return False
        return passed
