"""Make a system root in which qemu-user 7 can run programs with pages of 64 KiB.

glibc's loader allocates from the rest of its own last page, but qemu clears that page only as far
as the next 4 KiB. So this root has a copy of the loader whose last segment fills the page.
"""

import argparse
import shutil
import struct
from pathlib import Path

LOADER = "ld-linux-aarch64.so.1"
PAGE = 64 << 10
PT_LOAD = 1
# These are p_type, p_flags, p_offset, p_vaddr, p_paddr, p_filesz, p_memsz and p_align.
SEGMENT = struct.Struct("<IIQQQQQQ")


def fill_last_page(elf: bytearray) -> None:
    (table,) = struct.unpack_from("<Q", elf, 32)
    (count,) = struct.unpack_from("<H", elf, 56)
    places = (table + index * SEGMENT.size for index in range(count))
    last = max(place for place in places if SEGMENT.unpack_from(elf, place)[0] == PT_LOAD)
    *start, address, physical, file_size, size, alignment = SEGMENT.unpack_from(elf, last)
    size += -(address + size) % PAGE
    SEGMENT.pack_into(elf, last, *start, address, physical, file_size, size, alignment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("folders", type=Path, nargs="+", help="of libraries, with glibc's first")
    args = parser.parse_args()

    lib = args.root / "lib"
    shutil.rmtree(lib, ignore_errors=True)
    lib.mkdir(parents=True)
    for folder in args.folders:
        for library in folder.glob("lib*.so.*"):
            (lib / library.name).symlink_to(library)
    loader = bytearray((args.folders[0] / LOADER).read_bytes())
    fill_last_page(loader)
    (lib / LOADER).write_bytes(loader)


if __name__ == "__main__":
    main()
