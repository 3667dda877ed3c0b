"""`hvdlaunch submit`: queue a Plan, once, with its record."""

import contextlib
import itertools
import os
import time
from pathlib import Path
from typing import Any

import msgspec

from hvdlaunch import __version__
from hvdlaunch.backends.slurm import sbatch
from hvdlaunch.jobs import store
from hvdlaunch.jobs.log_files import expand, user_name
from hvdlaunch.jobs.record import RECORD_VERSION, Record
from hvdlaunch.jobs.store import Stored
from hvdlaunch.model.plan import Plan
from hvdlaunch.planning.program import describe
from hvdlaunch.util import shell
from hvdlaunch.util.console import warn
from hvdlaunch.util.errors import HvdlaunchError, InputError
from hvdlaunch.workflows.lock import refuse_drift_before_queueing
from hvdlaunch.workflows.submission import unconfirmed
from hvdlaunch.workflows.submission.admission import withdraw_if_hopeless

_VARIABLES = {"job-name": "JOB_NAME", "output": "OUTPUT", "error": "ERROR", "array": "ARRAY_INX"}


def submit(plan: Plan) -> Stored:
    """The record comes first, so that a job is never without one, wherever this process is killed."""
    if plan.kind == "program":
        refuse_drift_before_queueing(plan.spec, describe(plan.command, plan.spec.settings.python))
    record = _record(plan)
    _make_log_folders(record)
    if earlier := unconfirmed.earlier_job(plan):
        return earlier
    stored = _store(plan, record)
    if stored is None:
        job, _, cluster = sbatch.queue(plan).partition(";")
        record = msgspec.structs.replace(record, job=job, cluster=cluster or None, script="/dev/stdin")
        stored = Stored(store.NOWHERE, record)
    else:
        try:
            _queue(plan, stored)
        finally:
            with contextlib.suppress(HvdlaunchError):
                _complete(plan, stored)
    withdraw_if_hopeless(plan, stored)
    return stored


def _queue(plan: Plan, stored: Stored) -> None:
    told = {store.FOLDER_VARIABLE: str(stored.folder)}
    try:
        job, _, cluster = sbatch.queue(plan, stored.folder / store.SCRIPT_NAME, told).partition(";")
    except sbatch.Unconfirmed as error:
        unconfirmed.settle(plan, stored, error)
        return
    except HvdlaunchError:
        stored.delete()
        raise
    try:
        stored.confirm(job, cluster or None)
    except HvdlaunchError as error:  # `status` finds the job by its script's path all the same
        warn(error.message)


def _asked(plan: Plan, name: str) -> str | None:
    """As sbatch decides: its arguments, then its variables, then the script."""
    given = [word.partition("=")[2] for word in plan.sbatch_args if word.startswith(f"--{name}=")]
    variable = os.environ.get(f"SBATCH_{_VARIABLES[name]}") if name in _VARIABLES else None
    return given[-1] if given else variable or plan.directive(name)


def _record(plan: Plan) -> Record:
    supervised = plan.kind == "program" and "HVDLAUNCH_PLAN" in plan.script
    return Record(
        RECORD_VERSION,
        __version__,
        plan.kind if supervised or plan.kind == "script" else "plain",
        _asked(plan, "job-name") or store.SCRIPT_NAME,
        shell.join(_without_secrets(plan.command)),
        os.path.abspath(_asked(plan, "chdir") or ""),
        time.time(),
        cluster=_asked(plan, "clusters") if "," not in (_asked(plan, "clusters") or "") else None,
        summary=plan.summary,
        output=_asked(plan, "output"),
        error=_asked(plan, "error"),
        array=_asked(plan, "array") is not None,
        sweep=plan.spec.sweep,
    )


def _store(plan: Plan, record: Record) -> Stored | None:
    """Where the usual folder is full or read-only, the working directory serves: the log goes there too."""
    problems: list[str] = []
    for root in (store.main_root(), Path(store.SPARE_ROOT).absolute()):
        try:
            stored = store.create(root, record, {store.SCRIPT_NAME: plan.script})
        except HvdlaunchError as error:
            problems.append(error.message)
            continue
        if problems:
            warn(
                f"{problems[0]}; the record is in {root}, where `status` and `logs` find it from this "
                "folder and below\n  fix: set HVDLAUNCH_RECORDS to a shared folder that you can write to"
            )
        return stored
    warn(
        f"{'; '.join(problems)}; the job is queued without a record, so follow it with squeue"
        "\n  fix: make room, or set HVDLAUNCH_RECORDS to a shared folder that you can write to"
    )
    return None


def _complete(plan: Plan, stored: Stored) -> None:
    """The rest of the record, which need not hold the job up. sbatch has read the script by now."""
    if not stored.folder.exists():
        return
    if (public := _without_secrets(plan.script)) != plan.script:
        stored.save(store.SCRIPT_NAME, public)
    about = {name: getattr(plan, name) for name in ("shape", "sbatch_args", "script_args", "remarks")}
    about["spec"] = msgspec.structs.replace(plan.spec, sweep=None)
    stored.save("plan.json", {"version": RECORD_VERSION, **_without_secrets(msgspec.to_builtins(about))})


def _without_secrets(value: Any) -> Any:
    """A user's own script, set-up line or arguments may spell one out."""
    from hvdlaunch.util.secrets import REMOVED, redact

    if isinstance(value, dict):
        return {name: _without_secrets(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        words = [_without_secrets(each) for each in value]
        for index, (flag, word) in enumerate(itertools.pairwise(words), 1):
            if str(flag).startswith("--") and redact(f"{flag} {word}", {}) == f"{flag} {REMOVED}":
                words[index] = REMOVED
        return words
    return redact(value, os.environ) if isinstance(value, str) else value


def _make_log_folders(record: Record) -> None:
    """Slurm ends a job whose log it cannot open, and has nowhere to say so."""
    for name, pattern in (("output", record.output), ("error", record.error)):
        folder = os.path.dirname(expand(pattern or "", {"x": record.name, "u": user_name()}))
        if folder and "%" not in folder:
            try:
                os.makedirs(os.path.join(record.workdir, folder), exist_ok=True)
            except OSError as error:
                raise InputError(
                    f"--{name}: cannot create {folder}: {error.strerror}", "choose another"
                ) from None
