"""`gpumem run` and `gpumem bench`, from an installation that has been moved."""

import shutil
import signal
import subprocess

import pytest
from support import BUILD, attempt, run


@pytest.fixture
def gpumem(prefix):
    return prefix / "bin" / "gpumem"


def preloads(folder):
    return f"{folder}/libgpumem-preload.so:{folder}/libgpumem.so.1"


def test_the_environment_is_added_to(gpumem, lib_dir, sim_dir):
    names = ["LD_PRELOAD", "LD_LIBRARY_PATH", "GPUMEM_MALLOC_CACHE"]
    env = {"LD_PRELOAD": "libm.so.6", "LD_LIBRARY_PATH": "/opt/x"}
    lines = run(gpumem, "run", "--sim", "--cache", "printenv", *names, env=env).splitlines()
    assert lines == [f"libm.so.6:{preloads(lib_dir)}", f"{sim_dir}:/opt/x", "on"]
    assert run(gpumem, "run", "printenv", "GPUMEM_MALLOC_CACHE") == "off\n"


def test_arguments_and_the_exit_status_pass_unchanged(gpumem):
    script = 'printf "%s|" "$@"; exit 42'
    result = attempt(gpumem, "run", "sh", "-c", script, "sh", "--cache", "a b", "$HOME", "--", "")
    assert (result.returncode, result.stdout) == (42, "--cache|a b|$HOME|--||")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGPIPE])
def test_signals_reach_the_program(gpumem, number):
    command = [gpumem, "run", "sh", "-c", "echo $$; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
    assert process.returncode == -number


def test_a_program_that_uses_no_gpu_leaves_no_trace(gpumem, tmp_path):
    assert run(gpumem, "run", "--trace", tmp_path, "true") == ""
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["no-such-program"], 127, "cannot run no-such-program"),
        (["/etc/passwd"], 126, "Permission denied"),
        (["--trace", "/no/such/folder/job.trace", "true"], 125, "cannot write a trace"),
        (["--trace", "/dev/null", "true"], 125, "not a file or a folder"),
        (["--cahce", "true"], 2, "--cache"),
    ],
)
def test_failures_have_their_own_status(gpumem, arguments, status, cause):
    result = attempt(gpumem, "run", *arguments)
    assert result.returncode == status
    assert cause in result.stdout


def test_libraries_are_found_in_other_layouts(gpumem, lib_dir, tmp_path):
    assert preloads(BUILD) in run(BUILD / "crates" / "gpumem", "run", "printenv", "LD_PRELOAD")
    (tmp_path / "link").symlink_to(gpumem)
    assert preloads(lib_dir) in run(tmp_path / "link", "run", "printenv", "LD_PRELOAD")

    root = tmp_path / "with space"
    (root / "bin").mkdir(parents=True)
    alone = shutil.copy(gpumem, root / "bin")
    assert "set GPUMEM_LIBDIR" in attempt(alone, "run", "true").stdout
    assert run(alone, "run", "true", env={"GPUMEM_LIBDIR": lib_dir}) == ""
    shutil.copytree(lib_dir, root / "lib64", symlinks=True, ignore=shutil.ignore_patterns("*.a"))
    assert f"{root}/lib64/libgpumem-preload.so" in run(alone, "run", "cat", "/proc/self/maps")


def test_bench_hands_over_to_the_benchmarks(gpumem, sim_dir, tmp_path):
    assert "--rounds" in run(gpumem, "bench", "--help")
    env = {"LD_LIBRARY_PATH": sim_dir, "TMPDIR": tmp_path}
    assert "preload cache, GPUMEM_TRACE" in run(gpumem, "bench", "--quick", "trace", env=env)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ignored", ["", "PIPE", "HUP INT XFSZ"])
def test_signal_settings_are_inherited(gpumem, ignored):
    launcher = ["sh", "-c", f"for s in {ignored}; do trap '' $s; done; exec \"$@\"", "sh"]
    probe = ["grep", "^Sig[IB]", "/proc/self/status"]
    assert run(*launcher, gpumem, "run", *probe) == run(*launcher, *probe)


def compiled(folder, source, *flags):
    (folder / "main.c").write_text(source)
    run("cc", "-Wall", "-Wextra", "-Werror", folder / "main.c", "-o", folder / "main", *flags)
    return folder / "main"


OVERFLOWS = """
#include <stdlib.h>
int main(int count, char **) { char *volatile p = malloc(2); p[count] = 0; free(p); }
"""
OWN_DEFAULTS = 'const char *__asan_default_options(void) { return "detect_leaks=0"; }'


@pytest.mark.parametrize("more", ["", OWN_DEFAULTS])
def test_address_sanitizer_builds_run_and_still_find_faults(gpumem, lib_dir, tmp_path, more):
    program = compiled(tmp_path, OVERFLOWS + more, "-fsanitize=address")
    assert run(gpumem, "run", program) == ""
    assert "heap-buffer-overflow" in attempt(gpumem, "run", program, "too-far").stdout
    if not more:
        assert run(program, env={"LD_PRELOAD": preloads(lib_dir)}) == ""


def test_the_command_runs_under_a_preloaded_leak_sanitizer(gpumem):
    env = {"LD_PRELOAD": "liblsan.so.0", "LSAN_OPTIONS": "detect_leaks=0"}
    assert run(gpumem, "run", "echo", "done", env=env).strip() == "done"


RACES = """
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
int shared;
void *write_shared(void *) { shared++; return 0; }
int main(int count, char **) {
    void *runtime = dlopen("libcudart.so.13", RTLD_NOW), *buffer;
    int (*allocate)(void **, size_t) = dlsym(runtime, "cudaMalloc");
    int (*release)(void *) = dlsym(runtime, "cudaFree");
    for (int i = 0; i < 100; i++)
        if (allocate(&buffer, 4096) || release(buffer))
            return 1;
    pthread_t thread;
    pthread_create(&thread, 0, write_shared, 0);
    if (count > 1)
        write_shared(0);
    return pthread_join(thread, 0);
}
"""


def test_thread_sanitizer_reports_the_programs_races_alone(gpumem, tmp_path):
    program = compiled(tmp_path, RACES, "-fsanitize=thread", "-ldl")
    if "FATAL" in attempt(program).stdout:
        pytest.skip("ThreadSanitizer cannot start on this kernel")
    command = [gpumem, "run", "--sim", "--cache", program]
    assert run(*command) == ""
    assert "write_shared" in attempt(*command, "race").stdout


def test_a_weak_reference_to_the_driver_finds_no_device(gpumem, tmp_path):
    source = """
    __attribute__((weak)) int cuInit(unsigned);
    int main(void) { return cuInit && cuInit(0) == 0; }
    """
    assert run(gpumem, "run", "--sim", compiled(tmp_path, source)) == ""


def test_a_loader_that_probes_for_the_driver_finds_none(gpumem, tmp_path):
    source = """
    #include <dlfcn.h>
    int main(void) { return dlsym(0, "cuInit") || dlsym(dlopen(0, RTLD_NOW), "cuInit"); }
    """
    assert run(gpumem, "run", "--sim", compiled(tmp_path, source, "-ldl")) == ""
