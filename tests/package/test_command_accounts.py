"""The report accounts for all that the driver counts, and sees through wrappers."""

import shutil
import sys

import pytest
from tracing import SOURCES, Workshop, line_of

MIB = 1 << 20
CONTEXT = {"GPUMEM_SIM_CONTEXT": "300M"}
# Each way of taking memory, with its list in the JSON and its mark in the source.
WAYS = {
    "graph": ("lines", "in a graph"),
    "node": ("lines", "a node"),
    "array": ("lines", "array"),
    "pitched": ("lines", "pitched"),
    "pinned": ("pinned_lines", "pinned"),
    "registered": ("pinned_lines", "registered"),
    "module": ("driver_lines", "module"),
}


def line(mark):
    return line_of(mark, "accounts.c")


@pytest.fixture(scope="module")
def program(prefix, tmp_path_factory):
    return Workshop(prefix, tmp_path_factory.mktemp("accounts")).build_accounts()


@pytest.fixture
def shop(prefix, tmp_path):
    return Workshop(prefix, tmp_path)


@pytest.mark.parametrize("flags", [[], ["--cache"]])
@pytest.mark.parametrize("way", WAYS)
def test_a_leak_of_any_kind_is_named(shop, program, way, flags):
    shop.trace(program, "leak", way, flags=flags, env=CONTEXT)
    table, mark = WAYS[way]
    leak = shop.findings()[table][0]
    assert (leak["at"]["line"], leak["growing_bytes"]) == (line(mark), 160 * MIB)
    result = shop.report("--fail-on-growth")
    assert result.returncode == 3
    assert result.stdout.startswith(f"Verdict\n  Memory keeps growing at accounts.c:{line(mark)}")


@pytest.mark.parametrize("flags", [[], ["--cache"]])
@pytest.mark.parametrize("way", [*WAYS, "pool", "new-pool", "handle"])
def test_memory_that_is_given_back_is_no_growth(shop, program, way, flags):
    shop.trace(program, "healthy", way, flags=flags, env=CONTEXT)
    findings = shop.findings()
    assert (findings["growth"], findings["notes"]) == ("none", [])
    assert findings["traces"][0]["unmatched_frees"] == findings["traces"][0]["leaked_bytes"] == 0


def test_growth_that_no_call_explains_is_no_all_clear(shop, program):
    shop.trace(program, "leak", "handle", env=CONTEXT)
    [device] = shop.findings()["traces"][0]["devices"]
    assert device["growing_unexplained_bytes"] == 160 * MIB
    result = shop.report("--fail-on-growth")
    assert result.returncode == 4 and "no recorded call explains" in result.stdout


def test_pools_that_are_never_destroyed_are_no_all_clear(shop, program):
    shop.trace(program, "leak", "new-pool", env=CONTEXT)
    result = shop.report("--fail-on-growth")
    assert result.returncode == 4 and "memory pools" in result.stdout


@pytest.mark.parametrize("flags", [[], ["--cache"]])
@pytest.mark.parametrize("first", ["nothing", "pool", "graph"])
def test_the_reading_at_exit_shows_a_late_rise(shop, program, first, flags):
    shop.trace(program, "ends-with", first, "handle", flags=flags, env=CONTEXT)
    [device] = shop.findings()["traces"][0]["devices"]
    assert device["growing_unexplained_bytes"] == 40 * MIB


def test_without_nvml_the_devices_growth_is_still_no_all_clear(shop, program):
    (shop.folder / "libnvidia-ml.so.1").write_text("not a library")
    for scenario, growth in [("healthy", "none"), ("leak", "unknown")]:
        hidden = f'LD_LIBRARY_PATH=$PWD:$LD_LIBRARY_PATH exec "$0" {scenario} handle'
        shop.trace("sh", "-c", hidden, program, env=CONTEXT)
        findings = shop.findings()
        totals = findings["traces"][0]["devices"][0]["totals"]
        assert findings["growth"] == growth
        assert totals["process_bytes"] is totals["unexplained_bytes"] is None
        (shop.folder / "job.trace").unlink()


