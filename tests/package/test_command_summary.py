"""`gpumem run --summary` and `GPUMEM_SUMMARY_FILE`."""

import json
import os
import resource
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from support import attempt, run
from tracing import Workshop

NODE_FILES = f"gpumem-summary-{os.geteuid()}-*"


@pytest.fixture(scope="module")
def program(prefix, tmp_path_factory):
    return Workshop(prefix, tmp_path_factory.mktemp("summary")).build_accounts()


@pytest.fixture
def launcher(prefix):
    return [prefix / "bin" / "gpumem", "run", "--sim"]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("cache", [[], ["--cache"]])
@pytest.mark.parametrize("way", ["pinned", "registered", "array", "pitched"])
def test_the_summary_counts_what_a_report_counts(prefix, program, tmp_path, way, cache):
    shop, path = Workshop(prefix, tmp_path), tmp_path / "jobs.jsonl"
    env = {"GPUMEM_SUMMARY_FILE": path, "SLURM_JOB_ID": '7"\n'}
    launcher = [shop.command, "run", "--sim", *cache]
    assert run(*launcher, program, "healthy", way, cwd=tmp_path, env=env) == ""
    assert list(tmp_path.iterdir()) == [path]
    shop.trace(program, "healthy", way, flags=cache)
    [summary], report = read_lines(path), shop.findings()["verdict"]

    def calls(verdict):
        return {name: it["calls"] for name, it in verdict["allocators"].items()}

    assert calls(summary) == calls(report) and sum(calls(summary).values()) >= 160
    assert (summary["program"], summary["job"], summary["processes"]) == ("accounts", '7"\n', 1)
    assert summary["cache"] == report["cache"] == bool(cache)
    assert summary["saved_ns"] != 0 if cache else summary["would_save_ns"] > 0


def test_the_forecast_reuses_no_block_across_a_reset(prefix, program, tmp_path):
    shop, path = Workshop(prefix, tmp_path), tmp_path / "jobs.jsonl"
    run(shop.command, "run", "--sim", program, "resets", env={"GPUMEM_SUMMARY_FILE": path})
    shop.trace(program, "resets")
    for verdict in [*read_lines(path), shop.findings()["verdict"]]:
        assert (verdict["would_save_ns"], verdict["reusable_managed_bytes"]) == (0, 0)
    # The cache itself has no hit either.
    (tmp_path / "job.trace").unlink()
    shop.trace(program, "resets", flags=["--cache"])
    sources = shop.findings()["traces"][0]["sources"]
    assert [(it["allocations"], it["hits"]) for it in sources.values()] == [(40, 0)] * 2


def test_the_forecast_reuses_no_block_that_the_cache_would_not(prefix, program, tmp_path):
    shop, path = Workshop(prefix, tmp_path), tmp_path / "jobs.jsonl"
    run(shop.command, "run", "--sim", program, "unkeepable", env={"GPUMEM_SUMMARY_FILE": path})
    shop.trace(program, "unkeepable")
    for verdict in [*read_lines(path), shop.findings()["verdict"]]:
        assert verdict["would_save_ns"] == 0


def test_a_job_that_keeps_its_memory_is_told_that_it_gains_nothing(launcher, program):
    title, conclusion, shares, advice = run(
        *launcher, "--summary", program, "wrappers"
    ).splitlines()
    assert title.startswith("gpumem: summary of accounts, 1 process on ")
    assert conclusion == "gpumem:   gpumem will not help this job."
    assert "cudaMalloc " in shares and advice == "gpumem:   Next: nothing to change."


def test_missed_calls_give_no_verdict(launcher, program):
    env = {"GPUMEM_INTERCEPT": "off"}
    output = run(*launcher, "--summary", program, "healthy", "nothing", env=env)
    assert "cannot tell whether it would help" in output


def test_running_out_of_memory_is_said(launcher, program):
    assert "Memory ran out for 1 of" in run(*launcher, "--summary", program, "too-much")


def test_the_summary_stays_out_of_a_file_that_has_the_number_of_stderr(launcher, program, tmp_path):
    assert run(*launcher, "--summary", program, "closes", tmp_path / "result") == ""
    assert (tmp_path / "result").read_text() == ""


