"""Hands the process over to the `gpumem` command that the wheel carries."""

import os
import signal
import sys

from ._native import PREFIX


def main() -> None:
    command = PREFIX / "bin" / "gpumem"
    # Python ignores these, and the command and what it runs would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command, ["gpumem", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"gpumem: cannot run {command}: {error.strerror}")


if __name__ == "__main__":
    main()
