"""The files that Slurm and Horovod will overwrite for a job. A slip in their names must cost no file."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from hvdlaunch.backends.slurm.sbatch import asked
from hvdlaunch.model.plan import Plan
from hvdlaunch.model.settings.horovod import HorovodSettings
from hvdlaunch.util.files import Kind, check_replaceable

# Anything may be in a log, so this goes by what is plainly something else.
_NEVER_A_LOG = (
    ".py", ".sh", ".sbatch", ".slurm", ".ipynb", ".yaml", ".yml", ".toml", ".lock",
    ".pt", ".pth", ".ckpt", ".safetensors", ".h5", ".npy", ".npz", ".parquet", ".sif", ".sqsh",
    ".bash", ".zsh", ".pl", ".jl", ".c", ".cc", ".cpp", ".cu", ".h", ".so", ".mk", ".md", ".rst", ".tex",
    ".cfg", ".conf", ".ini", ".env", ".bin", ".onnx", ".gguf", ".keras", ".pb", ".pkl", ".pickle", ".joblib",
    ".hdf5", ".nc", ".mat", ".arrow", ".feather", ".tfrecord", ".tfrecords", ".db", ".sqlite", ".xlsx",
    ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".pdf", ".png", ".jpg", ".jpeg", ".wav", ".mp4",
    "makefile", "dockerfile", "snakefile", "readme", "license", ".bashrc", ".bash_profile", ".gitignore",
)  # fmt: skip
_DATA = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xml")
_SAYS_LOG = re.compile(r"(?<![a-z])(logs?|stdout|stderr)(?![a-z])|\.(out|err|txt|[oe][0-9]*)$")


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
            _check_log(Path(asked(plan, "chdir") or "", name), plan.command)


def _check_log(path: Path, command: Sequence[str]) -> None:
    name, target = path.name.lower(), os.path.realpath(path)
    ending, says_log = path.suffix.lower() or name, bool(_SAYS_LOG.search(name))

    def may_be_log(start: bytes) -> bool:
        if ending in _NEVER_A_LOG or target == os.path.realpath(command[0]):
            return False
        if says_log:
            return True
        if ending in _DATA:
            return _was_a_log(target)
        # After `cat "$0"` a log starts as a script does, but nobody runs it.
        is_run = os.access(path, os.X_OK) or target in map(os.path.realpath, command)
        return not (is_run and start.startswith((b"#!", b"\x7fELF")))

    check_replaceable(path, Kind("a log", may_be_log))


def _was_a_log(target: str) -> bool:
    """A job that prints a table may be run again."""
    from hvdlaunch.jobs import store

    records = (stored.record for stored in store.newest_first())
    logs = (Path(each.workdir, name) for each in records for name in (each.output, each.error) if name)
    return target in map(os.path.realpath, logs)
