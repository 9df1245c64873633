"""What the Rust code declares of the driver matches NVIDIA's CUDA 12 and 13 headers.

Each test asks rustc and a C compiler the same questions, which it derives from the Rust source.
"""

import re

import pytest
from support import ROOT, compiler, run, sdk_includes

SYS = ROOT / "crates" / "cuda-types" / "src" / "lib.rs"
SOURCES = "\n".join(path.read_text() for path in sorted(ROOT.glob("src/**/*.rs")))
# cuda.h gives this struct no name.
C_NAMES = {"CUmemAllocationFlags": "__typeof__(((CUmemAllocationProp *)0)->allocFlags)"}
C_PRELUDE = "#include <stddef.h>\n#include <stdio.h>\n#include <cuda.h>\n"
SINCE_CUDA_13_1 = {
    "cuCheckpointOperationComplete",
    "cuGraphAddNode_v3",
    "cuLogicalEndpointBindAddr",
    "cuLaunchHostFunc_v2",
    "cuLogicalEndpointBindMem",
    "cuMulticastBindAddr_v2",
    "cuMulticastBindMem_v2",
    "cuStreamBeginCaptureToCig",
    "cuStreamBeginRecaptureToGraph",
    "cuStreamEndCaptureToCig",
}
# Any Rust type may stand behind a `void *`.
UNTYPED = -12345
CPP_PRELUDE = f"""
#define __CUDA_API_VERSION_INTERNAL  // declares every exported name, and renames none
#include <cstdio>
#include <tuple>
#include <type_traits>
#include <cuda.h>
template <class... A> std::tuple<A...> arguments_of(CUresult (*)(A...));
template <class T> long long target_size = sizeof(std::remove_pointer_t<T>);
template <> long long target_size<void *> = {UNTYPED};
#define ARGUMENTS(f) decltype(arguments_of(f))
#define ARGUMENT(f, i) std::tuple_element_t<i, ARGUMENTS(f)>
"""
RUST_PRELUDE = f"""
#![allow(warnings)]
#[path = r"{SYS}"] mod sys;
use {{std::ffi::*, std::mem::*, sys::*}};
type Out<T> = *mut T;
fn field_size<S, F>(_: fn(&S) -> &F) -> usize {{ size_of::<F>() }}
"""

pytestmark = pytest.mark.parametrize("cuda", ["cuda12", "cuda13"])


def assert_same_answers(questions, language, prelude, cuda, folder, rust_items=""):
    """A question is a label, a Rust expression and a C expression."""
    in_rust = "".join(f'println!("{label} {{}}", ({e}) as i64);\n' for label, e, _ in questions)
    in_c = "".join(f'printf("{label} %lld\\n", (long long)({e}));\n' for label, _, e in questions)
    rust_source = f"{RUST_PRELUDE}{rust_items}fn main() {{\n{in_rust}}}"
    run("rustc", "--edition=2024", "-", "-o", folder / "ours", input=rust_source)
    source = folder / f"theirs.{language}"
    source.write_text(f"{prelude}int main(void) {{\n{in_c}}}\n")
    run(
        compiler(language),
        source,
        *sdk_includes(cuda),
        f"-I{ROOT}/include",
        "-o",
        folder / "theirs",
    )
    answers = zip(
        run(folder / "ours").splitlines(), run(folder / "theirs").splitlines(), strict=True
    )
    assert [(a, b) for a, b in answers if a != b and not b.endswith(f" {UNTYPED}")] == []


