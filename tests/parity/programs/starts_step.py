"""Rank 0 evaluates in a step of its own, and does not wait for it."""

import os
import subprocess

from rank import COPY, RANK, await_files

if RANK == 0:
    env = {name: os.environ[name] for name in ("PATH", "SLURM_CONF", "SLURM_JOB_ID")}
    nothing = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    step = ["srun", "--overlap", "-N1", "-n1", "sh", "-c", f"{COPY} >eval"]
    subprocess.Popen(step, env=env, start_new_session=True, **nothing)
await_files("eval", 1)
