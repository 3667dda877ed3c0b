"""The files that Slurm and Horovod will overwrite for a job. A slip in their names must cost no file."""

import os
import re
from pathlib import Path

from hvdlaunch.backends.slurm.sbatch import asked
from hvdlaunch.model.plan import Plan
from hvdlaunch.model.settings.horovod import HorovodSettings
from hvdlaunch.util.files import Kind, check_replaceable

# Anything may be in a log, so this goes by what is plainly something else.
_NEVER_A_LOG = (
    ".py", ".sh", ".sbatch", ".slurm", ".ipynb", ".yaml", ".yml", ".toml", ".lock",
    ".pt", ".pth", ".ckpt", ".safetensors", ".h5", ".npy", ".npz", ".parquet", ".sif", ".sqsh",
)  # fmt: skip


def check_horovods_files(horovod: HorovodSettings) -> None:
    for name, kind, start in (
        (horovod.timeline, "a Horovod timeline", rb'\[\s*(\]?\s*\Z|\{"(name": "process_|ph": ))'),
        (horovod.autotune_log, "a log of Horovod's autotuner", rb"hierarchical_allreduce,"),
    ):
        if name and name != "DYNAMIC":
            check_replaceable(Path(name), Kind(kind, re.compile(start).match))


def check_logs(plan: Plan) -> None:
    for option in ("output", "error"):
        if name := asked(plan, option):
            _check_log(Path(asked(plan, "chdir") or "", name), plan.command[0])


def _check_log(path: Path, program: str) -> None:
    is_other = path.suffix.lower() in _NEVER_A_LOG or os.path.realpath(path) == os.path.realpath(program)
    check_replaceable(path, Kind("a log", lambda start: not is_other and not start.startswith(b"#!/")))
