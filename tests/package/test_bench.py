"""The benchmarks run and report in form. No time is asserted."""

import json
import shutil
from xml.etree import ElementTree

import bench_chart
import pytest
from support import BUILD, ROOT, attempt, run


@pytest.fixture
def bench(prefix, sim_dir):
    def run_bench(*arguments, **settings):
        program = prefix / "libexec" / "gpumem" / "gpumem-bench"
        return attempt(program, *arguments, env={"LD_LIBRARY_PATH": sim_dir, **settings})

    return run_bench


def test_every_benchmark_measures_gpumem(bench):
    result = bench("--quick", "--json", GPUMEM_LOG="off", GPUMEM_SIM_NODE='a "quoted"\\name')
    assert result.returncode == 0, result.stdout
    machine, *rows = map(json.loads, result.stdout.splitlines())
    assert "say nothing of performance" in machine["machine"]
    assert 'GPUMEM_SIM_NODE=a "quoted"\\name' in machine["settings"]
    measured = {r["benchmark"] for r in rows if r["role"] == "gpumem" and r["median"] is not None}
    # NCCL starts on a real driver only.
    assert measured | {"alloc-window"} == {
        line.split()[0] for line in bench("--list").stdout.splitlines()
    }


def test_a_peer_is_measured_and_a_broken_one_fails_alone(bench, tmp_path):
    source = """
        int cudaMalloc(void **, size_t), cudaFree(void *);
        int peer_alloc(void **pointer, size_t size) { return cudaMalloc(pointer, size); }
        int peer_free(void *pointer, size_t size) { return cudaFree(pointer); }
    """
    options = ["-shared", "-fPIC", "-include", ROOT / "bench" / "peers" / "peer.h", "-xc", "-"]
    run("cc", *options, "-o", tmp_path / "plain.so", input=source)
    peers = ["--peer", tmp_path / "plain.so", "--peer", tmp_path / "missing.so"]
    result = bench("--quick", "--json", *peers, "cuda-malloc")
    rows = [json.loads(line) for line in result.stdout.splitlines() if '"subject"' in line]
    by_subject = {row["subject"]: row for row in rows}
    assert by_subject["plain.so"]["median"] is not None
    assert [row["subject"] for row in rows if row["failed"]] == ["missing.so"]
    assert result.returncode == 1


def test_another_build_is_compared_subject_by_subject(bench, tmp_path):
    arguments = ["--quick", "--json", "--against", tmp_path, "preload-pair"]
    assert f"cannot read {tmp_path}/libgpumem-preload.so" in bench(*arguments).stdout
    for name in ("libgpumem.so.1", "libgpumem-preload.so"):
        shutil.copy(BUILD / name, tmp_path)
    rows = [json.loads(line) for line in bench(*arguments).stdout.splitlines()[1:]]
    ours, theirs = ([row for row in rows if row["role"] == role] for role in ("gpumem", "other"))
    assert len(theirs) == 2
    for one, other in zip(ours, theirs, strict=True):
        assert other["this_over_gpumem"] == pytest.approx(other["median"] / one["median"], rel=1e-4)


@pytest.mark.parametrize("arguments", [["nonsense"], ["--rounds", "0"], ["--rounds=5x"], ["--x"]])
def test_bad_arguments_are_refused(bench, arguments):
    assert bench(*arguments).returncode == 2


def test_without_a_gpu_it_says_so(bench):
    result = bench(GPUMEM_SIM_DEVICES="0")
    assert result.returncode == 1
    assert "need a GPU" in result.stdout


def test_saved_results_make_a_chart(bench, tmp_path):
    saved = tmp_path / "results.jsonl"
    table = bench("--quick", "--save", saved, "ipc-map", GPUMEM_SIM_NODE="<&>").stdout
    records = [json.loads(line) for line in saved.read_text().splitlines()]
    stock, ours = records[1:3]
    assert ours["subject"] in table
    assert ours["stock_over_this"] == pytest.approx(stock["median"] / ours["median"], rel=1e-4)

    chart = ElementTree.fromstring(bench_chart.draw(records))
    assert "GPUMEM_SIM_NODE=<&>" in "".join(chart.itertext())
    dots = [float(dot.get("cx")) for dot in chart.findall(".//{*}circle")]
    by_time = sorted(zip((row["median"] for row in records[1:]), dots, strict=True))
    assert [x for _, x in by_time] == sorted(dots)


def test_every_benchmark_runs_against_another_build(bench):
    result = bench("--quick", "--json", "--against", BUILD)
    assert result.returncode == 0, result.stdout[-2000:]
