"""Starts a detached upload of its logs, and fails."""

import subprocess
import sys

from rank import COPY, RANK, meet

nothing = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
subprocess.Popen(["sh", "-c", f"{COPY} >copy.{RANK}"], start_new_session=True, **nothing)
meet()
sys.exit(5)
