"""The way into Triton, with a package of the same shape standing in for it."""

import importlib
import os
import sys

import gpumem
import pytest
from gpumem import gsan_allocator
from places import BUILD, ROOT, run

ALLOCATOR = "triton.experimental.gsan._allocator"


def write_triton(folder, version):
    gsan = folder / "triton" / "experimental" / "gsan"
    gsan.mkdir(parents=True)
    (folder / "triton" / "__init__.py").write_text(f"__version__ = {version!r}\n")
    (gsan / "__init__.py").write_text("from . import _allocator\n")
    (gsan / "_allocator.py").write_text(
        "import functools\n_load_gsan_module = functools.lru_cache()(lambda: 'own')\n"
    )
    sys.path.insert(0, str(folder))


@pytest.mark.parametrize(("version", "reserve"), [("3.8.0", 1 << 40), ("3.9.0+git1", 1 << 41)])
def test_one_call(tmp_path, version, reserve):
    write_triton(tmp_path, version)
    gpumem.use_in_triton()
    gpumem.use_in_triton()
    module = sys.modules[ALLOCATOR]._load_gsan_module()
    assert module.get_reserve_size() == reserve
    assert os.path.samefile(module.__file__, BUILD / "libgpumem.so.1")


@pytest.mark.parametrize("version", ["3.6.0", "3.10.0"])
def test_an_unknown_version_is_refused_by_name(tmp_path, version):
    write_triton(tmp_path, version)
    with pytest.raises(RuntimeError, match=f"Triton {version} is unknown"):
        gpumem.use_in_triton()
    assert importlib.import_module(ALLOCATOR)._load_gsan_module() == "own"


def test_a_late_call_is_refused(tmp_path):
    write_triton(tmp_path, "3.8.0")
    importlib.import_module(ALLOCATOR)._load_gsan_module()
    with pytest.raises(RuntimeError, match="already using its own"):
        gpumem.use_in_triton()


def test_the_module_alone_follows_an_imported_gsan(tmp_path):
    write_triton(tmp_path, "3.9.0")
    importlib.import_module(ALLOCATOR)
    assert gsan_allocator.get_reserve_size() == 1 << 41


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("1", "gsan_allocator"),
        ("On", "gsan_allocator"),
        ("'on'", "gsan_allocator"),
        ("0", "own"),
        ("", "own"),
        ("2", "on or off"),
    ],
)
def test_the_setting(tmp_path, value, expected):
    write_triton(tmp_path, "3.9.0")
    os.environ["GPUMEM_TRITON"] = value
    code = (
        f"import site, sys; site.addsitedir({str(ROOT / 'python')!r});"
        f"assert 'triton' not in sys.modules; import {ALLOCATOR} as a; print(a._load_gsan_module())"
    )
    assert expected in run(sys.executable, "-c", code, cwd=tmp_path)
