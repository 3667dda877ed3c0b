"""Starts workers by the method that the argument names."""

import multiprocessing
import sys

from rank import say


def load(index):
    return index * index


if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        say(f"loaded {sum(pool.map(load, range(10)))}")
