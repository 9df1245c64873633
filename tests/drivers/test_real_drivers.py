"""gpumem recognises, patches and proves every target in NVIDIA's own libraries, with no GPU.

MORE_DRIVERS and MORE_ARM64_DRIVERS may name other folders that hold a libcuda.so.1.
"""

import os
import platform
import re
import sys
from pathlib import Path

import pytest
from support import BUILD, ROOT, STRICT, compiler, run

SOURCE = Path(__file__).with_name("load.c")
# These have the shapes A, B and C.
DRIVERS = ["debian-amd64", "590", "595", *os.environ.get("MORE_DRIVERS", "").split()]
ARM64_DRIVERS = ["debian-arm64", *os.environ.get("MORE_ARM64_DRIVERS", "").split()]
SETTINGS = {"GPUMEM_LOG": "debug", "CUDA_VISIBLE_DEVICES": ""}
TABLE = (ROOT / "src" / "interpose" / "table.rs").read_text()

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    program = tmp_path_factory.mktemp("load") / "load"
    run(compiler("c"), *STRICT, SOURCE, "-pthread", "-ldl", "-o", program)
    return program


def assert_every_target_is_hooked(log, folder):
    exported = set(run("readelf", "--dyn-syms", "--wide", folder / "libcuda.so.1").split())
    targets = len(exported & set(re.findall(r"\bcu[A-Z]\w+", TABLE)))
    assert targets >= 90
    assert f"hooked {targets} of the {targets} targets" in log
    assert "info: intercepting the driver's entry points" in log
    assert "warning" not in log


@pytest.mark.parametrize("driver", DRIVERS)
def test_every_target_is_hooked(driver, driver_folder, load):
    folder = driver_folder(driver)
    log = run(load, BUILD / "libgpumem.so.1", env=SETTINGS | {"LD_LIBRARY_PATH": folder})
    assert_every_target_is_hooked(log, folder)


@pytest.mark.parametrize("far_jump", ["n", "y"])
@pytest.mark.parametrize("first", ["ucx", "gpumem"])
@pytest.mark.parametrize("driver", DRIVERS)
def test_ucx_and_gpumem_both_see_a_free(driver, first, far_jump, driver_folder, tool, load):
    folder = driver_folder(driver)
    ucx = tool("openmpi") / "lib"
    folders = [folder, tool("cuda13") / "lib", ucx, ucx / "ucx"]
    env = SETTINGS | {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders)),
        "UCX_MEM_BISTRO_FORCE_FAR_JUMP": far_jump,
    }
    steps = ["ucx", BUILD / "libgpumem.so.1"]
    log = run(load, *(steps if first == "ucx" else reversed(steps)), env=env)
    assert_every_target_is_hooked(log, folder)
    assert "UCX saw 1 frees" in log
    if first == "gpumem":
        assert re.search(r'libucm_cuda\S* patched "cuMemFree_v2", and calls still arrive', log)


@pytest.mark.parametrize("page_size", [4096, 65536])
@pytest.mark.parametrize("driver", ARM64_DRIVERS)
def test_every_target_is_hooked_on_arm64(driver, page_size, driver_folder, aarch64_build, tmp_path):
    folder, program, root = driver_folder(driver), tmp_path / "load", tmp_path / "root"
    run("aarch64-linux-gnu-gcc", *STRICT, SOURCE, "-pthread", "-ldl", "-o", program)
    make_root = ROOT / "scripts" / "aarch64" / "sysroot.py"
    run(sys.executable, make_root, root, "/usr/aarch64-linux-gnu/lib")
    env = SETTINGS | {"QEMU_LD_PREFIX": root, "QEMU_PAGESIZE": page_size}
    qemu = ["qemu-aarch64", "-E", f"LD_LIBRARY_PATH={folder}"]
    log = run(*qemu, program, aarch64_build / "libgpumem.so.1", env=env)
    assert_every_target_is_hooked(log, folder)
