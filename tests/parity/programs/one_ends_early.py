"""Rank 1 is done long before rank 0."""

import time

from rank import RANK, save

if RANK == 0:
    time.sleep(12)
    save(1)
