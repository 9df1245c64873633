"""Read the declarations in a header that cbindgen wrote. It relies on cbindgen's regular layout."""

import re
from dataclasses import dataclass, field
from pathlib import Path

COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
DOCUMENTED_FUNCTION = re.compile(r"/\*\*((?:(?!\*/).)*)\*/\s*[\w\s*]*?(\w+)\((?!\*)", re.DOTALL)
BRACED_TYPE = re.compile(r"(?:typedef )?(struct|union|enum)\b([^{};]*)\{([^{}]*)\}\s*(\w*);")
TYPE_WORDS = {"char", "double", "float", "int", "long", "short", "unsigned", "void"}


@dataclass
class Header:
    name: str
    constants: list[str] = field(default_factory=list)
    structs: dict[str, dict[str, str]] = field(default_factory=dict)
    """Each struct's fields, with their types."""
    typedefs: list[str] = field(default_factory=list)
    functions: dict[str, str] = field(default_factory=dict)
    """Prototypes without their parameters' names."""
    summaries: dict[str, str] = field(default_factory=dict)


def without_parameter_names(declaration: str) -> str:
    def drop(match: re.Match[str]) -> str:
        return match[0] if match[1] in TYPE_WORDS else ""

    name = r"(?:(?<=\*)|(?<=\w) )(\w+)(?=(?:\[\w*\])*(?:,|\)(?!\()))"
    return re.sub(name, drop, declaration)


def read_fields(body: str) -> dict[str, str]:
    fields = {}
    for declaration in filter(None, (part.strip() for part in body.split(";"))):
        name = re.search(r"(?<=\(\*)\w+|\w+(?=(?:\[\w+\])*$)", declaration)
        if name is None:
            raise ValueError(f"cannot read the field {declaration!r}")
        kind = declaration[: name.start()] + declaration[name.end() :]
        fields[name[0]] = without_parameter_names(kind.strip())
    return fields


def first_sentence(comment: str) -> str:
    paragraph = re.sub(r"^\s*\* ?", "", comment, flags=re.MULTILINE).strip().split("\n\n")[0]
    return re.split(r"(?<=\.) (?=[A-Z`])", " ".join(paragraph.split()))[0]


def read_header(path: Path) -> Header:
    header = Header(path.name)
    text = path.read_text()
    for comment, name in DOCUMENTED_FUNCTION.findall(text):
        header.summaries[name] = first_sentence(comment)

    text = COMMENT.sub("", text)
    header.constants = re.findall(r'^#define (\w+) +[^\s"]', text, re.MULTILINE)
    text = re.sub(
        r"^#if(?:def| defined\() ?__cplusplus.*?^#(?:endif|else)", "", text, flags=re.M | re.S
    )
    code = " ".join(re.sub(r"^#.*", "", text, flags=re.MULTILINE).split())

    for kind, tag, body, name in BRACED_TYPE.findall(code):
        if kind == "enum":
            header.constants += re.findall(r"(?:^|,)\s*(\w+)", body)
        else:
            header.structs[name or f"{kind} {tag.strip()}"] = read_fields(body)
    for part in BRACED_TYPE.sub("", code).split(";"):
        declaration = without_parameter_names(part.strip().replace("( ", "("))
        if declaration.startswith("typedef "):
            header.typedefs.append(declaration)
        elif function := re.search(r"(\w+)\(", declaration):
            header.functions[function[1]] = declaration
    return header


def read_headers(include_dir: Path) -> list[Header]:
    return [read_header(path) for path in sorted(include_dir.glob("gpumem/*.h"))]
