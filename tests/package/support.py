"""What the package tests share. `make test-package` sets BUILD_DIR and TOOLS_DIR."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["BUILD_DIR"]).resolve()
TOOLS = Path(os.environ["TOOLS_DIR"])
DEMO = ROOT / "examples" / "demo" / "demo.c"
STRICT = ["-Wall", "-Wextra", "-Werror"]


def attempt(*command, env=None, **options):
    """Runs a command with `env` added to the environment; its stdout holds stderr too."""
    # make's own settings must not reach another make.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "MFLAGS"))}
    return subprocess.run(
        [str(word) for word in command],
        env=inherited | {name: str(value) for name, value in (env or {}).items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
        **options,
    )


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, f"{' '.join(result.args)}\n{result.stdout[-6000:]}"
    return result.stdout


def tool(name):
    """Skips the test if the program is missing, or fails it if nothing may be skipped."""
    if shutil.which(name) is None:
        no_skip = os.environ.get("GPUMEM_TEST_NO_SKIP") == "1"
        (pytest.fail if no_skip else pytest.skip)(f"needs {name}")
    return name


def compiler(language):
    return tool({"c": "cc", "cpp": "c++"}[language])


def pkg_config(lib_dir, *options):
    env = {"PKG_CONFIG_PATH": lib_dir / "pkgconfig"}
    return run("pkg-config", *options, "gpumem", env=env).split()


def sdk_includes(cuda="cuda13"):
    return ["-isystem", TOOLS / cuda / "include", "-isystem", TOOLS / "nccl" / "include"]


def search_path(*folders):
    return ":".join(map(str, folders))
