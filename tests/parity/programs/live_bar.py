"""Rank 0 draws a bar, and finishes it only once the test has seen it."""

import sys

from rank import RANK, await_files

if RANK == 0:
    sys.stderr.write("\rstep 1/2")
    sys.stderr.flush()
    await_files("go", 1)
    sys.stderr.write("\rstep 2/2\n")
