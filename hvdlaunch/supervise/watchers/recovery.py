"""Gets the warning to the ranks that handle it, and finds the nodes that died under a launch."""

import math
import signal
import time
from collections.abc import Callable
from typing import Any

from hvdlaunch.model.order import Outcome
from hvdlaunch.model.signals import ENDING
from hvdlaunch.supervise.launch import Launch
from hvdlaunch.supervise.watcher import Watcher
from hvdlaunch.util.console import remark

WARNING = signal.SIGUSR1
_SAME_WARNING_SECONDS = 3


class RecoveryWatcher(Watcher):
    """`due` says whether it is time for the warning."""

    def __init__(self, due: Callable[[], bool], grace: float) -> None:
        self.reached: set[int] = set()
        self.dead_nodes: tuple[str, ...] = ()
        self._due = due
        self._grace = grace
        self._noticed = self._announced = self._was_due = False

    def signalled(self, launch: Launch, number: int) -> None:
        if number == signal.SIGTERM and launch.started_at is not None:  # preemption may give no notice
            self._warn(launch)

    def event(self, launch: Launch, node: str, event: dict[str, Any]) -> None:
        """At the start of a grace time, Slurm sends SIGTERM to the job's steps and not to us."""
        self._noticed |= event["event"] == "signalled" and event["number"] == signal.SIGTERM

    def tick(self, launch: Launch) -> None:
        # A tick late, by when it is known whether Slurm has sent the warning to the job's steps as well.
        was_due, self._was_due = self._was_due, self._due()
        if not (was_due or self._noticed):
            return
        self._warn(launch)
        if not self._announced:
            self._announced = True
            remark(
                "the job must end soon: the ranks have been sent SIGUSR1, to save their work"
                if self.reached
                else "the job must end soon; no rank handles SIGUSR1, so they run on until then"
            )

    def finished(self, launch: Launch, outcome: Outcome) -> None:
        if outcome.status and not set(outcome.signals).intersection(ENDING):
            answers = launch.reach("ping")
            if answers:  # with no answer at all, it is our own step that has gone
                self.dead_nodes = tuple(host for host in launch.order.hosts if host not in answers)

    def _warn(self, launch: Launch) -> None:
        """Each rank gets it once. One that is still importing has no handler yet, and gets it when it has."""
        if waiting := [rank for rank in launch.nodes if rank not in self.reached]:
            got_it = (
                time.monotonic() - launch.signalled_by_slurm.get(WARNING, -math.inf) < _SAME_WARNING_SECONDS
            )
            self.reached |= launch.signal_ranks(WARNING, True, waiting, send=not got_it)
        if self.reached and launch.survivors.grace:  # one rank's exit must not cut another's saving short
            launch.survivors.grace = max(launch.survivors.grace, self._grace)
