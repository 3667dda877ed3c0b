"""When to end the ranks that are left after a failure. They would wait for the failed one for ever."""

import time
from collections.abc import Mapping

from hvdlaunch.model.order import Work
from hvdlaunch.model.settings.launch import LaunchSettings
from hvdlaunch.node.activity import BUSY_CORES
from hvdlaunch.util.hostlist import fold_numbers
from hvdlaunch.util.units import time_in_words

# A wait in MPI or NCCL keeps a core busy too, so computing earns only this many graces.
_COMPUTING_GRACES = 6


class Survivors:
    def __init__(self, settings: LaunchSettings) -> None:
        self.grace: float = settings.failure_grace
        self.leaving: set[int] = set()  # their program has ended, but not yet its threads and exit handlers
        self.failed_at: float | None = None
        self._exit_timeout = settings.exit_timeout
        self._work: Mapping[int, Work] = {}
        self._looked_at = self._worked_at = self._computed_at = 0.0

    def failed(self) -> None:
        self.failed_at = self.failed_at or time.monotonic()

    def worked(self) -> None:
        self._worked_at = time.monotonic()

    def why_end(self, work: Mapping[int, Work], unseen: set[int]) -> str | None:
        """`work` has an entry for each rank with a process left. Of the `unseen` ones nothing is known."""
        now, before = time.monotonic(), self._work
        for rank in work.keys() & before.keys():
            if work[rank].files != before[rank].files:
                self._worked_at = now
            spent = work[rank].cpu_seconds - before[rank].cpu_seconds
            if spent > BUSY_CORES * (now - self._looked_at) and not work[rank].waits:
                self._computed_at = now
        self._work, self._looked_at = work, now

        living = {rank for rank, each in work.items() if each.alive} | unseen
        if not (living and self.failed_at and self.grace):
            return None
        idle = now - max(self._worked_at, self.failed_at)
        if leaving := self.leaving & living:
            if not 0 < self._exit_timeout <= idle:
                return None
            return (
                f"rank {fold_numbers(leaving)} has not finished exiting, and nothing has been printed, read "
                f"or written for {time_in_words(self._exit_timeout)} (launch.exit_timeout)"
            )
        computing = now - self._computed_at < self.grace and idle < _COMPUTING_GRACES * self.grace
        if idle < self.grace or computing:
            return None
        return (
            "a rank has failed, and the others have not printed, read or written anything for "
            f"{time_in_words(round(idle))} (launch.failure_grace)"
        )
