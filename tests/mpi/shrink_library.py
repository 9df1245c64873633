"""Copy only what the loader maps of a 64-bit ELF library: shrink_library.py FROM TO.

The libraries in wheels have been rewritten by patchelf, and `strip` leaves those unloadable.
"""

import struct
import sys
from pathlib import Path

PT_LOAD = 1
PAGE = 4096
PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
# These are offsets in the file's header, and in a program header.
E_PHOFF, E_SHOFF, E_PHNUM, E_SHNUM, P_OFFSET = 32, 40, 56, 60, 8


def shrink(library: bytes) -> bytearray:
    (table,) = struct.unpack_from("<Q", library, E_PHOFF)
    (count,) = struct.unpack_from("<H", library, E_PHNUM)
    places = [table + index * PROGRAM_HEADER.size for index in range(count)]
    headers = [PROGRAM_HEADER.unpack_from(library, place) for place in places]
    loaded = sorted((at, size) for kind, _, at, _, _, size, _, _ in headers if kind == PT_LOAD)

    shrunk = bytearray()
    shifts = {}
    for start, size in loaded:
        # A segment moves by whole pages, since its offset and its address must agree within one.
        shifts[start] = max(0, start - len(shrunk)) // PAGE * PAGE
        shrunk += library[len(shrunk) + shifts[start] : start + size]

    def moved(offset: int) -> int:
        return offset - shifts[max(start for start in shifts if start <= offset)]

    for place, (_, _, offset, *_) in zip(places, headers, strict=True):
        struct.pack_into("<Q", shrunk, moved(place) + P_OFFSET, moved(offset))
    struct.pack_into("<Q", shrunk, E_PHOFF, moved(table))
    # The section headers are gone: their offset, their number and the index of their names.
    struct.pack_into("<Q", shrunk, E_SHOFF, 0)
    struct.pack_into("<HH", shrunk, E_SHNUM, 0, 0)
    return shrunk


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(shrink(Path(sys.argv[1]).read_bytes()))
