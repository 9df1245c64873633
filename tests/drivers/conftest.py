"""Fetches NVIDIA's libraries and headers into TOOLS_DIR, once. They are never committed."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support import ROOT, TOOLS, attempt


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("GPUMEM_TEST_NO_SKIP") == "1":
        report.outcome = "failed"
        report.longrepr = f"GPUMEM_TEST_NO_SKIP is set. {report.longrepr[-1]}"
    return report


def fetch(*command, **options):
    """Runs a command that needs a tool or a registry, and skips the test if it fails."""
    if shutil.which(command[0]) is None:
        pytest.skip(f"needs {command[0]}")
    result = attempt(*command, **options)
    if result.returncode != 0:
        pytest.skip(f"{command[0]} failed: {result.stdout[-500:]}")
    return result.stdout


def from_debian(package, architecture, folder):
    """Drivers are in non-free, so this asks the machine's mirror with a state of its own."""
    fields = "$(REPO_URI) $(CODENAME)"
    mirrors = fetch("apt-get", "indextargets", "--format", fields, "Label: Debian").splitlines()
    if not mirrors:
        pytest.skip("needs Debian's package lists: run apt-get update")
    keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
    source = f"deb [arch={architecture} signed-by={keyring}] {min(mirrors, key=len)} non-free\n"
    (folder / "sources.list").write_text(source)
    (folder / "lists" / "partial").mkdir(parents=True)
    settings = [
        f"Dir::Etc::SourceList={folder}/sources.list",
        f"Dir::Etc::SourceParts={folder}/none",
        f"Dir::State::Lists={folder}/lists",
        f"Dir::Cache={folder}",
        f"APT::Architectures::={architecture}",
    ]
    apt = ["apt-get", *(f"-o={setting}" for setting in settings)]
    fetch(*apt, "update")
    fetch(*apt, "download", f"{package}:{architecture}", cwd=folder)
    fetch("dpkg-deb", "--extract", *folder.glob("*.deb"), folder / "files")


def from_conda(version, folder):
    options = ["--yes", "--quiet", "--no-deps", "--channel", "conda-forge"]
    fetch("micromamba", "create", *options, "-p", folder / "files", f"cuda-compat-impl={version}")


SOURCES = {
    "debian-amd64": lambda folder: from_debian("libcuda1", "amd64", folder),
    "debian-arm64": lambda folder: from_debian("libcuda1", "arm64", folder),
    "590": lambda folder: from_conda("590.48.01", folder),
    "595": lambda folder: from_conda("595.45.04", folder),
}


@pytest.fixture(scope="session")
def driver_folder():
    """Gives the folder of a libcuda.so.1 by its name in SOURCES. A path stands for itself."""

    def find(name):
        if name not in SOURCES:
            return Path(name)
        home = TOOLS / "drivers" / name
        if not (home / "libcuda.so.1").exists():
            home.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                SOURCES[name](Path(scratch))
                (library,) = Path(scratch).rglob("libcuda.so.*.*")
                library.rename(home / "libcuda.so.1")
        return home

    return find


@pytest.fixture(scope="session")
def tool():
    """Installs a part of the tool set, and gives its folder."""

    def install(part):
        fetch(ROOT / "scripts" / "setup.sh", TOOLS, part)
        return TOOLS / part

    return install


@pytest.fixture(scope="session")
def aarch64_build():
    build = ROOT / "build" / "aarch64"
    if shutil.which("qemu-aarch64") is None:
        pytest.skip("needs qemu-user")
    if not (build / "libgpumem.so.1").exists():
        pytest.skip("needs `make build-aarch64`")
    return build
