"""Run jobs under an MPS daemon of their own, so that ranks on one GPU need not take turns."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

CONTROL = "nvidia-cuda-mps-control"


def tell(env: dict[str, str], command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [CONTROL], input=f"{command}\n", env=os.environ | env, text=True, capture_output=True
    )


def has_served(env: dict[str, str]) -> bool:
    """The daemon starts a server for its first client. A client that misses it runs without MPS."""
    return any(word.isdigit() for word in tell(env, "get_server_list").stdout.split())


@contextmanager
def daemon() -> Iterator[dict[str, str]]:
    """Yield the settings that lead a job to the daemon."""
    with tempfile.TemporaryDirectory() as pipes, tempfile.TemporaryDirectory() as logs:
        env = {"CUDA_MPS_PIPE_DIRECTORY": pipes, "CUDA_MPS_LOG_DIRECTORY": logs}
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(
            [CONTROL, "-f"], env=os.environ | env, stdin=quiet, stdout=quiet, stderr=quiet
        )
        try:
            while tell(env, "get_server_list").returncode != 0:
                if process.poll() is not None:
                    raise RuntimeError(f"{CONTROL} ended with status {process.returncode}")
                time.sleep(0.1)
            yield env
        finally:
            # The daemon waits this many seconds for clients that a failed job has left.
            tell(env, "quit -t 10")
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
