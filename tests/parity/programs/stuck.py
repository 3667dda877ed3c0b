"""Rank 1 fails. With `thread`, a thread keeps it from ever exiting. Rank 0 waits beside two children."""

import subprocess
import sys
import threading
import time

from rank import RANK, meet

if RANK == 0:
    nothing = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.Popen(["sleep", "600"], **nothing)
    outlives = "until [ -s ../status ]; do sleep 0.2; done; echo outlived >detached"
    subprocess.Popen(["sh", "-c", outlives], start_new_session=True, **nothing)
meet()
if RANK == 0:
    time.sleep(600)
if sys.argv[1:] == ["thread"]:
    threading.Thread(target=threading.Event().wait).start()
sys.exit(7)
