"""Print the source files that match a pattern, for meson, which has no glob."""

import argparse
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folders", action="store_true", help="print each file's folder instead")
    parser.add_argument("pattern", help="relative to the source root")
    args = parser.parse_args()
    for path in sorted(ROOT.glob(args.pattern)):
        print((path.parent if args.folders else path).relative_to(ROOT))


if __name__ == "__main__":
    main()
