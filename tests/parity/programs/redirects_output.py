"""Sends its output to a file of its own."""

import os
import sys

from rank import RANK

os.dup2(os.open(f"log.{RANK}", os.O_WRONLY | os.O_CREAT, 0o644), 1)
print("step 1")
sys.stdout.flush()
