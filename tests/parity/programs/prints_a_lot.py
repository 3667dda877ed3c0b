"""Rank 0 prints as many lines as the argument says."""

import sys

from rank import RANK

if RANK == 0:
    for number in range(int(sys.argv[1])):
        print(f"line {number:07d} " + "x" * 86)
    print("LAST", file=sys.stderr)
