"""The installed libraries export what is listed, declared and recorded, and nothing else."""

import re
import shutil

import abi_record
import pytest
import symbols_page
from c_headers import read_headers
from elf import exported_symbols, product_libraries
from export_lists import read_exports
from support import ROOT, run

SYSTEM_LIBRARY = re.compile(r"(libc|libm|libdl|librt|libpthread|libutil|libgcc_s|ld-linux.*)\.so")
INTERPOSED = ["cudaFree", "cuMemFree", "cuMemFree_v2", "ncclMemAlloc", "ncclMemFree"]
INTERPOSED += ["cuPointerGetAttribute"]


def needed(library):
    names = re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "--dynamic", library))
    return {name for name in names if not SYSTEM_LIBRARY.match(name)}


def test_core_exports_exactly_its_lists(lib_dir):
    listed = {e.name: e.node for path in ROOT.glob("abi/*.txt") for e in read_exports(path)}
    assert exported_symbols(lib_dir / "libgpumem.so.1") == listed
    assert set(exported_symbols(lib_dir / "libgpumem.a")) == set(listed)


def test_version_nodes(lib_dir):
    symbols = exported_symbols(lib_dir / "libgpumem.so.1")
    assert [symbols[name] for name in INTERPOSED] == [""] * len(INTERPOSED)
    for start, node in [("gpumem_", "GPUMEM_1"), ("MPL_gpu_", "GPUMEM_MPL_3.4")]:
        assert {symbols[name] for name in symbols if name.startswith(start)} == {node}


def test_soname_and_no_unloading(lib_dir):
    assert "soname: [libgpumem.so.1]" in run("readelf", "--dynamic", lib_dir / "libgpumem.so")
    for library in product_libraries(lib_dir):
        assert "NODELETE" in run("readelf", "--dynamic", library)


def test_no_library_needs_cuda(lib_dir):
    core, *others = product_libraries(lib_dir)
    assert needed(core) == set()
    for library in others:
        assert needed(library) == {core.name}


def test_every_declared_function_is_exported(prefix, lib_dir, sim_dir):
    libraries = [*product_libraries(lib_dir), sim_dir / "libcuda.so"]
    exported = {name for library in libraries for name in exported_symbols(library)}
    declared = {name for header in read_headers(prefix / "include") for name in header.functions}
    assert "ncclMemAlloc" in declared
    assert declared - exported == set()


def test_record_holds_and_is_complete(prefix, lib_dir):
    broken, unrecorded = abi_record.compare(abi_record.current_facts(lib_dir, prefix / "include"))
    assert broken == [], "an incompatible change"
    assert unrecorded == [], "run `make record`"


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("uint64_t live_blocks;", "uint64_t added; uint64_t live_blocks;", "live_blocks"),
        ("uint64_t live_bytes;", "double live_bytes;", "live_bytes"),
        ("} gpumem_pointer_info_t;", "int added; } gpumem_pointer_info_t;", "has size"),
        ("gpumem_trim(void)", "gpumem_trim(int device)", "gpumem_trim"),
        ("#define GPUMEM_SUCCESS 0", "#define GPUMEM_SUCCESS 99", "GPUMEM_SUCCESS"),
        ("} gpumem_stats_t;", "uint64_t added; } gpumem_stats_t;", None),
        ("const void *ptr", "const void *renamed", None),
    ],
)
def test_record_tells_incompatible_changes(prefix, lib_dir, tmp_path, old, new, breaks):
    include_dir = shutil.copytree(prefix / "include", tmp_path / "include")
    header = include_dir / "gpumem" / "gpumem.h"
    assert old in header.read_text()
    header.write_text(header.read_text().replace(old, new))
    broken, _ = abi_record.compare(abi_record.current_facts(lib_dir, include_dir))
    assert any(breaks in fact for fact in broken) if breaks else broken == []


def test_symbols_page_is_current(prefix, lib_dir):
    page = symbols_page.render(lib_dir, prefix / "include")
    assert symbols_page.PAGE.read_text() == page, "run `make record`"
