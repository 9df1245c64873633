"""Record the exported symbols, prototypes, constants and struct layouts, one fact on each line.

A change is compatible when every recorded line still holds. Recording refuses any other.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from c_headers import Header, read_headers
from elf import exported_symbols, product_libraries

ROOT = Path(__file__).resolve().parent.parent
RECORD = ROOT / "abi" / "recorded.list"
# The caller passes these with their size, so they may gain fields at the end.
GROWING_STRUCTS = {"gpumem_stats_t"}


def measure(header: Header, include_dir: Path) -> list[str]:
    """The facts that only a compiler knows."""
    facts = [(f"constant {name} =", name) for name in header.constants]
    for struct, fields in header.structs.items():
        if struct not in GROWING_STRUCTS:
            facts.append((f"struct {struct} has size", f"sizeof({struct})"))
        for name, kind in fields.items():
            facts.append((f"struct {struct}.{name}: {kind} at", f"offsetof({struct}, {name})"))
    prints = "".join(f'printf("{text} %lld\\n", (long long)({value}));\n' for text, value in facts)
    source = f"#include <stdio.h>\n#include <gpumem/{header.name}>\nint main(void) {{\n{prints}}}\n"
    with tempfile.TemporaryDirectory() as scratch:
        program = f"{scratch}/measure"
        command = [
            *os.environ.get("CC", "cc").split(),
            "-xc",
            "-",
            f"-I{include_dir}",
            "-o",
            program,
        ]
        subprocess.run(command, input=source, text=True, check=True)
        return subprocess.check_output([program], text=True).splitlines()


def current_facts(lib_dir: Path, include_dir: Path) -> list[str]:
    facts = []
    for library in product_libraries(lib_dir):
        for name, node in exported_symbols(library).items():
            facts.append(f"{library.name}: {name}@{node}".rstrip("@"))
    for header in read_headers(include_dir):
        declared = [*header.typedefs, *header.functions.values(), *measure(header, include_dir)]
        facts += [f"{header.name}: {fact}" for fact in declared]
    return facts


def compare(facts: list[str]) -> tuple[list[str], list[str]]:
    """The recorded facts that no longer hold, and the facts that are not recorded yet."""
    recorded = set(RECORD.read_text().splitlines()) if RECORD.exists() else set()
    return sorted(recorded.difference(facts)), sorted(set(facts) - recorded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lib_dir", type=Path)
    facts = current_facts(parser.parse_args().lib_dir, ROOT / "include")
    broken, _ = compare(facts)
    if broken:
        advice = f"If the break is meant, delete these lines from {RECORD.relative_to(ROOT)}."
        sys.exit("\n  ".join(["These no longer hold:", *broken]) + f"\n{advice}")
    RECORD.write_text("".join(f"{fact}\n" for fact in facts))


if __name__ == "__main__":
    main()
