"""Traces written by the real library under `gpumem run`, and read by `gpumem report`."""

import json
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, STRICT, attempt, run, sdk_includes

MIB = 1 << 20
# The first stack comes with its frames and binaries.
LONGEST_WRITE = 2000


@pytest.fixture(scope="module")
def program(tmp_path_factory, sim_dir):
    path = tmp_path_factory.mktemp("traced") / "traced"
    source = ROOT / "tests" / "package" / "command" / "traced.c"
    libraries = [f"-L{sim_dir}", "-l:libcuda.so.1", "-lpthread", "-ldl"]
    run("cc", *STRICT, *sdk_includes(), source, "-o", path, *libraries)
    return path


@pytest.fixture
def traced(prefix, program, tmp_path):
    def run_traced(*arguments, flags=(), **options):
        command = [prefix / "bin" / "gpumem", "run", "--sim", "--trace", "job.trace", *flags]
        return attempt(*command, "--", program, *arguments, cwd=tmp_path, **options)

    return run_traced


@pytest.fixture
def report(prefix, tmp_path):
    return lambda: json.loads(run(prefix / "bin" / "gpumem", "report", tmp_path, "--json"))[
        "traces"
    ]


@pytest.mark.parametrize("cache", [False, True])
def test_every_threads_calls_and_the_leak_are_reported(traced, report, cache):
    result = traced(8, 200, flags=["--cache"] * cache)
    assert (result.returncode, result.stdout) == (0, "")
    [trace] = report()
    assert (trace["program"], trace["ending"]) == ("traced", "exited")
    assert (trace["leaked_bytes"], trace["unmatched_frees"]) == (4 * MIB, 0)
    assert trace["sources"]["ncclMemAlloc"]["rounding_waste_bytes"] == MIB
    calls = trace["sources"]["cudaMalloc"]
    assert calls["allocations"] == calls["frees"] == 1600
    assert calls["hits"] > 800 if cache else calls["hits"] == 0


@pytest.mark.parametrize("mode", ["kill", "fork-later"])
def test_a_killed_process_loses_no_record_and_its_child_adds_none(traced, report, mode):
    assert traced(1, 10, mode).returncode == -signal.SIGKILL
    [trace] = report()
    assert (trace["events"], trace["ending"], trace["leaked_bytes"]) == (22, "unfinished", None)


def test_a_child_forked_before_cuda_has_a_trace_of_its_own(traced, report):
    result = traced(1, 10, "fork-first")
    assert result.returncode == 0
    assert "job.trace exists; writing" in result.stdout
    first, second = report()
    assert first["pid"] != second["pid"]
    assert first["leaked_bytes"] == second["leaked_bytes"] == 4 * MIB


@pytest.fixture
def verdict(prefix, tmp_path):
    def judge(*names):
        command = [prefix / "bin" / "gpumem", "report", "--json", *names]
        findings = json.loads(run(*command, cwd=tmp_path))
        return findings["growth"], " ".join(findings["notes"])

    return judge


@pytest.mark.parametrize("second", [{}, {"PMI_RANK": 0}])
def test_an_earlier_runs_trace_gives_no_all_clear(traced, verdict, tmp_path, second):
    traced(1, 1)
    assert verdict("job.trace") == ("none", "")
    traced(1, 1, env=second)
    [later] = tmp_path.glob("job.*.trace")
    growth, notes = verdict("job.trace")
    assert growth == "unknown" and f"or later wrote {later.name}" in notes
    assert verdict(later.name) == verdict("job.trace", later.name) == ("none", "")

    (tmp_path / "job.trace").unlink()
    traced(1, 1)
    assert verdict("job.trace") == ("none", "")


def test_a_trace_that_was_written_meanwhile_gives_no_all_clear(traced, verdict, tmp_path):
    traced(1, 1, env={"PMI_RANK": 0})
    traced(1, 1)
    assert verdict("job.trace") == ("none", "")
    # The kernel's own time for a file can be a tick behind.
    os.utime(tmp_path / "job.rank0.trace", (time.time(),) * 2)
    assert verdict("job.trace")[0] == "unknown"


def test_a_gap_in_the_ranks_is_noted(traced, verdict):
    for rank in (0, 2):
        traced(1, 1, env={"PMI_RANK": rank})
    assert "Rank 1 has no trace" in verdict("job.trace")[1]


@pytest.mark.parametrize("value", ["off", "0"])
def test_off_names_no_trace(prefix, program, tmp_path, value):
    command = [prefix / "bin" / "gpumem", "run", "--sim", program, 1, 1]
    run(*command, cwd=tmp_path, env={"GPUMEM_TRACE": value})
    assert not list(tmp_path.iterdir())


def test_two_runs_of_a_rank_are_not_added_up_silently(traced, verdict):
    for rank in (0, 1):
        traced(1, 1, env={"PMI_RANK": rank})
    assert verdict("job.trace") == ("none", "")
    traced(1, 1, env={"PMI_RANK": 1})
    assert "may add up several runs" in verdict("job.trace")[1]


def test_one_file_under_two_names_is_not_both_outputs(traced, prefix, tmp_path):
    traced(1, 1)
    command = [prefix / "bin" / "gpumem", "report", "job.trace", "--html", "o", "--perfetto", "./o"]
    result = attempt(*command, cwd=tmp_path)
    assert result.returncode == 1 and "name the same file" in result.stdout


def test_no_rank_overwrites_another(traced, report, tmp_path):
    with ThreadPoolExecutor() as pool:
        ranks = pool.map(lambda rank: traced(1, 1, env={"PMI_RANK": rank}), [0, 1, 1, 1])
    assert [rank.returncode for rank in ranks] == [0] * 4
    assert [trace["rank"] for trace in report()] == [0, 1, 1, 1]
    assert (tmp_path / "job.rank0.trace").exists()


@pytest.mark.parametrize("room", [0, 20_000])
def test_running_out_of_room_costs_one_warning(traced, report, room):
    def limit():
        resource.prlimit(0, resource.RLIMIT_FSIZE, (room, room))

    result = traced(4, 100, preexec_fn=limit)
    assert result.returncode == 0
    [line] = result.stdout.splitlines()
    assert "warning: GPUMEM_TRACE: cannot write" in line
    [trace] = report()
    assert room - LONGEST_WRITE < trace["bytes_read"] <= room


@pytest.mark.parametrize("path", ["/no/such/folder/job.trace", "/dev/null"])
def test_a_trace_that_cannot_be_made_costs_one_warning(prefix, program, path):
    command = [prefix / "bin" / "gpumem", "run", "--sim", program, 2, 10]
    [line] = run(*command, env={"GPUMEM_TRACE": path}).splitlines()
    assert f"warning: GPUMEM_TRACE: cannot create {path}" in line
