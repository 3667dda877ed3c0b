"""`hvdlaunch lock`: where a lock's content comes from, and saving it."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from hvdlaunch.checks.grouping import group_lines, group_nodes
from hvdlaunch.checks.lock_drift import node_lock, snapshot
from hvdlaunch.checks.lock_edits import comments_in, with_edits
from hvdlaunch.checks.lock_file import read_lock, write_lock
from hvdlaunch.checks.software_components import FRAMEWORKS
from hvdlaunch.checks.software_program import CHOOSE_ENVIRONMENT
from hvdlaunch.checks.software_versions import disagreements
from hvdlaunch.checks.subject import Subject
from hvdlaunch.model.layout import Host
from hvdlaunch.model.lock import Lock
from hvdlaunch.model.program import Program
from hvdlaunch.model.spec import JobSpec
from hvdlaunch.util.console import warn
from hvdlaunch.util.errors import HvdlaunchError, InputError
from hvdlaunch.util.files import read_text

_NEVER_LOST = ("horovod", *FRAMEWORKS)


def from_nodes(spec: JobSpec, hosts: Sequence[Host]) -> Lock:
    """Of the present allocation, else of `hosts`, else of this machine."""
    from hvdlaunch.workflows.launch.session import Session

    # With checks off, the probe would leave out the driver and the firmware.
    settings = replace(spec.settings, check=replace(spec.settings.check, mode="fail"))
    with Session(replace(spec, settings=settings), Program(), hosts, stage=False) as session:
        subject = session.subject()
    _require_one_stack(subject)
    software = subject.nodes[0].software
    if not software.horovod and not software.frameworks:
        warn(f"{software.python} has neither Horovod nor a framework\n  fix: {CHOOSE_ENVIRONMENT}")
    elif software.horovod and software.horovod.missing_libraries:
        missing = ", ".join(software.horovod.missing_libraries)
        warn(f"{missing} is not found here, so it is left out\n  fix: add --load MODULE, or -N 1")
    return snapshot(subject)


def _require_one_stack(subject: Subject) -> None:
    silent = [(node.name, node.software.error) for node in subject.nodes if node.software.error]
    if silent:
        errors = group_lines(group_nodes(silent))
        raise HvdlaunchError("\n  ".join(["the interpreter gave no answer", *errors]), CHOOSE_ENVIRONMENT)
    locks = {node.name: node_lock(node, {}) for node in subject.nodes}
    tables = {name: lock.packages | lock.stack for name, lock in locks.items()}
    if lines := [f"{name}: {'; '.join(group_lines(groups))}" for name, groups in disagreements(tables)]:
        raise HvdlaunchError(
            "\n  ".join(["the nodes do not agree, so there is no one stack to lock", *lines]),
            "leave the odd nodes out with --exclude",
        )


def from_job(job: str) -> Lock:
    from hvdlaunch.jobs import store

    path = store.find(job).lock_path()
    if not path.is_file():
        raise InputError(
            f"job {job} has not recorded its software", "it does so once its nodes have answered"
        )
    lock = read_lock(path)
    if not lock.stack:
        raise InputError(
            f"job {job} ran a wrapper or a Python that gave no answer, so its packages are not known",
            "lock its environment with `hvdlaunch lock -N 1 --python PATH`",
        )
    return lock


def previous_lock(path: Path) -> Lock | None:
    """What writing to `path` would replace. A file that cannot be read as a lock is left alone."""
    if not path.is_file() or not path.stat().st_size:
        return None
    try:
        return read_lock(path)
    except InputError as error:
        raise InputError(
            f"{path} is there, and is not a lock that can be read, so it is left alone:\n  {error.message}",
            "correct it or delete it, or name another file with --lock",
        ) from None


def save(path: Path, new: Lock) -> Lock:
    """Returns what was written. The file is read again, since it may have been edited during the wait."""
    old = previous_lock(path)
    if old is None:
        write_lock(path, new)
        return new
    if lost := [name for name in _NEVER_LOST if name in old.stack and name not in new.stack]:
        raise HvdlaunchError(
            f"{path} is left alone: it holds {' and '.join(lost)}, and the new lock would not\n"
            f"  locked: {old.interpreter or 'unknown'}\n  found:  {new.interpreter or 'unknown'}",
            "name the job's environment with --venv, --conda, --load, --container or --python; "
            "if the loss is meant, delete those lines first",
        )
    comments = comments_in(read_text(path))
    new = with_edits(new, old, comments)
    write_lock(path, new, comments)
    return new
