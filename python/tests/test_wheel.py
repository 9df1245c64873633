"""The package, installed outside the checkout, from the wheel and from a git URL."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from places import BUILD, DEMO, ROOT, run

#: Nothing from the checkout, and no compiler.
BARE = {"PATH": "/nonexistent"}


def install(folder, *arguments, **settings):
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv" / "bin" / "python"
    ignored = ("PYTHONPATH", "LD_LIBRARY_PATH", "CARGO_TARGET_DIR", "MAKEFLAGS")
    env = {name: value for name, value in os.environ.items() if name not in ignored}
    run(sys.executable, "-m", "pip", "--python", python, "install", *arguments, env=env | settings)
    return python


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    (wheel,) = folder.glob("gpumem-*-py3-none-linux_*.whl")
    return install(folder, "--no-index", wheel)


def show(python, expression, **settings):
    code = f"import gpumem, importlib.metadata as metadata; print({expression})"
    return run(python, "-c", code, env=BARE | settings, cwd="/").strip()


def check_demo(python, folder):
    demo = shutil.copy(DEMO, folder)
    command = python.with_name("gpumem")
    output = run(command, "run", "--sim", "--", python, demo, env=BARE, cwd=folder)
    assert output.count("every byte is right") == 2


def test_demo_from_the_wheel(python, tmp_path):
    check_demo(python, tmp_path)
    simulator = {"LD_LIBRARY_PATH": show(python, "gpumem.simulator_dir()")}
    assert "passed" in run(python, "demo.py", env=BARE | simulator, cwd=tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_demo_from_a_git_url(tmp_path):
    check_demo(install(tmp_path, f"git+file://{ROOT}", BUILDTYPE="debug"), tmp_path)


def test_the_wheel_is_typed_licensed_and_versioned(python):
    names = show(python, "*(file.name for file in metadata.files('gpumem'))").split()
    assert {"py.typed", "LICENSE-MIT", "LICENSE-APACHE", "libgpumem-preload.so"} <= set(names)
    assert show(python, "gpumem.version() == metadata.version('gpumem')") == "True"
    assert show(python, "metadata.requires('gpumem')") == "None"


def test_a_loaded_library_wins_over_the_wheels(python):
    mapped = "*{line.split()[-1] for line in open('/proc/self/maps') if 'libgpumem.so' in line}"
    question = f"gpumem.library_path().resolve(), {mapped}"
    ours = str((BUILD / "libgpumem.so.1").resolve())
    assert show(python, question, LD_PRELOAD=ours).split() == [ours, ours]
    bundled, only = show(python, question, LD_LIBRARY_PATH=str(BUILD)).split()
    assert bundled == only and "site-packages" in bundled


def test_the_setting_acts_as_python_starts(python):
    code = "import sys; print(type(sys.meta_path[0]).__name__, 'gpumem' in sys.modules)"
    assert run(python, "-c", code, env=BARE | {"GPUMEM_TRITON": "1"}) == "ImportHook True\n"
    assert run(python, "-c", code, env=BARE).endswith(" False\n")


def test_the_command_does_not_pass_on_pythons_signal_settings(python):
    command = [python.with_name("gpumem"), "run", "--", "/bin/sh", "-c", "kill -PIPE $$"]
    assert subprocess.run(command, env=BARE).returncode in (-signal.SIGPIPE, 128 + signal.SIGPIPE)


def test_c_builds_against_the_wheel(python, tmp_path):
    lib_dir = show(python, "gpumem.library_path().parent")
    found = os.environ | {"PKG_CONFIG_PATH": f"{lib_dir}/pkgconfig"}
    flags = run("pkg-config", "--cflags", "--libs", "gpumem", env=found).split()
    run("cc", ROOT / "examples" / "demo" / "demo.c", *flags, "-ldl", "-o", tmp_path / "demo")
    loadable = {"LD_LIBRARY_PATH": f"{lib_dir}:{lib_dir}/gpumem/sim"}
    assert "The demo passed" in run(tmp_path / "demo", env=loadable)


def test_a_trace_shows_gsan_memory_and_its_shadow(python, tmp_path):
    command, trace = python.with_name("gpumem"), tmp_path / "trace"
    code = "from gpumem.gsan_allocator import *; free(malloc(1, 0), 0); malloc(1, 0)"
    run(command, "run", "--sim", "--trace", trace, "--", python, "-c", code, env=BARE)
    (report,) = json.loads(run(command, "report", "--json", trace, env=BARE))["traces"]
    assert (report["leaked_bytes"], report["unmatched_frees"]) == (14 << 20, 0)
