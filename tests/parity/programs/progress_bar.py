"""Rank 0 draws a bar, as tqdm does."""

import sys
import time

from rank import RANK

if RANK == 0:
    for step in range(5):
        sys.stderr.write(f"\rstep {step}/5")
        sys.stderr.flush()
        time.sleep(0.2)
    print(file=sys.stderr)
