"""Rank 0 prints every byte, one very long line, and no last newline."""

import sys

from rank import RANK

if RANK == 0:
    sys.stdout.buffer.write(bytes(range(256)) + b"\n" + b"y" * 3_000_000 + b"\nend")
