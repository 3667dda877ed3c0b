"""Rank 0, or the one that the argument names, asks a question."""

import sys

from rank import RANK, say

if int((sys.argv[1:] or [0])[0]) == RANK:
    say(f"heard {input('resume? ')}")
