"""The report names who holds the memory, what grows, what ran out and what it could not see."""

import json
import os
import re
import shutil
import sys

import pytest
from support import BUILD, run, search_path
from tracing import SOURCES, Workshop, line_of

MIB = 1 << 20
LEAKED = 40 * (3 * MIB + 1)
PYTHONS = os.environ.get("GPUMEM_TEST_PYTHONS", sys.executable).split()


@pytest.fixture
def shop(prefix, tmp_path):
    return Workshop(prefix, tmp_path)


def by_line(findings):
    return {line["at"]["line"]: line for line in findings["lines"]}


@pytest.mark.parametrize(
    ("runtime", "cache"), [("-lcudart", []), ("-lcudart", ["--cache"]), ("-lcudart_static", [])]
)
def test_the_leaking_line_of_optimised_code_is_named(shop, runtime, cache):
    shop.trace(shop.build(runtime=runtime), "leak", flags=cache)
    findings = shop.findings()
    leak, weights, scratch = findings["lines"]
    assert (leak["at"]["file"], leak["at"]["function"]) == (str(SOURCES / "sites.c"), "inlined")
    assert [frame["line"] for frame in leak["stack"]["frames"][:2]] == [
        line_of("leaks"),
        line_of("calls the leak"),
    ]
    assert (leak["at_end_bytes"], leak["growing_bytes"], leak["library"]) == (
        LEAKED,
        LEAKED,
        "the program",
    )
    assert (weights["at"]["line"], weights["at_end_bytes"]) == (line_of("weights"), 30 * MIB)
    assert (scratch["at_peak_bytes"], scratch["at_end_bytes"]) == (8 * MIB, 0)
    assert weights["growing_bytes"] == scratch["growing_bytes"] == 0
    result = shop.report("--fail-on-growth")
    assert result.returncode == 3
    assert result.stdout.startswith("Verdict\n  Memory keeps growing")
    assert f"memory keeps growing at sites.c:{line_of('leaks')}" in result.stdout


def test_memory_that_is_allocated_once_is_no_growth(shop):
    shop.trace(shop.build(), "healthy")
    findings = shop.findings()
    assert (findings["growth"], findings["incomplete"], findings["notes"]) == ("none", [], [])
    assert findings["traces"][0]["leaked_bytes"] == 30 * MIB
    result = shop.report("--fail-on-growth")
    assert result.returncode == 0
    assert "leak" not in result.stdout.lower()


def test_ranks_are_merged_and_the_one_that_differs_is_shown(shop):
    program = shop.build()
    for rank, scenario in enumerate(["healthy", "leak", "healthy"]):
        shop.trace(program, scenario, env={"PMI_RANK": rank})
    lines = by_line(shop.findings())
    assert [process["rank"] for process in lines[line_of("leaks")]["differing"]] == [1]
    weights = lines[line_of("weights")]
    assert (weights["at_end_bytes"], weights["differing"]) == (90 * MIB, [])
    assert "growing; rank 1: 120 MiB (others 0 B)" in shop.report().stdout


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_a_changed_binary_is_noticed_and_the_one_that_ran_can_be_given(shop, build_id):
    program = shop.build(f"-Wl,--build-id={build_id}")
    shop.trace(program, "leak")
    (shop.folder / "kept").mkdir()
    shutil.copy2(program, shop.folder / "kept")
    shop.build(f"-Wl,--build-id={build_id}", "-O0")
    findings = shop.findings()
    assert "sites has changed since the trace was written" in findings["notes"][0]
    assert all(line["at"]["line"] is line["at"]["function"] is None for line in findings["lines"])
    program.unlink()
    assert "not found (sites)" in shop.findings()["notes"][0]
    findings = shop.findings("--binaries", "kept")
    assert (findings["lines"][0]["at"]["line"], findings["notes"]) == (line_of("leaks"), [])


def test_a_stripped_program_is_named_by_offset_until_its_debug_file_is_found(shop):
    program = shop.build("-Wl,--build-id")
    run("objcopy", "--only-keep-debug", program, shop.folder / "lines")
    run("strip", program)
    shop.trace(program, "leak")
    at = shop.findings()["lines"][0]["at"]
    assert (at["binary"], at["function"], at["line"]) == ("sites", None, None)
    assert f"sites+{at['offset']:#x}" in shop.report().stdout
    place = run("addr2line", "-e", shop.folder / "lines", hex(at["offset"] - 1))
    assert f"sites.c:{line_of('leaks')}" in place
    (shop.folder / "lines").rename(shop.folder / "sites.debug")
    assert shop.findings()["lines"][0]["at"]["line"] == line_of("leaks")


