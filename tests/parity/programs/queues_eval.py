"""Rank 0 queues an evaluation on its own node, which is still running when the training ends."""

import os
import subprocess

from rank import RANK, await_files

if RANK == 0:
    ours = ("SLURM_", "OMPI_", "PMIX_")
    env = {
        name: text for name, text in os.environ.items() if not name.startswith(ours) or name == "SLURM_CONF"
    }
    job = "touch evaluating; until [ -e ../status ]; do sleep 0.2; done; sleep 2; echo done >eval"
    options = ["--quiet", "-n1", "-w", os.uname().nodename, "-o", "/dev/null", "--wrap", job]
    subprocess.run(["sbatch", *options], env=env, check=True)
await_files("evaluating", 1)
