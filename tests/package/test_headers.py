"""The installed headers compile as C99 and C++11, alone and after NVIDIA's."""

import pytest
from support import ROOT, STRICT, compiler, run, sdk_includes

HEADERS = [f"gpumem/{path.name}" for path in sorted(ROOT.glob("include/gpumem/*.h"))]
DIALECTS = {"c": ["-xc", "-std=c99"], "cpp": ["-xc++", "-std=c++11"]}


def compile_includes(language, names, *flags):
    source = "".join(f"#include <{name}>\n" for name in names)
    options = [*DIALECTS[language], *STRICT, "-pedantic", "-fsyntax-only", *flags]
    run(compiler(language), *options, "-", input=source)


@pytest.mark.parametrize("language", DIALECTS)
@pytest.mark.parametrize("header", HEADERS)
def test_alone_and_twice(prefix, language, header):
    compile_includes(language, [header, header], f"-I{prefix}/include")


@pytest.mark.parametrize("language", DIALECTS)
@pytest.mark.parametrize("cuda", ["cuda12", "cuda13"])
@pytest.mark.parametrize("first", ["nccl.h", "cuda.h", "cuda_runtime.h"])
def test_together_after(prefix, language, cuda, first):
    compile_includes(language, [first, *HEADERS], f"-I{prefix}/include", *sdk_includes(cuda))
