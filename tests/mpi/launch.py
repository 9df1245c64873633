"""Start MPI jobs on one machine, with stock MPICH, the relinked one or Open MPI."""

import itertools
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

TIMED_OUT = 124


@dataclass(frozen=True)
class Mpich:
    """A folder with stock/, gpumem/, programs/ and tests/."""

    folder: Path

    @property
    def version(self) -> str:
        header = (self.folder / "stock/include/mpi.h").read_text()
        return re.findall(r'#define MPICH_VERSION "(.*)"', header)[0]

    @property
    def is_on_ucx(self) -> bool:
        """UCX then moves all data, and MPICH shares no memory by itself."""
        return b"libucp.so" in (self.folder / "stock/lib/libmpi.so.12").read_bytes()

    def launcher(self, prefix: Path) -> list[str]:
        on_this_machine = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        return [str(prefix / "bin/mpiexec.hydra"), *on_this_machine]

    def settings(self, prefix: Path) -> dict[str, str]:
        return {
            "FI_PROVIDER": "sockets",
            "FI_SOCKETS_IFACE": "lo",
            "UCX_TLS": "self,sm,cuda_copy,cuda_ipc",
            "MPI4PY_LIBMPI": str(prefix / "lib/libmpi.so.12"),
        }


@dataclass(frozen=True)
class OpenMpi:
    """A folder with stock/, which pack-openmpi.sh fills, and programs/."""

    folder: Path

    @property
    def version(self) -> str:
        header = (self.folder / "stock/include/mpi.h").read_text()
        return ".".join(re.findall(r"#define OMPI_(?:MAJOR|MINOR|RELEASE)_VERSION (\d+)", header))

    def launcher(self, prefix: Path) -> list[str]:
        # Its launcher listens on every interface, so the job gets a network that has only lo.
        loopback = Path(__file__).resolve().with_name("loopback.py")
        isolated = ["unshare", "--map-root-user", "--net", sys.executable, str(loopback)]
        options = ["--allow-run-as-root", "--host", "127.0.0.1:8", "--oversubscribe"]
        return [*isolated, str(prefix / "bin/mpiexec"), *options, "--bind-to", "none"]

    def settings(self, prefix: Path) -> dict[str, str]:
        return {
            **dict.fromkeys(["OPAL_PREFIX", "PRTE_PREFIX", "PMIX_PREFIX"], str(prefix)),
            "PMIX_MCA_pcompress_base_silence_warning": "1",
            "UCX_MODULE_DIR": str(prefix / "lib/ucx"),
            "UCX_TLS": "self,sm,cuda_copy,cuda_ipc",
            "OMPI_MCA_opal_cuda_support": "true",
            "OMPI_MCA_mpi_yield_when_idle": "true",
            "OMPI_MCA_pml_ucx_tls": "any",
            "OMPI_MCA_pml_ucx_devices": "any",
        }


@dataclass
class Job:
    mpi: Mpich | OpenMpi
    build: str
    """`stock` or `gpumem`."""
    ranks: int
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    timeout: int = 120
    status: int | None = None
    output: str = ""
    seconds: float = 0

    def __str__(self) -> str:
        settings = [f"{name}={value}" for name, value in self.env.items()]
        return " ".join([self.mpi.version, self.build, *settings, *self.command])

    @property
    def verdict(self) -> str:
        if self.status == 0:
            return "correct"
        if reason := re.search(r"^FAIL rank \d+: ([^:\n]*)", self.output, re.MULTILINE):
            return reason[1]
        return "does not end" if self.status == TIMED_OUT else "crashes"

    def run(self) -> "Job":
        prefix = self.mpi.folder / self.build
        env = os.environ | {
            **self.mpi.settings(prefix),
            "GPUMEM_SIM_NODE": uuid.uuid4().hex,
            "LD_LIBRARY_PATH": f"{prefix / 'lib'}:{os.environ.get('LD_LIBRARY_PATH', '')}",
            **self.env,
        }
        # The launcher ends its ranks on SIGTERM; a file, unlike a pipe, waits for no straggler.
        launcher = ["timeout", "-k", "3", str(self.timeout), *self.mpi.launcher(prefix)]
        began = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            self.status = subprocess.run(
                [*launcher, "-n", str(self.ranks), *self.command],
                cwd=self.mpi.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                check=False,
            ).returncode
            self.seconds = time.monotonic() - began
            log.seek(0)
            # A NUL in the launcher's output would hide the start of the next line.
            self.output = log.read().replace("\0", "")
        return self


def run_all(jobs: Iterable[Job], rank_limit: int) -> Iterator[Job]:
    """Run jobs side by side, and yield each in order once it has ended.

    Ranks poll, so no more than `rank_limit` run at once, or else one job.
    """
    room = threading.Condition()
    running = started = 0

    def run_in_turn(turn: int, job: Job) -> Job:
        nonlocal running, started
        with room:
            room.wait_for(
                lambda: started == turn and (not running or running + job.ranks <= rank_limit)
            )
            running, started = running + job.ranks, started + 1
            room.notify_all()
        try:
            return job.run()
        finally:
            with room:
                running -= job.ranks
                room.notify_all()

    with ThreadPoolExecutor(rank_limit) as pool:
        yield from pool.map(run_in_turn, itertools.count(), jobs)
