"""Following a job to its end: the record is read often, and Slurm is asked ever more rarely."""

import time
from collections.abc import Iterator

from hvdlaunch.backends.slurm.queue import NoAnswer
from hvdlaunch.jobs.state import Status
from hvdlaunch.jobs.store import Stored
from hvdlaunch.util.console import warn
from hvdlaunch.workflows.following.status import (
    Rows,
    ask_slurm,
    elsewhere,
    may_have_more_tasks,
    task_status,
    tasks_of,
    whole_status,
)

MAX_SLURM_GAP_SECONDS = 60

_SHORTEST_GAP = 0.4
_GAP_WHILE_REPORTING = 10  # a running program job will record its own end
_FEW_TRIALS = 20  # past these, reading the records is held to a tenth of a CPU


def slurm_gap(calls: int, quiet_seconds: float) -> float:
    """Grows with the calls so far, and with the time since anything changed."""
    return min(MAX_SLURM_GAP_SECONDS, max(_SHORTEST_GAP * 1.1 ** min(calls, 100), quiet_seconds / 4))


def follow(job: Stored) -> Iterator[Status]:
    """The job's status at each look. The last one is finished."""
    follower, began = _Follower(job), time.monotonic()
    while True:
        before = time.process_time()
        yield (status := follower.look())
        if status.finished:
            return
        cost = time.process_time() - before if len(status.trials) > _FEW_TRIALS else 0
        time.sleep(max(min(1, 0.05 + (time.monotonic() - began) / 200), 10 * cost))


class _Follower:
    def __init__(self, job: Stored) -> None:
        self._job = job
        self._finished: dict[int | None, Status] = {}
        self._rows: Rows | None = None
        self._calls = 0
        self._answering = True
        self._asked = self._changed = time.monotonic()
        self._last: Status | None = None

    def look(self) -> Status:
        if self._due():
            self._ask()
        # Only Slurm knows all the tasks of a user's own array.
        unseen = self._rows is None and may_have_more_tasks(self._job)
        tasks = [self._job] if unseen else tasks_of(self._job, self._rows)
        found = [self._finished.get(task.task) or task_status(task, self._rows) for task in tasks]
        self._finished = {task.task: each for task, each in zip(tasks, found, strict=True) if each.finished}
        status = whole_status(self._job, found)
        if self._last and (status.state, status.runs) != (self._last.state, self._last.runs):
            self._changed = time.monotonic()
        self._last = status
        return status

    def _due(self) -> bool:
        now = time.monotonic()
        gap = slurm_gap(self._calls, now - self._changed)
        if self._last and self._job.record.kind == "program" and _reports_itself(self._last):
            gap = max(gap, _GAP_WHILE_REPORTING)
        return now >= self._asked + gap

    def _ask(self) -> None:
        try:
            self._rows = ask_slurm([self._job])[0]
            if self._rows is None:
                raise NoAnswer(f"only its record can be followed from here: it is {elsewhere(self._job)}")
            self._answering = True
        except NoAnswer as error:
            if self._answering:
                warn(f"{error.message}; still waiting for job {self._job.label}")
            self._answering = False
        self._calls += 1
        self._asked = time.monotonic()


def _reports_itself(status: Status) -> bool:
    return any(each.runs and each.runs[-1].ended is None for each in status.trials or (status,))
