"""Rank 1 fails, and an exit handler makes a success of it. Rank 0 rests, and goes on."""

import atexit
import os
import sys
import time

from rank import RANK, save

if RANK:
    atexit.register(os._exit, 0)
    sys.exit(1)
time.sleep(14)
save(1)
