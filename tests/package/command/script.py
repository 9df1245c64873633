"""Allocates through a package, with the interpreter's lock released, as a framework does."""

import sys
import threading

import framework


def größe():
    for _ in range(20):
        framework.free(framework.allocate(1 << 20))
        framework.allocate(3 << 20)  # leaks


def in_thread():
    framework.allocate(5 << 20)  # in a thread


def main():
    größe()
    thread = threading.Thread(target=in_thread)
    thread.start()
    thread.join()
    # Each cell's code is likely to get the address of the one before.
    for cell in range(3):
        exec(compile("framework.allocate(7 << 20)", f"cell-{cell}-{sys.argv[1]}", "exec"))


main()
