"""The manual stays short, its links resolve, and its examples run on the simulator.

docs/internals/building.md says how a page marks its examples.
"""

import ast
import os
import re
import sys
import textwrap
from collections import Counter
from typing import NamedTuple

import pytest
from support import ROOT, STRICT, TOOLS, compiler, pkg_config, run, search_path

BLOCK = re.compile(
    r"(?P<marks>(?:^ *<!--.*-->\n+)*)^ *```(?P<language>[\w+]*)\n(?P<code>(?s:.*?))^ *```$", re.M
)
LANGUAGES = {"c": "c", "cpp": "cpp", "c++": "cpp", "python": "python", "sh": "sh", "bash": "sh"}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The most words, as `wc -w` counts them, in the README and the pages directly under docs/.
WORD_BUDGET = 12_000


class Block(NamedTuple):
    language: str
    code: str
    marks: dict


def read_blocks(text):
    for match in BLOCK.finditer(text):
        marks = dict(re.findall(r"<!-- *(file|from|needs): *(.*?) *-->", match["marks"]))
        block = Block(LANGUAGES.get(match["language"]), textwrap.dedent(match["code"]), marks)
        if block.language or marks:
            yield text.count("\n", 0, match.start("code")), block


EXAMPLES = [
    pytest.param(page.stem, block, id=f"{page.relative_to(ROOT)}:{line}")
    for page in PAGES
    for line, block in read_blocks(page.read_text())
]


@pytest.fixture(scope="module")
def env(prefix, lib_dir, sim_dir):
    return {
        "PREFIX": prefix,
        "PATH": search_path(prefix / "bin", os.environ["PATH"]),
        "PKG_CONFIG_PATH": lib_dir / "pkgconfig",
        "CMAKE_PREFIX_PATH": prefix,
        "CPATH": search_path(TOOLS / "cuda13" / "include", TOOLS / "nccl" / "include"),
        "LIBRARY_PATH": search_path(sim_dir, TOOLS / "nccl" / "lib"),
        "LD_LIBRARY_PATH": search_path(lib_dir, sim_dir, TOOLS / "nccl" / "lib"),
        "PYTHONPATH": search_path(ROOT / "python" / "src", ROOT / "python"),
    }


def check_excerpt(block):
    def squeezed(text):
        return " ".join(text.split())

    assert squeezed(block.code) in squeezed((ROOT / block.marks["from"]).read_text())


def check_program(block, lib_dir, **options):
    source = options["cwd"] / f"example.{block.language}"
    source.write_text(block.code)
    command = [compiler(block.language), *STRICT, source, *pkg_config(lib_dir, "--cflags")]
    if "needs" in block.marks:
        run(*command, "-fsyntax-only", **options)
        return
    libraries = [*pkg_config(lib_dir, "--libs"), "-lcudart", "-lcuda", "-lpthread", "-ldl"]
    run(*command, *libraries, "-o", "example", **options)
    run("./example", **options)


def check_python(block, **options):
    ast.parse(block.code)
    if "needs" not in block.marks:
        (options["cwd"] / "example.py").write_text(block.code)
        run(sys.executable, "example.py", **options)


def check_shell(block, **options):
    run("bash", "-n", input=block.code)
    if "needs" not in block.marks:
        # gpumem's own make targets have their tests: here they need only exist.
        dry_make = f"make() {{ command make --dry-run -C '{ROOT}' \"$@\" >/dev/null; }}\n"
        run("bash", "-e", "-o", "pipefail", "-c", dry_make + block.code, **options)


@pytest.mark.parametrize(("page", "block"), EXAMPLES)
def test_example(page, block, env, lib_dir, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "pages" / page
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "examples").exists():
        (folder / "examples").symlink_to(ROOT / "examples")
    if "file" in block.marks:
        (folder / block.marks["file"]).write_text(block.code)

    if "from" in block.marks:
        check_excerpt(block)
    elif block.language == "sh":
        check_shell(block, cwd=folder, env=env)
    elif block.language == "python":
        check_python(block, cwd=folder, env=env)
    elif block.language:
        check_program(block, lib_dir, cwd=folder, env=env)
    if "needs" in block.marks:
        pytest.skip(f"checked but not run: it needs {block.marks['needs']}")


def test_the_users_pages_fit_their_word_budget():
    pages = [page for page in PAGES if page.parent in (ROOT, ROOT / "docs")]
    words = {page.name: len(page.read_text().split()) for page in pages}
    assert sum(words.values()) <= WORD_BUDGET, f"move text to reference/ or internals/: {words}"


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """Gives the anchors that GitHub makes from the page's headings."""
    found, seen = set(), Counter()
    for heading in re.findall(r"^#+ +(.*?) *$", prose(page), re.M):
        name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        found.add(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return found


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for link in re.findall(r"\]\(([^)\s]+)", text):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# What `--cache` adds\n\n```text\n# code [a](code.md)\n```\n\n"
        "[a](#what---cache-adds) [`b`](page.md) [c](https://example.org) `x[0](y)`\n"
        "[d](gone.md) [e](page.md#gone) ![f](gone.png)\n"
    )
    assert list(broken_links(page)) == ["gone.md", "page.md#gone", "gone.png"]
