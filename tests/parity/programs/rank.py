"""What the programs share. They know nothing of hvdlaunch."""

import os
import time
from pathlib import Path

RANK = int(
    next(filter(None, map(os.environ.get, ("OMPI_COMM_WORLD_RANK", "RANK", "HOROVOD_RANK", "SLURM_PROCID"))))
)
PARTS = 6
COPY = f"for i in $(seq {PARTS}); do echo part $i; sleep 1; done"


def say(text):
    os.write(1, f"rank {RANK}: {text}\n".encode())


def save(parts=PARTS):
    with open(f"model.{RANK}", "w") as file:
        for part in range(1, parts + 1):
            print("part", part, file=file, flush=True)
            time.sleep(1)
    Path(f"saved.{RANK}").touch()


def await_files(pattern, count=2):
    while len(list(Path().glob(pattern))) < count:
        time.sleep(0.05)


def meet():
    """So that the ranks leave together: mpirun ends the others when one fails."""
    Path(f"ready.{RANK}").touch()
    await_files("ready.*")


def await_test():
    """The test acts once both ranks are ready, and then writes `go`."""
    meet()
    await_files("go", 1)