def test_each_library_gets_its_own_memory_though_they_share_an_address(shop):
    def plugin(name, mib, *flags):
        return shop.build(
            "-shared", "-fPIC", f"-DSIZE={mib * MIB}", *flags, name=name, source="plugin.c"
        )

    plugins = [plugin("libnccl.so.2", 7), plugin("libown.so", 5), plugin("libclosed.so", 3, "-s")]
    shop.trace(shop.build(), "plugins", *plugins)
    findings = shop.findings()
    assert [(it["library"], it["at_end_bytes"], it["at"]["line"]) for it in findings["lines"]] == [
        ("NCCL", 7 * MIB, line_of("calls the plugin")),
        ("libown.so", 5 * MIB, line_of("in the plugin", "plugin.c")),
        ("libclosed.so", 3 * MIB, line_of("calls the plugin")),
    ]
    assert [it["library"] for it in findings["libraries"]] == ["NCCL", "libown.so", "libclosed.so"]


@pytest.mark.parametrize("scenario", ["deep", "coroutine"])
def test_unusual_stacks_keep_their_innermost_calls(shop, scenario):
    shop.trace(shop.build(), scenario)
    [line] = shop.findings()["lines"]
    assert (line["at"]["line"], line["stack"]["is_cut"]) == (line_of("deep"), scenario == "deep")


def test_every_allocator_gives_its_line_and_the_size_asked_for(shop):
    shop.trace(shop.build(), "nccl")
    assert [(it["at"]["line"], it["at_end_bytes"]) for it in shop.findings()["lines"]] == [
        (line_of("nccl"), MIB + 1),
        (line_of("pool"), 1000),
        (line_of("managed"), 100),
    ]


def test_a_constructor_may_wait_for_a_thread_that_allocates(shop):
    plugin = shop.build("-shared", "-fPIC", "-DCALLS_BACK", name="libown.so", source="plugin.c")
    shop.trace(shop.build("-rdynamic"), "constructor", plugin)
    [line] = shop.findings()["lines"]
    assert (line["at"]["line"], line["at_end_bytes"]) == (line_of("deep"), 2 * MIB)


def test_a_child_that_is_forked_while_stacks_are_taken_can_load_a_library(shop):
    plugin = shop.build("-shared", "-fPIC", "-DSIZE=1", name="libown.so", source="plugin.c")
    shop.trace(shop.build(), "forks", plugin, flags=["--cache"])


@pytest.mark.skipif("debug" in BUILD.name, reason="takes a minute in a debug build")
def test_beyond_the_limit_on_stacks_there_is_no_all_clear(shop):
    shop.trace(shop.build(), "many", 16, flags=["--cache"])
    findings = shop.findings()
    assert findings["growth"] == "unknown"
    assert "limit on stacks" in findings["notes"][0]
    assert (findings["lines"][0]["at"], findings["lines"][0]["at_end_bytes"]) == (None, MIB)


@pytest.mark.parametrize("python", PYTHONS)
def test_a_python_process_gives_the_users_line(shop, python):
    packages = shop.folder / "site-packages"
    packages.mkdir()
    shutil.copy(SOURCES / "framework.py", packages)
    shutil.copy(SOURCES / "script.py", shop.folder)
    shop.trace(python, "script.py", "数🙂", env={"PYTHONPATH": packages})
    leak, *others = shop.findings()["lines"]
    assert (leak["at"]["line"], leak["growing_bytes"]) == (line_of("leaks", "script.py"), 60 * MIB)
    functions = [frame["function"] for frame in leak["stack"]["frames"]]
    assert functions == ["allocate", "größe", "main", "<module>"]
    assert [(it["at"]["file"], it["at"]["line"]) for it in others[:3]] == [
        (f"cell-{cell}-数🙂", 1) for cell in range(3)
    ]
    assert others[3]["at"]["line"] == line_of("in a thread", "script.py")