def layout_questions(name):
    c_name = C_NAMES.get(name, name)
    yield f"sizeof {name}", f"size_of::<{name}>()", f"sizeof({c_name})"
    yield f"alignof {name}", f"align_of::<{name}>()", f"_Alignof({c_name})"
    body = re.search(rf"pub struct {name} {{(.*?)}}", SYS.read_text(), re.DOTALL)
    for field in re.findall(r"pub ([\w#]+):", body[1]) if body else []:
        # CUDA's versions name these bytes differently.
        if field == "rest":
            continue
        c_field = field.removeprefix("r#")
        offsets = f"offset_of!({name}, {field})", f"offsetof({c_name}, {c_field})"
        sizes = f"field_size(|s: &{name}| &s.{field})", f"sizeof((({c_name} *)0)->{c_field})"
        yield f"offsetof {name}.{c_field}", *offsets
        yield f"sizeof {name}.{c_field}", *sizes


def test_constants_and_layouts(cuda, tmp_path):
    questions = [(name, name, name) for name in re.findall(r"pub const (\w+)", SYS.read_text())]
    for name in re.findall(r"pub (?:struct|type) (\w+)", SYS.read_text()):
        questions += layout_questions(name)
    assert {"CUDA_SUCCESS", "offsetof CUmemLocation.id"} <= {question[0] for question in questions}
    assert_same_answers(questions, "c", C_PRELUDE, cuda, tmp_path)


def signature_questions(name, parameters):
    types = [kind.strip() for kind in re.findall(r"\w+: ([^,]+)", parameters)]
    yield f"{name} arguments", len(types), f"std::tuple_size<ARGUMENTS({name})>::value"
    for index, kind in enumerate(types):
        argument = f"ARGUMENT({name}, {index})"
        yield f"{name} sizeof {index}", f"size_of::<{kind}>()", f"sizeof({argument})"
        if target := re.fullmatch(r"(?:(?:Option<)?&(?:mut )?|Out<)(\w+)>?", kind):
            sizes = f"size_of::<{target[1]}>()", f"target_size<{argument}>"
            yield f"{name} sizeof *{index}", *sizes


def declared_in(cuda):
    text = run(compiler("cpp"), "-E", "-xc++", *sdk_includes(cuda), "-", input=CPP_PRELUDE)
    return set(re.findall(r"\b(cu[A-Z]\w+) ?\(", text))


def test_entry_points(cuda, tmp_path):
    entry_points = re.findall(r"fn (cu[A-Z]\w+)\(([^)]*)\);", SOURCES)
    intercepted = re.findall(r"(?:safe|handled) (cu[A-Z][\w |]+): \(([^)]*)\);", SOURCES)
    entry_points += [(name, rest) for names, rest in intercepted for name in names.split(" | ")]
    names = {name for name, _ in entry_points}
    assert "cuMemCreate" in names
    declared = declared_in(cuda)
    unknown = names - declared_in("cuda12") - declared_in("cuda13")
    assert {name.removesuffix("_ptsz") for name in unknown} <= names - unknown | SINCE_CUDA_13_1

    questions = [
        question
        for name, parameters in entry_points
        if name in declared
        for question in signature_questions(name, parameters)
    ]
    newtypes = dict(re.findall(r"struct (\w+)\((?:pub\S* )?([iu](?:size|\d+))\);", SOURCES))
    aliases = "".join(f"type {name} = {inner};\n" for name, inner in newtypes.items())
    assert_same_answers(questions, "cpp", CPP_PRELUDE, cuda, tmp_path, aliases)


def test_pointer_info_starts_like_the_runtimes_attributes(cuda):
    fields = {
        "type": "type",
        "device": "device",
        "device_pointer": "devicePointer",
        "host_pointer": "hostPointer",
    }
    kinds = ["Unregistered", "Host", "Device", "Managed"]
    claims = [f"GPUMEM_MEMORY_{kind.upper()} == cudaMemoryType{kind}" for kind in kinds] + [
        f"offsetof(gpumem_pointer_info_t, {ours}) == offsetof(struct cudaPointerAttributes, {name})"
        for ours, name in fields.items()
    ]
    source = "#include <cuda_runtime_api.h>\n#include <gpumem/gpumem.h>\n"
    source += "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    run("cc", "-xc", "-fsyntax-only", *sdk_includes(cuda), f"-I{ROOT}/include", "-", input=source)
