"""`hvdlaunch logs`."""

from collections.abc import Collection, Iterator
from pathlib import Path

from hvdlaunch.jobs.log_reading import GrowingLog, RankFilter
from hvdlaunch.jobs.state import Status
from hvdlaunch.jobs.store import Stored
from hvdlaunch.util.console import remark
from hvdlaunch.util.errors import HvdlaunchError
from hvdlaunch.util.hostlist import fold_numbers
from hvdlaunch.workflows.following import waiting
from hvdlaunch.workflows.following.status import status_of, statuses


def log_lines(job: Stored, follow: bool, ranks: Collection[int] | None) -> Iterator[str]:
    """Of several files, each stretch of lines comes after a heading, as from `tail`."""
    logs: dict[str, GrowingLog] = {}
    wanted, shown = RankFilter(ranks or ()), None
    for status in waiting.follow(job) if follow else [_with_logs(job)]:
        paths = status.all_logs
        for path in paths:
            lines = logs.setdefault(path, GrowingLog(Path(path))).new_lines(follow and not status.finished)
            for line in wanted.pick(lines) if ranks else lines:
                if shown != path and len(paths) > 1:
                    yield f"==> {path} <==\n"
                shown = path
                yield line if len(paths) == 1 or line.endswith("\n") else f"{line}\n"
    if not any(log.path.exists() for log in logs.values()):
        _explain_missing(status)
    elif ranks and shown is None:
        yield from _unlabelled(job, ranks, wanted.seen)


def _with_logs(job: Stored) -> Status:
    """Slurm is asked only if the record does not lead to every log."""
    status = status_of(job)
    return status if all(Path(path).exists() for path in status.all_logs) else statuses([job])[0]


def _explain_missing(status: Status) -> None:
    if status.finished:
        raise HvdlaunchError(
            f"job {status.job_id} ({status.state}) has no log at {status.all_logs[0]}",
            "it never started, or the file was moved or is on a compute node's own disk",
        )
    remark(f"job {status.job_id} is {status.state} and has no log yet; --follow waits for it")


def _unlabelled(job: Stored, ranks: Collection[int], seen: Collection[int]) -> Iterator[str]:
    if seen:
        remark(f"no line is from rank {fold_numbers(ranks)}; there are lines from {fold_numbers(seen)}")
    elif 0 in ranks:
        remark("no line has a rank's label, as in a job of one rank, so this is the whole log")
        yield from log_lines(job, False, None)
    else:
        remark("no line has a rank's label; launch.label, or the launcher's own flag, adds them")
