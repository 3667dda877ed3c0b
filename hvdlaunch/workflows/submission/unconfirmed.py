"""When sbatch gets no answer, the job may be queued all the same. It must never be queued twice."""

import contextlib
import os
import time
import zlib

from hvdlaunch.jobs import store
from hvdlaunch.jobs.store import Stored
from hvdlaunch.model.plan import Plan
from hvdlaunch.util.console import remark
from hvdlaunch.util.errors import HvdlaunchError, LaunchError

REMEMBERED_SECONDS = 3600  # for this long, even a job that has ended stands for a repeated command

_PAUSES = (0, 2)  # a controller that has just come back may answer squeue before it reads sbatch's request


def settle(plan: Plan, stored: Stored, error: LaunchError) -> None:
    """Finds the job in the queue, or raises and leaves a mark for the next `submit`."""
    remark("sbatch got no answer; looking for the job in the queue")
    stored.link(_mark(plan))
    with contextlib.suppress(HvdlaunchError):
        for pause in _PAUSES:
            time.sleep(pause)
            _is_active(stored)
            if stored.record.job:
                _unmark(plan, stored)
                return
    raise LaunchError(
        error.message,
        "run the same command again, which takes over the job if Slurm has it; or see `hvdlaunch status`",
    )


def earlier_job(plan: Plan) -> Stored | None:
    """The job that an unanswered `submit` of the very same plan did queue."""
    stored = next(filter(None, (store.load(root / _mark(plan)) for root in store.roots())), None)
    if stored is None:
        return None
    try:
        active = _is_active(stored)
    except HvdlaunchError as error:
        raise LaunchError(
            f"{error.message}, and an earlier submit may have queued this job; nothing was queued now",
            error.fix,
        ) from None
    _unmark(plan, stored)
    if stored.record.job and (active or time.time() - stored.record.submitted < REMEMBERED_SECONDS):
        remark(f"the earlier submit that got no answer did queue job {stored.label}; it is not queued again")
        return stored
    return None


def _is_active(stored: Stored) -> bool:
    """Also writes the job's id into the record, if Slurm has the job."""
    from hvdlaunch.workflows.following.status import ask_slurm

    return any(not row.finished for row in (ask_slurm([stored])[0] or {}).values())


def _mark(plan: Plan) -> str:
    what = os.fsencode(repr((plan.script, plan.sbatch_args, plan.script_args, os.getcwd())))
    return f"unconfirmed-{zlib.crc32(what):08x}{zlib.adler32(what):08x}"


def _unmark(plan: Plan, stored: Stored) -> None:
    with contextlib.suppress(OSError):
        (stored.folder.parent / _mark(plan)).unlink()
