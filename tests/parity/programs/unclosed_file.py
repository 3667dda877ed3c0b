"""Leaves its metrics in a buffer, for the interpreter to write as it ends."""

import sys

from rank import RANK, meet

metrics = open(f"metrics.{RANK}", "w")  # noqa: SIM115
metrics.write("loss 0.1\n")
meet()
sys.exit(0)
