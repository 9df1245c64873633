"""Hands the process over to the `gpumem` command that the wheel carries."""

import os
import signal
import sys
from pathlib import Path

from ._native import PREFIX


def given_environment() -> dict[bytes, bytes]:
    """In a C locale Python has added LC_CTYPE, which the user's program must not inherit."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    pairs = (entry.partition(b"=") for entry in entries)
    return {name: value for name, _, value in pairs if name}


def main() -> None:
    command = PREFIX / "bin" / "gpumem"
    # Python ignores these, and the command and what it runs would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command, ["gpumem", *sys.argv[1:]], given_environment())
    except OSError as error:
        sys.exit(f"gpumem: cannot run {command}: {error.strerror}")


if __name__ == "__main__":
    main()
