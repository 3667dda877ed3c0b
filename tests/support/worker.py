"""A rank that does, in each attempt, what its arguments say. The last one holds for later attempts.

exit=N: leave with N.   save=N: wait for SIGUSR1, save, leave with N.   sleep=S: handle no signal.
raise: a bug.   late=N: as save, with the handler set only once the file `go` exists.
"""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

attempt = int(os.environ["HVDLAUNCH_ATTEMPT"])
action, _, number = sys.argv[min(attempt, len(sys.argv) - 1)].partition("=")
warnings = []


def write(event):
    name = f"{event}-{attempt}-{socket.gethostname()}-{os.getpid()}"
    Path(f".{name}").write_text(json.dumps({"host": socket.gethostname(), "warnings": len(warnings)}))
    Path(f".{name}").rename(name)


def handle():
    signal.signal(signal.SIGUSR1, lambda *_: warnings.append(True))


if action == "save":
    handle()
for variable in ("HOROVOD_TIMELINE", "HOROVOD_AUTOTUNE_LOG"):  # Horovod empties them as it starts
    Path(os.environ.get(variable, os.devnull)).write_text(str(attempt))
write("started")
if action == "late":
    while not Path("go").exists():
        time.sleep(0.05)
    handle()
if action in ("save", "late"):
    while not warnings:
        time.sleep(0.05)
    write("saved")
    while len(list(Path().glob(f"saved-{attempt}-*"))) < len(list(Path().glob(f"started-{attempt}-*"))):
        time.sleep(0.05)
elif action == "raise":
    raise ValueError("a bug")
elif action == "sleep":
    time.sleep(float(number))
sys.exit(0 if action == "sleep" else int(number))
