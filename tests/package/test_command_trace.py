"""Traces written by the real library under `gpumem run`, and read by `gpumem report`."""

import json
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, STRICT, attempt, run, sdk_includes

MIB = 1 << 20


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


def test_no_rank_overwrites_another(traced, report, tmp_path):
    with ThreadPoolExecutor() as pool:
        ranks = pool.map(lambda rank: traced(1, 1, env={"PMI_RANK": rank}), [0, 1, 1, 1])
    assert [rank.returncode for rank in ranks] == [0] * 4
    assert [trace["rank"] for trace in report()] == [0, 1, 1, 1]
    assert (tmp_path / "job.rank0.trace").exists()


@pytest.mark.parametrize("room", [0, 2000])
def test_running_out_of_room_costs_one_warning(traced, report, room):
    def limit():
        resource.prlimit(0, resource.RLIMIT_FSIZE, (room, room))

    result = traced(4, 100, preexec_fn=limit)
    assert result.returncode == 0
    [line] = result.stdout.splitlines()
    assert "warning: GPUMEM_TRACE: cannot write" in line
    [trace] = report()
    assert room - 56 < trace["bytes_read"] <= room


@pytest.mark.parametrize("path", ["/no/such/folder/job.trace", "/dev/null"])
def test_a_trace_that_cannot_be_made_costs_one_warning(prefix, program, path):
    command = [prefix / "bin" / "gpumem", "run", "--sim", program, 2, 10]
    [line] = run(*command, env={"GPUMEM_TRACE": path}).splitlines()
    assert f"warning: GPUMEM_TRACE: cannot create {path}" in line
