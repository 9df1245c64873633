"""`gpumem build-mpich`, on a source tree that only records what is done to it.

`make test-mpich` runs it on the real one.
"""

import pytest
from support import attempt, run

CONFIGURE = r"""#!/bin/sh
mkdir -p src/mpl/include src/mpl/src/gpu
printf '%s\n' "$@" >>configured
case "$*" in *--fail*) echo "no such option"; exit 1 ;; *--no-cuda*) exit ;; esac
echo '#define MPL_HAVE_CUDA 1' >src/mpl/include/mplconfig.h
printf 'all:\n\tls src/mpl/src/gpu >>compiled\n' >Makefile
printf 'install:\n\techo $(LIBS) $$(ls src/mpl/src/gpu) >linked\n' >>Makefile
"""


@pytest.fixture
def build(prefix, tmp_path):
    for name in ("mpich/maint", "cuda/bin"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "cuda/bin/nvcc").touch()
    (tmp_path / "mpich/configure").write_text(CONFIGURE)
    (tmp_path / "mpich/configure").chmod(0o755)

    def build(*arguments, version="4.3.2", packed=False):
        (tmp_path / "mpich/maint/version.m4").write_text(
            f"m4_define([MPICH_VERSION_m4],[{version}])dnl\n"
        )
        source = f"mpich-{version}.tar.gz" if packed else "mpich"
        if not (tmp_path / source).exists():
            run("tar", "czf", source, "mpich", cwd=tmp_path)
        command = [prefix / "bin/gpumem", "build-mpich", source]
        where = [] if "--prefix" in arguments else ["--prefix", "out"]
        env = {"PATH": f"{tmp_path}/cuda/bin:/usr/bin:/bin", "CUDA_HOME": ""}
        return attempt(*command, *where, *arguments, cwd=tmp_path, env=env)

    return build


@pytest.mark.parametrize("packed", [False, True])
def test_it_configures_once_compiles_as_stock_and_then_relinks(build, lib_dir, tmp_path, packed):
    for _ in range(2):
        assert build("--", "CFLAGS=-O2 $HOME", packed=packed).returncode == 0
    folder = tmp_path / "mpich-build"
    arguments = [f"--prefix={tmp_path}/out", f"--with-cuda={tmp_path}/cuda", "CFLAGS=-O2 $HOME"]
    assert (folder / "configured").read_text().splitlines() == arguments
    assert (folder / "compiled").read_text() == ""
    assert (folder / "linked").read_text().split() == [
        *(f"-L{lib_dir}", "-lgpumem-mpich-4.3", "-lgpumem", f"-Wl,-rpath,{lib_dir}"),
        *("mpl_gpu_common.c", "mpl_gpu_cuda.c", "mpl_gpu_cuda_kernels.cu"),
    ]
    assert "configured with other arguments" in build(packed=packed).stdout


def test_a_new_tar_file_never_installs_the_old_source(build):
    assert build(version="4.2.3", packed=True).returncode == 0
    result = build(version="4.3.2", packed=True)
    assert result.returncode == 1 and "the source of another tar file" in result.stdout
    assert "MPICH 4.3.2 is installed" in build("--build", "new", packed=True).stdout


@pytest.mark.parametrize(
    ("arguments", "version", "cause"),
    [
        ([], "3.4.3", "MPICH 3.4.3 has no adapter"),
        (["--cuda", "/usr/nowhere"], "4.0.2", "has no bin/nvcc"),
        (["--prefix", "a b;c"], "4.0.2", "cannot use"),
        (["--build", "mpich"], "4.0.2", "apart from the source"),
        (["--", "--fail"], "4.0.2", "no such option"),
        (["--", "--no-cuda"], "4.0.2", "has left CUDA out"),
    ],
)
def test_each_failure_names_its_cause(build, arguments, version, cause):
    result = build(*arguments, version=version)
    assert result.returncode == 1 and cause in result.stdout
