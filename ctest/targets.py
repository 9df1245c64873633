"""Print the suite's build targets, so that meson and CMake build the same thing.

Each output line is KIND|NAME|SOURCES|COMPILE FLAGS|LINK FLAGS|DEPENDENCIES, with tabs between the
items of a field. docs/testing.md describes the targets.txt files that are the input.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent
USUAL_LIBRARIES = "support harness gpumem cudart cuda"


def declarations() -> Iterator[tuple[Path, str]]:
    """Yield each target's folder and line. A folder of cases may do without a targets.txt."""
    groups = sorted(folder for folder in (ROOT / "cases").glob("*") if folder.is_dir())
    for folder in [ROOT, *groups]:
        table = folder / "targets.txt"
        if not table.exists():
            yield folder, f"program cases-{folder.name} : *.c : {USUAL_LIBRARIES}"
            continue
        for line in table.read_text().splitlines():
            if line.strip() and not line.startswith("#"):
                yield folder, line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("build", "lib", "sim", "cuda"):
        parser.add_argument(f"--{name}-dir", type=Path, required=True)
    parser.add_argument("--nccl-dir", default="", help="without it, NCCL's targets are left out")
    args = parser.parse_args()

    includes = [
        f"-I{ROOT / 'harness'}",
        f"-I{ROOT / 'support'}",
        f"-isystem{args.cuda_dir}/include",
    ]
    # NVIDIA's runtime comes before the simulator's; only the driver is linked from the simulator.
    folders = [args.build_dir, args.lib_dir, args.cuda_dir / "lib", args.cuda_dir / "lib64"]
    folders.append(args.sim_dir)
    if args.nccl_dir:
        includes.append(f"-isystem{args.nccl_dir}/include")
        folders.append(Path(args.nccl_dir) / "lib")
    link_start = [f"-L{folder}" for folder in folders]
    link_start += ["-Wl,--no-as-needed", "-Wl,--enable-new-dtags"]
    link_end = ["-pthread", "-ldl", "-lm", "-lrt"]
    outside = {
        "cuda": "-l:libcuda.so.1",
        "cudart": "-l:libcudart.so.13",
        "cudart_static": "-l:libcudart_static.a",
        "sim_cudart_static": str(args.sim_dir / "libcudart_static.a"),
        "nccl": "-l:libnccl.so.2",
    }

    built = set()
    for folder, line in declarations():
        (kind, name), patterns, words = (field.split() for field in line.split(":"))
        if "nccl" in words and not args.nccl_dir:
            continue
        sources = [str(path) for pattern in patterns for path in sorted(folder.glob(pattern))]
        flags = [word for word in words if word.startswith("-")]
        libraries = [word for word in words if word not in flags]
        fields = [
            [kind],
            [name],
            sources,
            ["-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", *includes, *flags],
            [*link_start, *(outside.get(word, f"-l{word}") for word in libraries), *link_end],
            [word for word in libraries if word in built],
        ]
        print("|".join("\t".join(field) for field in fields))
        built.add(name)


if __name__ == "__main__":
    main()
