"""Another user's project file may tune a job, but runs nothing as you until you have accepted it."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from hvdlaunch.config import locations
from hvdlaunch.util import shell
from hvdlaunch.util.errors import HvdlaunchError, InputError
from hvdlaunch.util.files import write_atomically

# Text may be a command, a program, a library's path or a file to overwrite, except under these keys.
# Numbers and switches never are.
_INERT = (
    "description", "node", "scale", "network", "require", "check", "recovery", "hang", "targets",
    "horovod.log_level", "launch.launcher", "launch.controller", "launch.mpi", "launch.bind",
    "slurm.gpus_per_node", "slurm.gres", "slurm.gpu_request", "slurm.gpu_type", "slurm.mem",
    "slurm.partition", "slurm.account", "slurm.qos", "slurm.time", "slurm.constraint", "slurm.dependency",
    "slurm.exclude", "slurm.reservation",
)  # fmt: skip
_NAMES_A_PROFILE = ("profile", "extends", "partitions")


def other_owner(path: Path) -> int | None:
    """Of the file or of a link to it, unless that is you or root."""
    return next(
        (uid for uid in (path.lstat().st_uid, path.stat().st_uid) if uid not in (0, os.getuid())), None
    )


def commands_in(data: Mapping[str, Any], profiles: Collection[str]) -> dict[str, Any]:
    """The settings that amount to running code. `profiles` are those that can be named without a path."""
    return {
        key: value
        for key, value in _entries(data, "")
        if value and isinstance(value, str | list | tuple)
        if not (key.partition(".")[0] in _NAMES_A_PROFILE and str(value).strip().lower() in profiles)
    }


def require_accepted(path: Path, owner: int, commands: Mapping[str, Any]) -> None:
    if commands and not _receipt(path, commands).exists():
        raise InputError(
            f"{path} belongs to {_user(owner)}, and would run code as you:{in_lines(commands)}",
            f"if you trust it: hvdlaunch profile accept {shell.quote(str(path))}; "
            "or put a hvdlaunch.yaml of your own in a folder below it",
        )


def accept(path: Path, commands: Mapping[str, Any]) -> None:
    receipt = _receipt(path, commands)
    try:
        receipt.parent.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise HvdlaunchError(
            f"could not make {receipt.parent}: {error.strerror}", "check your quota"
        ) from None
    write_atomically(receipt, f"{path}\n", 0o600)


def in_lines(commands: Mapping[str, Any]) -> str:
    """Whole and escaped, so that nothing can hide from the reader."""
    return "".join(f"\n  {shell.comment(key)}: {json.dumps(value)}" for key, value in commands.items())


def _entries(data: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in data.items():
        if prefix + name not in _INERT:
            yield from (
                _entries(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
            )


def _receipt(path: Path, commands: Mapping[str, Any]) -> Path:
    import hashlib

    folder = os.path.realpath(path.parent)
    digest = hashlib.sha256(json.dumps([folder, commands], sort_keys=True).encode()).hexdigest()
    return locations.user_folder() / "accepted" / digest


def _user(uid: int) -> str:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
