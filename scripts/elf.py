"""Ask binutils about built libraries."""

import subprocess
from pathlib import Path


def exported_symbols(library: Path) -> dict[str, str]:
    """Each global symbol's version node, empty where it has none."""
    table = "--extern-only" if library.suffix == ".a" else "--dynamic"
    listing = subprocess.check_output(["nm", table, "--defined-only", library], text=True)
    symbols = {}
    for fields in map(str.split, listing.splitlines()):
        # Version nodes appear as absolute symbols.
        if len(fields) == 3 and fields[1] != "A":
            name, _, node = fields[2].partition("@")
            symbols[name] = node.lstrip("@")
    return symbols


def product_libraries(lib_dir: Path) -> list[Path]:
    return [lib_dir / "libgpumem.so.1", *sorted(lib_dir.glob("libgpumem-*.so"))]
