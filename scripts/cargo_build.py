"""Build one package's static archive or program with Cargo, and copy it to where meson wants it."""

import argparse
import filecmp
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def build(args: argparse.Namespace) -> str:
    """Run Cargo and return the path of what it made."""
    kind = ["--bin", args.bin] if args.bin else ["--lib", "--crate-type=staticlib"]
    command = [
        args.cargo,
        "rustc",
        "--quiet",
        "--locked",
        "--message-format=json-render-diagnostics",
        f"--package={args.package}",
        f"--profile={args.profile}",
        *kind,
    ]
    # Cargo's own setting for the linker would make it rebuild every crate.
    if args.bin and (linker := os.environ.get("GPUMEM_BUILD_LINKER")):
        command += ["--", f"-Clinker={linker}"]
    environment = {"CARGO_TARGET_DIR": str(args.target_dir.resolve()), **os.environ}
    # Cargo finds .cargo/config.toml from its working directory.
    result = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit(result.returncode)
    messages = [json.loads(line) for line in result.stdout.splitlines()]
    artifacts = [message for message in messages if message["reason"] == "compiler-artifact"]
    # The package asked for is built after everything that it depends on.
    return str(artifacts[-1]["filenames"][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cargo", required=True)
    parser.add_argument("--target-dir", required=True, type=Path, help="unless CARGO_TARGET_DIR")
    parser.add_argument("--profile", required=True)
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--bin")
    parser.add_argument("package")
    args = parser.parse_args()

    built = build(args)
    # An untouched output tells ninja that nothing needs relinking.
    if not (args.output.exists() and filecmp.cmp(built, args.output, shallow=False)):
        args.output.unlink(missing_ok=True)
        shutil.copy(built, args.output)


if __name__ == "__main__":
    main()
