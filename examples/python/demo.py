"""Two processes allocate with ncclMemAlloc, and each reads and writes the other's buffer.

Run it with `python demo.py`, or without a GPU: `gpumem run --sim -- python demo.py`.
"""

import multiprocessing
import sys
from multiprocessing.connection import Connection

import gpumem

SIZE = 4 << 20


def pattern(seed: int) -> bytes:
    return bytes((seed + index) % 251 for index in range(256)) * (SIZE // 256)


def rank_main(rank: int, peer: Connection) -> None:
    with gpumem.allocate(SIZE) as mine:
        mine.write(pattern(rank))
        peer.send(gpumem.export_buffer(mine))
        with gpumem.import_buffer(peer.recv()) as theirs:
            if theirs.read() != pattern(1 - rank):
                sys.exit(f"rank {rank} read wrong data")
            theirs.write(pattern(100 + rank))
        # Neither rank may check or free its buffer before the other has finished with it.
        peer.send("done")
        peer.recv()
        if mine.read() != pattern(101 - rank):
            sys.exit(f"rank {rank} did not get its peer's write")
    print(f"rank {rank}: read and wrote its peer's {SIZE >> 20} MiB; every byte is right")


def main() -> None:
    # A forked child cannot use CUDA once its parent has.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=rank_main, args=(1, theirs), daemon=True)
    child.start()
    theirs.close()
    rank_main(0, ours)
    child.join()
    if child.exitcode != 0:
        sys.exit("rank 1 failed")
    print("The demo passed.")


if __name__ == "__main__":
    main()