def test_running_out_of_memory_is_an_event(shop):
    shop.trace(shop.build(), "fill", flags=["--cache"], env={"GPUMEM_SIM_MEMORY": "256M"})
    findings = shop.findings("--perfetto", "export")
    first, last = findings["traces"][0]["out_of_memory"]
    assert (first["at"]["line"], first["requested_bytes"]) == (line_of("too large"), 1024 * MIB)
    assert (first["cached_bytes"], first["allocated_later"]) == (8 * MIB, True)
    assert (last["at"]["line"], last["requested_bytes"]) == (line_of("fills"), 40 * MIB)
    assert (last["capacity_bytes"], last["in_use_bytes"]) == (256 * MIB, 240 * MIB)
    assert (last["free_bytes"], last["allocated_later"]) == (16 * MIB, False)
    assert findings["lines"][0]["growing_bytes"] == 240 * MIB
    assert f"a request for 40 MiB failed at sites.c:{line_of('fills')}" in shop.report().stdout
    assert (shop.folder / "export").read_text().count('"out of memory"') == 2


def test_a_failure_says_what_peers_still_map(shop):
    shop.trace(shop.build(), "shared", env={"GPUMEM_SIM_MEMORY": "256M"})
    [failure] = [it for trace in shop.findings()["traces"] for it in trace["out_of_memory"]]
    assert (failure["held_by_peers_bytes"], failure["in_use_bytes"]) == (100 * MIB, 0)


def test_the_drivers_frees_are_timed(shop):
    shop.trace(shop.build(), "healthy")
    shop.report("--perfetto", "export")
    events = json.loads((shop.folder / "export").read_text())["traceEvents"]
    assert [event["dur"] > 0 for event in events if event["name"] == "free"] == [True] * 40


def check_incomplete(shop, cause, why):
    findings = shop.findings("--html", "page", "--perfetto", "export")
    assert all(
        [gap["cause"] for gap in trace["incomplete"]] == [cause] for trace in findings["traces"]
    )
    assert next(iter(findings)) == "incomplete"
    assert why in findings["incomplete"][0]
    result = shop.report("--fail-on-growth")
    assert (result.returncode, result.stdout.split()[0]) == (4, "Incomplete:")
    assert "race the job again" in findings["incomplete"][0]
    assert findings["verdict"]["incomplete"]
    assert not re.search(r"Peak (in use|rounding waste) +0 B|Time saved +0", result.stdout)
    page = (shop.folder / "page").read_text()
    assert page.index("is incomplete") < page.index(" event")
    assert why in (shop.folder / "export").read_text()
    return findings["traces"]


@pytest.mark.parametrize("runtime", ["-lcudart", "-lcudart_static"])
@pytest.mark.parametrize(
    ("env", "why"),
    [
        ({"GPUMEM_INTERCEPT": "off"}, "GPUMEM_INTERCEPT is off"),
        ({"GPUMEM_SIM_STUBS": "unknown"}, "was off"),
    ],
)
def test_without_the_interception_an_empty_trace_says_so(shop, runtime, env, why):
    shop.trace(shop.build(runtime=runtime), "leak", env=env)
    [trace] = check_incomplete(shop, "off", why)
    assert trace["leaked_bytes"] == 0 and (trace["events"] == 0 or runtime == "-lcudart")


def test_a_child_that_is_forked_before_cuda_leaves_its_parents_incomplete_trace(shop):
    shop.trace(
        shop.build("-Wl,--no-as-needed", f"{shop.sim}/libcuda.so.1"),
        "fork",
        env={"GPUMEM_INTERCEPT": "off"},
    )
    traces = check_incomplete(shop, "off", "GPUMEM_INTERCEPT is off")
    assert [(trace["events"], trace["ending"]) for trace in traces] == [(1, "exited")] * 2


def test_a_late_start_is_said(shop, lib_dir):
    env = {"LD_LIBRARY_PATH": search_path(shop.sim, lib_dir), "GPUMEM_TRACE": shop.folder}
    run(shop.build(), "late", env=env)
    check_incomplete(shop, "late", "CUDA was in use before gpumem")


@pytest.mark.parametrize("name", [[], ["cuMemAlloc_v2"], ["cuMemFree_v2"]])
def test_a_lost_interception_is_said_even_if_no_call_came_to_notice_it(shop, name):
    shop.trace(shop.build(), "displaced", *name)
    check_incomplete(shop, "lost", "patched")


def test_a_process_that_never_loads_the_driver_leaves_no_trace(shop):
    shop.trace("true", env={"GPUMEM_INTERCEPT": "off"})
    assert list(shop.folder.iterdir()) == []
