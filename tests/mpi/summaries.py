"""The stages that check what `gpumem run --summary` says of MPI jobs."""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from launch import Job, OpenMpi
from timings import is_right, timed_ways, times_of
from ways import Way, is_quiet, report, ways

# The halo example takes this many steps, with those that it does not time.
HALO_STEPS = 110


def summarise(
    way: Way, ranks: int, command: list[str], timeout: int, cache: bool = False
) -> tuple[Job, list[dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "jobs")
        path.touch()
        env = way.env | {"GPUMEM_SUMMARY": "on", "GPUMEM_SUMMARY_FILE": str(path)}
        job = replace(way, env=env).job(ranks, command, timeout, cache).run()
        return job, [json.loads(line) for line in path.read_text().splitlines()]


def staged(options: argparse.Namespace) -> bool:
    """A job has one summary, which names the kinds of buffer that Open MPI cannot share."""
    passed = True
    for way in (way for way in ways(options) if isinstance(way.mpi, OpenMpi)):
        job, lines = summarise(way, 2, ["programs/staged"], options.timeout)
        found = [
            (line["processes"], {name: it["buffers"] for name, it in line["staged"].items()})
            for line in lines
        ]
        is_named = found == [(2, {"cudaMallocAsync": 2, "cudaMallocManaged": 2})]
        is_printed = job.output.count("summary of") == 1 and "add --cache" in job.output
        passed &= report(job, job.status == 0 and is_quiet(job) and is_named and is_printed)
    return passed


def forecast(options: argparse.Namespace) -> bool:
    """Print what `--cache` is predicted to save a step of the halo example, and what it does."""
    for way in (way for way in timed_ways(options) if not way.is_relinked):
        command = ["programs/halo", "device"]
        predicted, measured = [], []
        for _ in range(options.rounds):
            plain, lines = summarise(way, 4, command, 20)
            cached = way.job(4, command, 20, cache=True).run()
            if not (is_right(plain) and is_right(cached)):
                return False
            [line], [before], [after] = lines, times_of(plain).values(), times_of(cached).values()
            predicted.append(line["would_save_ns"] / line["processes"] / HALO_STEPS / 1000)
            measured.append(before - after)
        figures = f"predicted {median(predicted):.4g}; measured {median(measured):.4g}"
        print(f"{way.title}: {figures}", flush=True)
    return True