@pytest.mark.parametrize("flags", [[], ["--cache"]])
def test_all_that_the_driver_counts_has_an_owner(shop, program, flags):
    shop.trace(program, "everything", *WAYS, "pool", flags=flags, env=CONTEXT)
    findings = shop.findings()
    [trace] = findings["traces"]
    [device] = trace["devices"]
    cells, pages = 10 * (MIB + 4096), 10 * (MIB - 4096)
    expected = {
        "process_bytes": (304 + 5 * 4 + 20) * MIB,
        "buffers_bytes": 5 * 4 * MIB + cells,
        "page_waste_bytes": pages,
        "contexts_and_modules_bytes": 304 * MIB,
        "unexplained_bytes": 0,
    }
    if flags:
        # The cache asks the driver for whole pages.
        del expected["buffers_bytes"], expected["page_waste_bytes"]
    assert {name: device["totals"][name] for name in expected} == expected
    assert device["peak_waste_with_pages_bytes"] == pages
    assert trace["pinned"]["unfreed_bytes"] == 8 * MIB
    assert [(it["at"]["line"], it["at_end_bytes"]) for it in findings["driver_lines"]] == [
        (line("starts CUDA"), 300 * MIB),
        (line("module"), 4 * MIB),
    ]
    calls = {name: figures["allocations"] for name, figures in trace["sources"].items()}
    assert (calls["cudaMallocPitch"], calls["cudaMalloc"], calls["cudaHostRegister"]) == (1, 10, 1)


def test_a_failure_names_the_process_that_has_the_memory(shop, program):
    output = shop.trace(program, "crowded", env={"GPUMEM_SIM_MEMORY": "256M"})
    child = int(output.split()[-1])
    findings = shop.findings()
    [failure] = [it for trace in findings["traces"] for it in trace["out_of_memory"]]
    assert failure["other_processes"] == [
        {"pid": child, "name": "accounts", "bytes": 200 * MIB, "is_same_job": False}
    ]
    assert findings["growth"] == "unknown"
    text = " ".join(shop.report().stdout.split())
    assert text.startswith("Verdict The job ran out of memory on a device that other processes")
    assert f"accounts (pid {child}) had 200 MiB" in text
    assert f"accounts.c:{line('crowded out')} in crowd_out" in text and " in main" in text


def test_a_context_that_does_not_fit_names_the_process_that_has_the_memory(shop, program):
    env = {"GPUMEM_SIM_MEMORY": "256M", "GPUMEM_SIM_CONTEXT": "40M"}
    shop.trace(program, "crowded", env=env)
    assert ") had 240 MiB" in " ".join(shop.report().stdout.split())


def test_a_failure_to_pin_is_not_the_devices(shop, program):
    shop.trace(program, "too-much")
    assert "of pinned host memory failed" in shop.report().stdout


@pytest.mark.parametrize(
    ("scenario", "growth", "mark"),
    [
        ("steps", "found", "leaks in a step"),
        ("contexts", "found", "array"),
        ("handles", "unknown", None),
        ("mappings", "found", "maps"),
        ("unlaunched", "none", None),
    ],
)
def test_growth_is_neither_missed_nor_made_up(shop, program, scenario, growth, mark):
    shop.trace(program, scenario, env=CONTEXT)
    findings = shop.findings()
    growing = [it["at"]["line"] for it in findings["lines"] if it["growing_bytes"]]
    assert (findings["growth"], growing) == (growth, [line(mark)] if mark else [])


def test_memory_that_is_mapped_many_times_counts_once(shop, program):
    shop.trace(program, "aliases", env=CONTEXT)
    findings = shop.findings()
    assert (findings["growth"], findings["notes"]) == ("none", [])
    [trace] = findings["traces"]
    [device] = trace["devices"]
    assert (device["peak_in_use_bytes"], device["totals"]["unexplained_bytes"]) == (12 * MIB, 0)
    # The first two mappings have gone, and the others still hold the memory.
    assert (trace["leaked_bytes"], trace["unmatched_frees"]) == (4 * MIB, 0)
    calls = trace["sources"]["cuMemMap"]
    assert (calls["allocations"], calls["frees"]) == (40, 2)


def test_a_wrappers_callers_are_shown(shop, program):
    def lines(*options):
        findings = shop.findings(*options)
        return [it["at"]["line"] for it in findings["lines"]], findings["notes"]

    shop.trace(program, "wrappers")
    first = line("first caller")
    assert lines() == ([first, first + 1, first + 2, line("vector")], [])
    assert lines("--skip", "make_*")[0] == [first, first + 1, first + 2, line("makes a vector")]
    assert lines("--keep-wrappers") == ([line("innermost")], [])
    assert lines("--skip", "get_buffer,mispelt")[1] == [
        "--skip mispelt matches no function in the traces' stacks."
    ]


def test_a_package_is_not_the_users_code_wherever_pip_has_put_it(shop):
    packages = shop.folder / "vendored"
    (packages / "framework-1.0.dist-info").mkdir(parents=True)
    (packages / "framework-1.0.dist-info" / "RECORD").write_text("framework.py,sha256=x,1\n")
    shutil.copy(SOURCES / "framework.py", packages)
    shutil.copy(SOURCES / "script.py", shop.folder)
    shop.trace(sys.executable, "script.py", "x", env={"PYTHONPATH": packages})
    leak = shop.findings("--keep-wrappers")["lines"][0]
    assert leak["at"]["line"] == line_of("leaks", "script.py")
