"""Start MPI jobs on one machine, with stock MPICH or the relinked one."""

import itertools
import os
import re
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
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
    seconds: float = 0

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
        began = time.monotonic()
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
            self.seconds = time.monotonic() - began
            log.seek(0)
            self.output = log.read()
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
