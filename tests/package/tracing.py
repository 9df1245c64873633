"""Builds programs, traces them on the simulator, and reads their reports."""

import json

from support import ROOT, STRICT, attempt, run, sdk_includes

SOURCES = ROOT / "tests" / "package" / "command"


def line_of(mark, source="sites.c"):
    """The number of the line that ends in this comment."""
    lines = (SOURCES / source).read_text().splitlines()
    [number] = [
        n for n, text in enumerate(lines, 1) if text.endswith((f"/* {mark} */", f"# {mark}"))
    ]
    return number


class Workshop:
    def __init__(self, prefix, folder):
        self.command, self.folder = prefix / "bin" / "gpumem", folder
        self.sim = prefix / "lib" / "gpumem" / "sim"

    def build(self, *flags, name="sites", source="sites.c", runtime="-lcudart"):
        optimised = ["-O2", "-g", "-fomit-frame-pointer", f"-I{ROOT / 'include'}"]
        libraries = [
            f"-L{self.sim}",
            f"-Wl,-rpath-link,{self.sim}",
            *runtime.split(),
            "-ldl",
            "-lpthread",
            "-lm",
        ]
        path = self.folder / name
        run(
            "cc",
            *STRICT,
            *sdk_includes(),
            *optimised,
            *flags,
            SOURCES / source,
            "-o",
            path,
            *libraries,
        )
        return path

    def build_accounts(self):
        return self.build(name="accounts", source="accounts.c", runtime="-lcudart -l:libcuda.so.1")

    def trace(self, *command, flags=(), env=None):
        launcher = [self.command, "run", "--sim", "--trace", "job.trace", *flags, "--"]
        return run(*launcher, *command, cwd=self.folder, env=env)

    def report(self, *options):
        return attempt(self.command, "report", ".", *options, cwd=self.folder)

    def findings(self, *options):
        return json.loads(self.report("--json", *options).stdout)
