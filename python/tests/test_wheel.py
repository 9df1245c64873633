"""The package, installed outside the checkout, from the wheel and from a git URL."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from places import BUILD, DEMO, ROOT, run

#: Nothing from the checkout, and no compiler.
BARE = {"PATH": "/nonexistent"}
TOOLS = Path(os.environ["TOOLS_DIR"])
OPEN_MPI = BUILD.with_name(f"{BUILD.name}-openmpi")


def install(folder, *arguments, **settings):
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv" / "bin" / "python"
    ignored = ("PYTHONPATH", "LD_LIBRARY_PATH", "CARGO_TARGET_DIR", "MAKEFLAGS")
    env = {name: value for name, value in os.environ.items() if name not in ignored}
    run(sys.executable, "-m", "pip", "--python", python, "install", *arguments, env=env | settings)
    return python


def build_wheel(architecture, folder):
    run("scripts/wheel.sh", architecture, folder, cwd=ROOT)
    (wheel,) = folder.glob(f"gpumem-*-py3-none-manylinux_2_28_{architecture}.whl")
    verdict = " ".join(run("auditwheel", "show", wheel).split())
    assert f'consistent with the following platform tag: "manylinux_2_28_{architecture}"' in verdict
    return wheel


def glibc_root(architecture):
    return TOOLS / f"glibc-{architecture}" / f"{architecture}-conda-linux-gnu" / "sysroot"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    if not shutil.which("micromamba"):
        no_skip = os.environ.get("GPUMEM_TEST_NO_SKIP") == "1"
        (pytest.fail if no_skip else pytest.skip)("needs micromamba")
    return build_wheel(platform.machine(), tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def python(wheel):
    return install(wheel.parent, "--no-index", wheel)


@pytest.fixture(scope="module")
def python_from_git(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    # The test of the meson subproject has built the same dependencies there.
    settings = {"BUILDTYPE": "debug", "CARGO_TARGET_DIR": str(ROOT / "target" / "from-git")}
    return install(tmp_path_factory.mktemp("git"), f"git+file://{ROOT}", **settings)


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


def test_demo_from_a_git_url(python_from_git, tmp_path):
    check_demo(python_from_git, tmp_path)


@pytest.mark.skipif(not OPEN_MPI.exists(), reason="needs `make test-openmpi` to have run")
def test_mpiexec_runs_the_installed_command(python, python_from_git):
    for installed in (python, python_from_git):
        env = os.environ | {"PATH": f"{installed.parent}:{os.environ['PATH']}"}
        env["LD_LIBRARY_PATH"] = show(installed, "gpumem.simulator_dir()")
        del env["PYTHONPATH"]
        runner = ROOT / "tests" / "mpi" / "run.py"
        output = run(sys.executable, runner, "--openmpi", OPEN_MPI, "--sim", "pool", env=env)
        assert output.count("gpumem run --cache -- programs/stream-ordered") == 5


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_demo_on_glibc_2_28_and_python_3_9(wheel, tmp_path):
    run("scripts/setup.sh", TOOLS, "old-python", cwd=ROOT)
    zipfile.ZipFile(wheel).extractall(tmp_path)
    command = tmp_path / "gpumem" / "prefix" / "bin" / "gpumem"
    command.chmod(0o755)
    old, glibc = TOOLS / "old-python" / "bin" / "python3", glibc_root("x86_64") / "lib64"
    # Every program that starts after this mount has the old loader.
    script = 'mount --bind "$0" /lib64 && LD_LIBRARY_PATH="$0:$1" exec "${@:2}"'
    inside = ["unshare", "--map-root-user", "--mount", "bash", "-c", script]
    inside += [glibc, TOOLS / "old-python" / "lib", command, "run", "--sim", "--cache", "--", old]
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path), "GPUMEM_LOG": "info"}
    version = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    assert run(*inside, "-c", version, env=env) == "glibc 2.28\n"
    output = run(*inside, DEMO, env=env, cwd=tmp_path)
    assert output.count("every byte is right") == 2
    assert "intercepting the driver" in output and "warning" not in output


@pytest.mark.skipif(not os.environ.get("WHEEL_FOR_AARCH64"), reason="`make test-wheel-aarch64`")
def test_demo_from_the_aarch64_wheel_under_qemu(tmp_path):
    zipfile.ZipFile(build_wheel("aarch64", tmp_path)).extractall(tmp_path)
    prefix, demo = tmp_path / "gpumem" / "prefix", tmp_path / "demo"
    compile_demo = [ROOT / "examples" / "demo" / "demo.c", f"-I{prefix}/include", f"-L{prefix}/lib"]
    run(TOOLS / "glibc-aarch64" / "cc", *compile_demo, "-lgpumem", "-ldl", "-o", demo)
    root = glibc_root("aarch64")
    # The cross compiler's own libgcc_s needs a newer glibc.
    older = tmp_path / "libgcc"
    create = ["micromamba", "create", "--yes", "--channel=conda-forge", "--platform=linux-aarch64"]
    run(*create, "--no-deps", "--prefix", older, "libgcc")
    found = f"LD_LIBRARY_PATH={prefix}/lib:{prefix}/lib/gpumem/sim:{root}/lib64:{older}/lib"
    assert "The demo passed" in run("qemu-aarch64", "-L", root, "-E", found, demo)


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


def test_the_command_passes_on_the_launchers_signal_settings(python):
    command = [python.with_name("gpumem"), "run", "--", "/bin/sh", "-c", "kill -PIPE $$"]
    assert subprocess.run(command, env=BARE).returncode in (-signal.SIGPIPE, 128 + signal.SIGPIPE)
    assert subprocess.run(command, env=BARE, restore_signals=False).returncode == 0


def test_the_command_does_not_pass_on_pythons_locale(python):
    command = [python.with_name("gpumem"), "run", "--", "/usr/bin/env"]
    seen = run(*command, env={"LANG": "C", "KEPT": "a=b"})
    assert "KEPT=a=b" in seen and "LC_CTYPE" not in seen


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
