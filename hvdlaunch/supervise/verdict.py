"""Which rank failed first, and so which status the job ends with."""

import re
import signal
from collections.abc import Mapping

from hvdlaunch.model.order import Failure

# srun's own words for a task that failed. Our starter uses them too.
_EXIT_REPORT = re.compile(rb"(?:srun: error|hvdlaunch): (\S+): tasks? ([0-9]+)[0-9,-]*: ([^\n(]+)")


class Verdict:
    def __init__(self) -> None:
        self.reported: list[Failure] = []  # by the ranks' hooks, as they failed
        self.exits: list[Failure] = []  # as the launcher saw them

    def read(self, chunk: bytes) -> None:
        """srun's own status is the highest of any rank, and so often that of one which was ended."""
        if b": task" not in chunk or len(self.exits) > 1000:
            return
        for node, task, words in _EXIT_REPORT.findall(chunk):
            if status := _status_of(words.decode(errors="replace").strip()):
                self.exits.append(Failure(int(task), node.decode(errors="replace"), status))

    def first_failure(self, nodes: Mapping[int, str], tasks_are_ranks: bool) -> Failure | None:
        for failure in self.reported:
            if not failure.secondary:
                return failure
        followers = {failure.rank for failure in self.reported}
        seen = [each for each in self.exits if each.rank not in followers and tasks_are_ranks]
        # srun prints a moment's exits together, so the ranks that it ended can come before the cause.
        seen.sort(key=lambda each: each.status in (128 + signal.SIGTERM, 128 + signal.SIGKILL))
        if seen and not (self.reported and seen[0].status == 128 + signal.SIGTERM):
            return Failure(seen[0].rank, nodes.get(seen[0].rank, seen[0].node), seen[0].status)
        return self.reported[0] if self.reported else None


def _status_of(words: str) -> int | None:
    if code := re.fullmatch(r"Exited with exit code ([0-9]+)", words):
        return int(code[1])
    if words == "Out Of Memory":
        return 128 + signal.SIGKILL
    return next((128 + number for number in range(1, 32) if signal.strsignal(number) == words), None)
