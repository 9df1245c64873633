"""The ways in which users run an MPI with gpumem, and how a job is judged."""

import argparse
import os
import re
from dataclasses import dataclass

from launch import Job, Mpich, OpenMpi

WITH_CACHE = ["gpumem", "run", "--cache", "--"]
PRELOADED = ["gpumem", "run", "--"]
OVER_UCX = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_btl": "self"}
OVER_SMCUDA = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,smcuda", "OMPI_MCA_osc": "^ucx"}
CUDA_FIRST = {"CUDA_BEFORE_MPI": "1"}
BIND = 'exec taskset -c "$(echo "$0" | cut -d, -f$((${OMPI_COMM_WORLD_RANK:-$PMI_RANK} + 1)))" "$@"'


@dataclass
class Way:
    title: str
    mpi: Mpich | OpenMpi
    env: dict[str, str]
    is_relinked: bool = False
    binds: bool = False
    """Each rank gets a core of its own, as on a cluster. Unbound jobs differ by up to a third."""

    @property
    def needs_cache_for_pool(self) -> bool:
        """Open MPI can send the driver's stream-ordered memory, which gpumem so leaves alone."""
        return isinstance(self.mpi, OpenMpi)

    def job(self, ranks: int, command: list[str], timeout: int, cache: bool = False) -> Job:
        prefix = WITH_CACHE if cache else [] if self.is_relinked else PRELOADED
        build = "gpumem" if self.is_relinked else "stock"
        return Job(self.mpi, build, ranks, self.binder(ranks) + prefix + command, self.env, timeout)

    def stock_job(self, ranks: int, command: list[str], timeout: int) -> Job:
        return Job(self.mpi, "stock", ranks, self.binder(ranks) + command, self.env, timeout)

    def binder(self, ranks: int) -> list[str]:
        # A virtual machine may hide which CPUs share a core, so every second one is left out.
        cpus = sorted(os.sched_getaffinity(0))[::-2]
        if not self.binds or len(cpus) < ranks:
            return []
        return ["sh", "-c", BIND, ",".join(map(str, cpus))]


def ways(options: argparse.Namespace, timed: bool = False) -> list[Way]:
    """With `timed`, Open MPI waits as it does by default, which needs a core for each rank."""
    yields = {"OMPI_MCA_mpi_yield_when_idle": "false"} if timed and not options.sim else {}
    found = []
    for mpi in options.openmpi or []:
        found += [Way("UCX", mpi, OVER_UCX | yields)]
        found += [Way("smcuda", mpi, OVER_SMCUDA | CUDA_FIRST | yields)]
    for mpi in options.mpich or []:
        title = f"MPICH {mpi.version}{' over UCX' if mpi.is_on_ucx else ''}"
        # With no `gpumem run`, UCX opens handles in the driver and not in gpumem.
        relinked = {"MPI_MAPS_BY_ITSELF": "1"} if mpi.is_on_ucx else {}
        found += [Way(title, mpi, {}), Way(f"relinked {title}", mpi, relinked, is_relinked=True)]
    return found


def report(job: Job, passed: bool, note: str = "") -> bool:
    print(f"{'ok  ' if passed else 'FAIL'} {job} {note} [{job.seconds:.0f} s]", flush=True)
    if not passed:
        # The outer frames of a backtrace would crowd out the cause.
        lines = re.sub(r".*\] \[( [4-9]|\d\d)\] .*\n", "", job.output).splitlines()
        print(*(f"     | {line}" for line in lines[-30:]), sep="\n")
    return passed


def is_quiet(job: Job) -> bool:
    """Neither gpumem nor UCX has complained."""
    return not re.search(r"gpumem\[.*\] (error|warning):|UCX +(ERROR|WARN)", job.output)
