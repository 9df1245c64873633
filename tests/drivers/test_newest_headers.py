"""Each function of the newest cuda.h that could map, free, expose or capture memory is classed."""

import re
from pathlib import Path

import pytest
from support import ROOT, compiler, run

TELLING_NAME = re.compile(
    "Mem|Alloc|Free|Map|Unmap|Ipc|Capture|Recapture|Bind|Export|Import|Peer|Share"
    "|Checkpoint|Endpoint|Multicast|Unload|Ctx(Create|Destroy|From)|PrimaryCtxRe"
)
TELLING_PARAMETER = re.compile(r"CUdeviceptr|void\s*\*\s*\*|AllocationHandle")
COPIES = re.compile("Memcpy|Memset")


def names_in(path):
    return set(re.findall(r"\bcu[A-Z]\w+", re.sub("(#|//) .*", "", path.read_text())))


HANDLED = names_in(ROOT / "src" / "interpose" / "table.rs")
NEEDS_NO_HANDLER = names_in(Path(__file__).with_name("no-handler.txt"))


@pytest.fixture(scope="module")
def functions(tool):
    """Every exported name, with its parameters."""
    header = tool("cuda-newest") / "include" / "cuda.h"
    text = run(compiler("c"), "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL", header)
    public = run(compiler("c"), "-E", "-P", header)
    per_thread = run(compiler("c"), "-E", "-P", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM", header)
    return dict(re.findall(r"CUresult\s+(cu\w+)\s*\(([^;]*)\)\s*;", text + public + per_thread))


def unclassed(functions):
    def is_suspect(name, parameters):
        is_telling = TELLING_NAME.search(name) or TELLING_PARAMETER.search(parameters)
        return is_telling and not COPIES.search(name)

    # A reason to need no handler holds for each version of a function. A handler serves one.
    def is_classed(name):
        return name in HANDLED or name in NEEDS_NO_HANDLER or stem(name) in excused_stems

    def stem(name):
        return name.split("_")[0]

    handled_stems = set(map(stem, HANDLED))
    excused_stems = NEEDS_NO_HANDLER - handled_stems
    return sorted(
        name
        for name, parameters in functions.items()
        if (is_suspect(name, parameters) or stem(name) in handled_stems) and not is_classed(name)
    )


def test_every_function_that_could_touch_memory_is_classed(functions):
    assert len(functions) > 600
    assert unclassed(functions) == [], "add these to src/interpose/table.rs or to no-handler.txt"


def test_a_new_function_or_version_would_be_noticed():
    new = {"cuFabricLend": "CUdeviceptr dptr", "cuMemFree_v3": "", "cuStreamBeginCaptureToX": ""}
    assert unclassed(new | {"cuDeviceGetColour": "int *colour"}) == sorted(new)


def test_the_lists_name_real_functions_once(functions):
    stems = {name.split("_")[0] for name in functions}
    assert (HANDLED | NEEDS_NO_HANDLER) - set(functions) - stems == set()
    assert not HANDLED & NEEDS_NO_HANDLER
