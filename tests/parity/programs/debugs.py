"""Rank 0 stops in pdb."""

from rank import RANK, say

loss = 6
if RANK == 0:
    breakpoint()
say("went on")
