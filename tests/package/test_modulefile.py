"""The installed modulefile, under Environment Modules, and under Lmod if LMOD_CMD names it."""

import os
import shutil

import pytest
from support import DEMO, ROOT, attempt, compiler, pkg_config, run, search_path, tool

SET_BY_RUN = "LD_PRELOAD ASAN_OPTIONS GPUMEM_MALLOC_CACHE"
SEARCH_PATHS = "PATH LD_LIBRARY_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH"
SYSTEMS = ["modulecmd", *filter(None, [os.environ.get("LMOD_CMD")])]


@pytest.fixture(params=SYSTEMS, ids=os.path.basename)
def shell(request, prefix, tmp_path):
    """Gives a function that runs a script in a shell that has the `module` command."""
    command = tool(request.param)
    start = f'set -e; module() {{ code=$("{command}" bash "$@"); eval "$code"; }}\n'
    # Lmod drops repeated entries.
    path = search_path(*dict.fromkeys(os.get_exec_path()))

    def run_script(script, modules=prefix / "share" / "modulefiles", how=run, **env):
        env |= {"MODULEPATH": modules, "HOME": tmp_path, "PATH": path}
        variables = [f"{name}={value}" for name, value in env.items()]
        return how("env", "-i", *variables, "bash", "-c", start + script, cwd=tmp_path)

    return run_script


@pytest.fixture
def modulefile(prefix):
    (path,) = (prefix / "share" / "modulefiles" / "gpumem").iterdir()
    return path


@pytest.fixture
def site_modules(tmp_path):
    """A site's own tree of modules, with an empty folder for gpumem."""
    (tmp_path / "site" / "gpumem").mkdir(parents=True)
    return tmp_path / "site"


def test_the_module_has_the_version_of_the_library(modulefile, lib_dir):
    assert [modulefile.name] == pkg_config(lib_dir, "--modversion")


@pytest.mark.parametrize(
    "env",
    [{}, {"LD_PRELOAD": "libm.so.6", "ASAN_OPTIONS": "help=0", "GPUMEM_MALLOC_CACHE": "on"}],
    ids=["empty", "already-set"],
)
def test_loading_sets_what_gpumem_run_sets(shell, prefix, env):
    by_run = shell(f"'{prefix}/bin/gpumem' run printenv {SET_BY_RUN}", **env)
    by_module = shell(f"module load gpumem; printenv {SET_BY_RUN}", **env)
    assert by_module.split() == [value.rstrip(":") for value in by_run.split()]


@pytest.mark.parametrize("env", [{}, {"LD_PRELOAD": "libm.so.6", "GPUMEM_MALLOC_CACHE": "on"}])
def test_unloading_restores_the_environment(shell, env):
    show = f"printenv {SET_BY_RUN} {SEARCH_PATHS} || true"
    assert shell(f"module load gpumem; module unload gpumem; {show}", **env) == shell(show, **env)


def test_gpumem_run_adds_no_second_copy(shell):
    script = "module load gpumem; printenv LD_PRELOAD; gpumem run printenv LD_PRELOAD"
    by_module, by_both = shell(script).split()
    assert by_both == by_module


def test_a_program_builds_and_runs(shell):
    output = shell(
        f"module load gpumem; {compiler('c')} '{DEMO}' $(pkg-config --cflags --libs gpumem) -ldl\n"
        "gpumem run --sim ./a.out"
    )
    assert output.count("every byte is right") == 2


@pytest.mark.parametrize(
    ("start", "is_intercepted", "is_cached"),
    [
        ("", True, False),
        ("GPUMEM_MALLOC_CACHE=on", True, True),
        ("gpumem run --cache", True, True),
        ("GPUMEM_MALLOC_CACHE=on env -u LD_PRELOAD", False, False),
    ],
)
def test_an_unmodified_program(shell, sim_dir, tmp_path, start, is_intercepted, is_cached):
    (tmp_path / "pairs.c").write_text(
        "int cudaMalloc(void **, unsigned long), cudaFree(void *);\n"
        "int main(void) {\n"
        "    void *block;\n"
        "    for (int i = 0; i < 4; i++)\n"
        "        if (cudaMalloc(&block, 4 << 20) || cudaFree(block)) return 1;\n"
        "}\n"
    )
    run(compiler("c"), "pairs.c", f"-L{sim_dir}", "-lcudart", "-o", "pairs", cwd=tmp_path)
    env = {"LD_LIBRARY_PATH": sim_dir, "GPUMEM_LOG": "info", "CCCL_ALLOC_DEBUG": "1"}
    output = shell(f"module load gpumem; {start} ./pairs", **env)
    assert ("intercepting the driver's entry points" in output) == is_intercepted
    assert ("cudaMalloc cache: hit" in output) == is_cached


def test_a_link_to_the_modulefile_finds_the_installation(shell, prefix, modulefile, site_modules):
    (site_modules / "gpumem" / modulefile.name).symlink_to(modulefile)
    found = shell("module load gpumem; command -v gpumem", site_modules)
    assert found.strip() == f"{prefix}/bin/gpumem"


def test_a_copy_of_the_modulefile_uses_the_configured_prefix(shell, prefix, site_modules, tmp_path):
    configured = tmp_path / "configured"
    run("meson", "setup", tmp_path / "build", ROOT, f"--prefix={configured}", "--libdir=lib")
    (modulefile,) = (tmp_path / "build" / "packaging" / "modules").iterdir()
    shutil.copy(modulefile, site_modules / "gpumem")

    refusal = shell("module load gpumem", site_modules, attempt)
    assert refusal.returncode != 0
    assert "gpumem is not installed in" in " ".join(refusal.stdout.split())

    configured.symlink_to(prefix)
    found = shell("module load gpumem; command -v gpumem", site_modules)
    assert found.strip() == f"{configured}/bin/gpumem"


def test_a_prefix_with_a_space(shell, prefix, modulefile, site_modules, tmp_path):
    moved = shutil.copytree(prefix, tmp_path / "my tools", symlinks=True)
    (site_modules / "gpumem" / modulefile.name).symlink_to(moved / modulefile.relative_to(prefix))
    maps = shell("module load gpumem; cat /proc/self/maps", site_modules)
    assert f"{moved}/lib/libgpumem-preload.so" in maps
    assert f"{moved}/lib/libgpumem.so.1" in maps
