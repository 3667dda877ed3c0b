"""A step that rank 0 starts fails, and srun says so. The training rests, and goes on."""

import os
import subprocess
import time

from rank import RANK, save

if RANK == 0:
    env = {name: os.environ[name] for name in ("PATH", "SLURM_CONF", "SLURM_JOB_ID")}
    subprocess.run(["srun", "--overlap", "-N1", "-n1", "false"], env=env, stdin=subprocess.DEVNULL)
time.sleep(14)
save(1)
