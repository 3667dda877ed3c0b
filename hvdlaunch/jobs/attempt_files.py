"""Horovod empties its timeline and its autotune log at each start. Each task and attempt keeps its own."""

import itertools
import os
import re
from collections.abc import Mapping

from msgspec.structs import replace

from hvdlaunch.model.spec import JobSpec
from hvdlaunch.planning.horovod_env import VARIABLES
from hvdlaunch.util.console import remark, warn

_FIELDS = ("timeline", "autotune_log")


def own_files(
    spec: JobSpec, env: dict[str, str], task: int | None, attempt: int, is_program: bool
) -> tuple[JobSpec, dict[str, str]]:
    """Gives an array's task names of its own, and moves aside what an earlier attempt wrote.

    Only in a program's job must all tasks have the same names. In a user's script, the shell may have made
    them differ, and later lines may read the files.
    """
    for field in _FIELDS:
        name, settings = VARIABLES[field], spec.settings
        if task is not None:
            horovod = replace(
                settings.horovod, **_own({field: getattr(settings.horovod, field)}, field, task, is_program)
            )
            settings = replace(settings, horovod=horovod)
        if task is not None and is_program:
            settings = replace(settings, env=settings.env | _own(settings.env, name, task, True))
            env = env | _own(env, name, task, True)
        spec = replace(spec, settings=settings)
        asked = getattr(settings.horovod, field)
        path = (
            asked if f"horovod.{field}" in spec.explicit else env.get(name) or settings.env.get(name) or asked
        )
        if attempt > 1 and path and _is_file(path):
            _move_aside(path, attempt - 1)
    return spec, env


def _own(paths: Mapping[str, str | None], key: str, task: int, is_shared: bool) -> dict[str, str]:
    path = paths.get(key)
    if not path or not _is_file(path) or (not is_shared and str(task) in re.findall("[0-9]+", path)):
        return {}
    return {key: _suffixed(path, f"_{task}")}


def _is_file(path: str) -> bool:
    return path != "DYNAMIC" and not re.match(r"/dev/(?!shm/)|/proc/", path)


def _suffixed(path: str, suffix: str) -> str:
    stem, extension = os.path.splitext(path)
    return f"{stem}{suffix}{extension}"


def _move_aside(path: str, attempt: int) -> None:
    """The name that was asked for stays that of the latest attempt."""
    path = os.path.realpath(path) if os.path.islink(path) else path
    names = (_suffixed(path, f".attempt-{attempt}" + f".{n}" * (n > 1)) for n in itertools.count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    if os.path.isfile(path):
        try:
            os.replace(path, kept)
            remark(f"the earlier {path} is now {kept}")
        except OSError as error:
            warn(f"the earlier {path} will be overwritten, since it cannot be moved: {error.strerror}")
