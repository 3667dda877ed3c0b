"""Rank 0 copies its checkpoint away in the background, and ends."""

import subprocess

from rank import COPY, RANK

if RANK == 0:
    subprocess.Popen(["sh", "-c", f"{COPY} >copy"])
