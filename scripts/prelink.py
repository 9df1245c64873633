"""Reduce a Rust static archive to one object whose only global symbols are the listed exports.

A version script cannot both hide the other symbols (`local: *`) and leave some exports
unversioned, which interposed functions must be. So the hiding happens here, and the version
script only assigns nodes. The static library, made from the same object, leaks nothing either.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from export_lists import Export, read_exports


def version_script(exports: list[Export]) -> str:
    nodes: dict[str, str] = {}
    for export in exports:
        if export.node:
            name = export.name.partition("@")[0]
            nodes[export.node] = nodes.get(export.node, "") + f"    {name};\n"
    if not nodes:
        return "{\n  global: *;\n};\n"
    # The final link defines the bounds of sections, and would list them though they are hidden.
    nodes[next(iter(nodes))] += "  local:\n    __start_*;\n    __stop_*;\n"
    return "".join(f"{node} {{\n  global:\n{names}}};\n" for node, names in nodes.items())


def run(*command: str) -> None:
    if subprocess.run(command).returncode != 0:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objcopy", required=True)
    parser.add_argument("--node", default="", help="the version node where a list names none")
    parser.add_argument("--object", required=True)
    parser.add_argument("--version-script", required=True, type=Path)
    parser.add_argument("--inputs", required=True, nargs="+", help="the archive, then the lists")
    parser.add_argument("compiler", nargs="+")
    args = parser.parse_args()

    archive, *lists = args.inputs
    exports = [export for path in lists for export in read_exports(Path(path), args.node)]
    args.version_script.write_text(version_script(exports))
    run(
        *args.compiler,
        "-r",
        "-nostdlib",
        f"-o{args.object}",
        "-Wl,--gc-sections",
        # COMDAT groups would be merged with those of another Rust library in the same program.
        "-Wl,--force-group-allocation",
        *(f"-Wl,--require-defined={export.rust_name}" for export in exports),
        # Nothing refers to the members that hold constructors.
        "-Wl,--whole-archive",
        archive,
        "-Wl,--no-whole-archive",
    )
    run(
        args.objcopy,
        "--remove-section=.llvmbc",
        "--remove-section=.llvmcmd",
        *(f"--keep-global-symbol={export.rust_name}" for export in exports),
        args.object,
    )
    renames = [f"--redefine-sym={e.rust_name}={e.name}" for e in exports if e.rust_name != e.name]
    if renames:
        run(args.objcopy, *renames, args.object)


if __name__ == "__main__":
    main()
