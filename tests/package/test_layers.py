"""The folders of src/ are layers, in the order of lib.rs, and no imports form a circle."""

import graphlib
import re

import pytest
from support import ROOT

SRC = ROOT / "src"
LAYERS = re.findall(r"^(?:pub )?mod (\w+);", (SRC / "lib.rs").read_text(), re.MULTILINE)


def module_of(path, root):
    parts = path.relative_to(root).with_suffix("").parts
    return parts[:-1] if parts[-1] == "mod" else parts


def product_code(path):
    code = re.sub(r"//.*", "", path.read_text())
    return re.split(r"#\[cfg\(test\)\]\nmod tests \{", code)[0]


def code_under(root):
    modules = {module_of(path, root): path for path in root.glob("**/*.rs")}
    left_out = {"lib", "main", "fuzz", "tests"}
    if root == SRC:
        # Only the core has loom models. The simulator's model/ is product code.
        left_out.add("model")
    return {name: product_code(path) for name, path in modules.items() if not left_out & set(name)}


CODE = code_under(SRC)


def expand(tree):
    """`a::{b, c::{self, d}}` gives a::b, a::c and a::c::d, as tuples."""
    while inner := re.search(r"([\w:]+)::\{([^{}]*)\}", tree):
        items = [f"{inner[1]}::{item.strip()}" for item in inner[2].split(",") if item.strip()]
        tree = tree.replace(inner[0], ",".join(items))
    paths = [re.sub(r" as \w+|::self\b|::\*", "", path).strip() for path in tree.split(",")]
    return [tuple(path.split("::")) for path in paths]


def absolute(module, path):
    if path[0] == "crate":
        return path[1:]
    while path[:1] == ("super",):
        module, path = module[:-1], path[1:]
    return module + path


def uses(code, module, pattern):
    trees = re.findall(pattern + r"use ([^;]+);", code[module])
    return [absolute(module, path) for tree in trees for path in expand(tree)]


def defining_module(code, path):
    """Follows re-exports, so that a name counts for the file that defines it."""
    module = next(path[:end] for end in range(len(path), 0, -1) if path[:end] in code)
    name = path[len(module) :][:1]
    for exported in uses(code, module, "pub "):
        if name and exported[-1:] == name and exported[: len(module) + 1] in code:
            return defining_module(code, exported)
    return module


def imports(code, module):
    inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", re.sub(r"use [^;]+;", "", code[module]))
    paths = uses(code, module, r"(?<!pub )\b") + [
        absolute(module, expand(path)[0]) for path in inline
    ]
    # driver::sys is another name for a crate.
    ours = [path for path in paths if path[:1] in code and path[:2] != ("driver", "sys")]
    return {defining_module(code, path) for path in ours} - {module}


def test_only_the_c_api_is_public():
    assert re.findall(r"^pub mod (\w+);", (SRC / "lib.rs").read_text(), re.MULTILINE) == ["capi"]


def test_a_layer_uses_only_those_before_it():
    edges = [(module, used) for module in CODE for used in imports(CODE, module)]
    assert (("lifecycle", "free"), ("registry", "claim")) in edges
    assert [(a, b) for a, b in edges if LAYERS.index(b[0]) > LAYERS.index(a[0])] == []


@pytest.mark.parametrize(
    "crate",
    [
        ".",
        "crates/cli",
        "crates/mpich",
        "crates/sim/common",
        "crates/sim/driver",
        "crates/sim/runtime",
        "crates/verdict",
    ],
)
def test_no_files_or_folders_form_a_circle(crate):
    code = code_under(ROOT / crate / "src")
    files = {module: imports(code, module) for module in code}
    assert any(files.values())
    graphlib.TopologicalSorter(files).prepare()
    folders = {}
    for module, used in files.items():
        folders.setdefault(module[:2], set()).update({other[:2] for other in used} - {module[:2]})
    graphlib.TopologicalSorter(folders).prepare()


def test_the_simulators_operations_call_each_other_in_no_circle():
    """Several files add methods to `Gpu`, and a call of a method needs no import."""
    code = code_under(ROOT / "crates/sim/driver/src")
    parts = {module: text for module, text in code.items() if "\nimpl Gpu {" in text}
    defined_in = {
        name: module for module, text in parts.items() for name in re.findall(r"pub fn (\w+)", text)
    }
    calls = {}
    for module, text in parts.items():
        names = re.findall(r"\b(?:self|gpu)\s*\.(\w+)\(", text)
        calls[module] = {defined_in[name] for name in names if name in defined_in} - {module}
    assert ("model", "gpu") in calls["ops", "schedule"]
    graphlib.TopologicalSorter(calls).prepare()
