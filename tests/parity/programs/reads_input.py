"""Rank 0 reads its configuration from standard input."""

import sys

from rank import RANK, say

if RANK == 0:
    say(f"read {sys.stdin.read()!r}")
