"""Start MPI jobs on one machine, with stock MPICH or the relinked one."""

import os
import re
import subprocess
import tempfile
import threading
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ON_THIS_MACHINE = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
TIMED_OUT = 124


@dataclass(frozen=True)
class Mpich:
    """A folder with stock/, gpumem/, programs/ and tests/."""

    folder: Path

    @property
    def version(self) -> str:
        header = (self.folder / "stock/include/mpi.h").read_text()
        return re.findall(r'#define MPICH_VERSION "(.*)"', header)[0]


@dataclass
class Job:
    mpich: Mpich
    build: str
    """`stock` or `gpumem`."""
    ranks: int
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    timeout: int = 120
    status: int | None = None
    output: str = ""

    def __str__(self) -> str:
        settings = [f"{name}={value}" for name, value in self.env.items()]
        return " ".join([self.mpich.version, self.build, *settings, *self.command])

    @property
    def verdict(self) -> str:
        if self.status == 0:
            return "correct"
        if reason := re.search(r"^FAIL rank \d+: ([^:\n]*)", self.output, re.MULTILINE):
            return reason[1]
        return "does not end" if self.status == TIMED_OUT else "crashes"

    def run(self) -> "Job":
        prefix = self.mpich.folder / self.build
        env = os.environ | {
            "FI_PROVIDER": "sockets",
            "FI_SOCKETS_IFACE": "lo",
            "GPUMEM_SIM_NODE": uuid.uuid4().hex,
            "LD_LIBRARY_PATH": f"{prefix / 'lib'}:{os.environ.get('LD_LIBRARY_PATH', '')}",
            **self.env,
        }
        # The launcher ends its ranks on SIGTERM; a file, unlike a pipe, waits for no straggler.
        launcher = ["timeout", "-k", "3", str(self.timeout), str(prefix / "bin/mpiexec.hydra")]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            self.status = subprocess.run(
                [*launcher, *ON_THIS_MACHINE, "-n", str(self.ranks), *self.command],
                cwd=self.mpich.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                check=False,
            ).returncode
            log.seek(0)
            self.output = log.read()
        return self


def run_all(jobs: Iterable[Job], rank_limit: int) -> None:
    """Run jobs side by side. Ranks poll, so no more than `rank_limit` start, or else one job."""
    room = threading.Condition()
    running = 0

    def run_and_leave(job: Job) -> None:
        nonlocal running
        try:
            job.run()
        finally:
            with room:
                running -= job.ranks
                room.notify()

    with ThreadPoolExecutor(rank_limit) as pool:
        started = []
        for job in jobs:
            with room:
                while running and running + job.ranks > rank_limit:
                    room.wait()
                running += job.ranks
            started.append(pool.submit(run_and_leave, job))
        for future in started:
            future.result()
