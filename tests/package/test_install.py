"""Each way to get and link gpumem ends with the demo running, outside the checkout."""

import shutil
from pathlib import Path

import pytest
from support import DEMO, ROOT, STRICT, TOOLS, attempt, compiler, pkg_config, run, search_path

needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run_demo(program, *library_dirs):
    output = run(program, env={"LD_LIBRARY_PATH": search_path(*library_dirs)})
    assert output.count("every byte is right") == 2
    assert output.count("the free hook fired once") == 2


def build_and_run_demo(language, lib_dir, sim_dir, folder):
    source = shutil.copy(DEMO, folder / f"demo.{language}")
    flags = pkg_config(lib_dir, "--cflags", "--libs")
    run(compiler(language), *STRICT, source, *flags, "-ldl", "-o", folder / "demo")
    run_demo(folder / "demo", lib_dir, sim_dir)


@pytest.fixture
def consumer(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "consumer", tmp_path / "consumer")
    shutil.copy(DEMO, folder)
    return folder


@pytest.mark.parametrize("language", ["c", "cpp"])
def test_pkg_config(language, lib_dir, tmp_path):
    (sim_dir,) = pkg_config(lib_dir, "--variable=simdir")
    build_and_run_demo(language, lib_dir, sim_dir, tmp_path)


def test_demo_falls_back_to_the_simulator(lib_dir, sim_dir, tmp_path):
    build_and_run_demo("c", lib_dir, sim_dir, tmp_path)
    no_gpu = {"LD_LIBRARY_PATH": lib_dir, "CUDA_VISIBLE_DEVICES": ""}
    output = run(DEMO.with_name("run.sh"), tmp_path / "demo", sim_dir, env=no_gpu)
    assert "Running on the simulator" in output
    assert "The demo passed" in output


def test_versions_agree(lib_dir):
    cargo_id = run("cargo", "pkgid", "--package", "gpumem", cwd=ROOT).strip()
    (version,) = pkg_config(lib_dir, "--modversion")
    assert cargo_id.endswith((f"@{version}", f"#{version}"))


def test_licences_are_installed(prefix):
    names = {path.name for path in prefix.glob("**/doc/gpumem/*")}
    assert names >= {"LICENSE-APACHE", "LICENSE-MIT"}


def test_static_library_links_beside_a_static_runtime(prefix, lib_dir, sim_dir, tmp_path):
    """Both define cudaFree."""
    runtime = ["-Wl,--undefined=cudaMalloc", TOOLS / "cuda13" / "lib" / "libcudart_static.a"]
    libraries = [lib_dir / "libgpumem.a", *runtime, "-lpthread", "-ldl", "-lrt", "-lm"]
    run("cc", DEMO, f"-I{prefix}/include", *libraries, "-o", tmp_path / "demo")
    run_demo(tmp_path / "demo", sim_dir)


def test_cmake_package(prefix, lib_dir, sim_dir, consumer):
    configure = ["cmake", "-G", "Ninja", consumer, f"-DCMAKE_PREFIX_PATH={prefix}"]
    (version,) = pkg_config(lib_dir, "--modversion")
    run(*configure, f"-DWANTED_VERSION={version}", cwd=consumer)
    run("ninja", cwd=consumer)
    assert sim_dir.samefile((consumer / "simdir").read_text())
    run_demo(consumer / "shared", sim_dir)
    run_demo(consumer / "static", sim_dir)
    assert "libgpumem" not in run("readelf", "--dynamic", consumer / "static")
    assert "compatible" in attempt(*configure, "-DWANTED_VERSION=99", cwd=consumer).stdout


@needs_git
@pytest.mark.from_source
def test_meson_subproject_from_a_git_url(sim_dir, consumer, tmp_path):
    (consumer / "subprojects").mkdir()
    (consumer / "subprojects" / "gpumem.wrap").write_text(
        f"[wrap-git]\nurl = file://{ROOT}\nrevision = HEAD\ndepth = 1\n"
        "[provide]\ndependency_names = gpumem\n"
    )
    build, prefix = consumer / "build", tmp_path / "prefix"
    # The wheel's tests build from the same URL, and reuse the dependencies in this folder.
    env = {"CARGO_TARGET_DIR": ROOT / "target" / "from-git"}
    options = ["--force-fallback-for=gpumem", f"--prefix={prefix}", "--libdir=lib"]
    options.append("-Dgpumem:optimization=0")
    run("meson", "setup", build, consumer, *options)
    run("meson", "install", "-C", build, env=env)
    run_demo(build / "demo", sim_dir)
    shutil.rmtree(consumer)
    build_and_run_demo("cpp", prefix / "lib", sim_dir, tmp_path)


@needs_git
@pytest.mark.from_source
def test_archive_installs_offline(tmp_path):
    archive = run(ROOT / "scripts" / "dist.sh", tmp_path, cwd=ROOT).split()[-1]
    run("tar", "-xf", archive, cwd=tmp_path)
    source = Path(archive.removesuffix(".tar.gz"))
    offline = {
        "CARGO_HOME": tmp_path / "no-crates",
        "CARGO_NET_OFFLINE": "true",
        "CARGO_TARGET_DIR": source / "target",
        "PIP_NO_INDEX": "1",
        "TOOLS_DIR": tmp_path / "no-tools",
    }
    places = ["PREFIX=/opt/gpumem", "LIBDIR=lib64", f"DESTDIR={tmp_path}/stage", "BUILD=build"]
    run("make", "install", "BUILDTYPE=debug", *places, cwd=source, env=offline)
    shutil.rmtree(source)

    prefix = tmp_path / "stage" / "opt" / "gpumem"
    assert not (prefix / "lib").exists()
    (sim_dir,) = pkg_config(prefix / "lib64", "--variable=simdir")
    build_and_run_demo("c", prefix / "lib64", sim_dir, tmp_path)
    bench = prefix / "libexec" / "gpumem" / "gpumem-bench"
    assert "ncclMemAlloc" in run(bench, "--quick", "alloc-cold", env={"LD_LIBRARY_PATH": sim_dir})