@pytest.mark.parametrize("file", ["off", "/dev/stderr"])
def test_a_closed_pipe_does_not_change_the_exit_status(launcher, program, file):
    reader, writer = os.pipe()
    os.close(reader)
    command, env = [*launcher, "--summary", program, "wrappers"], {"GPUMEM_SUMMARY_FILE": file}
    status = subprocess.call(command, stderr=writer, env=os.environ | env)
    os.close(writer)
    assert status == 0


def test_a_program_without_cuda_has_no_summary(launcher):
    assert run(*launcher, "--summary", "sh", "-c", "true") == ""


def start_rank(launcher, program, env):
    """Starts a process that says "ready", and exits when its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [*launcher, "--summary", program, "waits"]
    return subprocess.Popen(command, env=os.environ | env, text=True, **pipes)


@pytest.mark.parametrize("under_srun", [False, True])
def test_each_torchrun_job_prints_one_block(launcher, program, under_srun):
    def start(port, rank):
        env = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "3", "TORCHELASTIC_RUN_ID": "none"}
        env |= {"MASTER_ADDR": host, "MASTER_PORT": port}
        if under_srun:
            env |= {"SLURM_LOCALID": "0", "SLURM_NODEID": "0", "SLURM_STEP_TASKS_PER_NODE": "1"}
        return start_rank(launcher, program, env)

    # The two jobs have torchrun's default id, and differ only in their ports.
    host = uuid.uuid4().hex
    jobs = [[start(port, rank) for rank in range(3)] for port in ["29500", "29501"]]
    assert [rank.stdout.readline() for job in jobs for rank in job] == ["ready\n"] * 6
    for job in jobs:
        output = "".join(rank.communicate()[0] for rank in job)
        assert output.count("summary of") == 1 and "accounts, 3 processes on" in output


@pytest.mark.parametrize("killed", [0, 1])
def test_the_last_rank_prints_one_block_for_all(launcher, program, tmp_path, killed):
    def start(rank):
        env = {"OMPI_COMM_WORLD_LOCAL_RANK": str(rank), "OMPI_COMM_WORLD_LOCAL_SIZE": "5"}
        env |= {"PMIX_NAMESPACE": job, "GPUMEM_SUMMARY_FILE": str(tmp_path / "jobs")}
        return start_rank(launcher, program, env)

    # The job's fifth rank never starts CUDA.
    job, before = uuid.uuid4().hex, set(Path("/dev/shm").glob(NODE_FILES))
    ranks = [start(rank) for rank in range(4)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 4
    for rank in ranks[:killed]:
        rank.kill()
        rank.wait()
    for rank in ranks[killed:]:
        rank.stdin.close()
    output = "".join(rank.stdout.read() for rank in ranks)
    assert [rank.wait() for rank in ranks[killed:]] == [0] * (4 - killed)
    assert output.count("summary of") == 1 and f"{4 - killed} of the 5 ranks on" in output
    [line] = read_lines(tmp_path / "jobs")
    assert line["allocators"]["cudaMalloc"]["calls"] == 2 * (4 - killed)
    assert set(Path("/dev/shm").glob(NODE_FILES)) <= before


def test_the_file_of_a_killed_job_is_removed_by_a_later_one(launcher, program):
    left = Path("/dev/shm") / NODE_FILES.replace("*", uuid.uuid4().hex)
    left.touch()
    os.utime(left, (time.time() - 3600,) * 2)
    env = {"OMPI_COMM_WORLD_LOCAL_RANK": 0, "OMPI_COMM_WORLD_LOCAL_SIZE": 2, "PMIX_NAMESPACE": left}
    assert "1 of the 2 ranks on" in run(*launcher, "--summary", program, "wrappers", env=env)
    assert not left.exists()


@pytest.mark.parametrize("fault", ["missing", "pipe", "limit"])
def test_a_file_that_cannot_take_the_line_costs_one_warning(launcher, program, tmp_path, fault):
    path = tmp_path / ("no/folder" if fault == "missing" else "jobs")
    if fault == "pipe":
        os.mkfifo(path)

    def limit():
        if fault == "limit":
            resource.prlimit(0, resource.RLIMIT_FSIZE, (100, 100))

    env = {"GPUMEM_SUMMARY_FILE": path}
    result = attempt(*launcher, program, "wrappers", env=env, preexec_fn=limit)
    [line] = result.stdout.splitlines()
    assert result.returncode == 0 and "warning: GPUMEM_SUMMARY_FILE: cannot append" in line
