"""Puts an install of the libraries, the simulator and the command into the wheel.

BUILDTYPE=debug in the environment makes a quick, unoptimised one. scripts/wheel.sh sets
GPUMEM_BUILD_PLATFORM and GPUMEM_BUILD_MACHINE_FILE for a wheel that runs on other machines.
"""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def meson(*arguments: object) -> None:
    subprocess.run(["meson", *map(str, arguments)], check=True)


def replace_links(folder: Path) -> None:
    """A wheel holds no links: a library takes its SONAME, and its bare name becomes a script."""
    links = {path: path.resolve() for path in folder.rglob("*") if path.is_symlink()}
    sonames = {target: link for link, target in links.items() if link.suffix != ".so"}
    for link, target in links.items():
        link.unlink()
        if link.suffix == ".so":
            link.write_text(f"INPUT({sonames.get(target, target).name})\n")
    for target, soname in sonames.items():
        target.rename(soname)


class InstallHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        self.scratch = Path(tempfile.mkdtemp(prefix="gpumem-wheel-"))
        prefix = self.scratch / "prefix"
        try:
            meson("install", "-C", self.build(), "--no-rebuild", "--strip", "--destdir", prefix)
        except BaseException:
            shutil.rmtree(self.scratch)
            raise
        replace_links(prefix)
        for archive in list(prefix.rglob("*.a")):
            archive.unlink()
        # The CMake package names the archive and the library's full version, which are gone.
        shutil.rmtree(prefix / "lib" / "cmake")

        platform = os.environ.get("GPUMEM_BUILD_PLATFORM") or sysconfig.get_platform()
        platform = platform.replace("-", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["force_include"][str(prefix)] = "gpumem/prefix"
        # A Python entry point would lose the signal settings that the program must inherit.
        build_data["shared_scripts"][str(prefix / "bin" / "gpumem")] = "gpumem"

    def build(self) -> Path:
        if shutil.which("cargo") is None:
            raise RuntimeError("building gpumem from source needs Rust, and cargo is not in PATH")
        folder = self.scratch / "build"
        buildtype = os.environ.get("BUILDTYPE", "release")
        options = ["--prefix=/", "--libdir=lib", f"--buildtype={buildtype}"]
        if machine := os.environ.get("GPUMEM_BUILD_MACHINE_FILE"):
            options.append(f"--cross-file={machine}")
        meson("setup", folder, self.root, *options)
        meson("compile", "-C", folder)
        return folder

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            shutil.rmtree(self.scratch)
