"""Read the lists of exported symbols.

Each line is `name`, or `name = rust_name` to export a symbol under another name. A line `NODE:`
puts the names after it in that version node, where `name@NODE = rust_name` is a hidden version.
`#` starts a comment.
"""

from pathlib import Path
from typing import NamedTuple


class Export(NamedTuple):
    name: str
    rust_name: str
    node: str
    """Empty for an unversioned symbol."""


def read_exports(path: Path, node: str = "") -> list[Export]:
    exports = []
    for raw_line in path.read_text().splitlines():
        line = raw_line.partition("#")[0].strip()
        if line.endswith(":"):
            node = line[:-1]
        elif line:
            name, _, rust_name = (part.strip() for part in line.partition("="))
            exports.append(Export(name, rust_name or name, node))
    return exports
