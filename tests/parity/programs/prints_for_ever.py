"""Prints until nobody reads."""

import time

from rank import RANK

for step in range(600):
    if RANK == 0:
        print("step", step, flush=True)
    time.sleep(0.02)
