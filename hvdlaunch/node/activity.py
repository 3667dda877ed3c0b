"""Whether a rank computes or moves data, from /proc."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

TICK = 1 / os.sysconf("SC_CLK_TCK")

# More than a logger's or a sleeping poller's share.
BUSY_CORES = 0.05
BUSY_BYTES_PER_SECOND = 256 * 2**10
_ROUNDING_SECONDS = 6 * TICK  # of a process's time less that of some of its threads
_MAX_DESCRIPTORS = 1024


def read(path: str) -> bytes:
    """Of a file in /proc. It is empty once the process has gone."""
    try:
        with open(f"/proc/{path}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _listed(path: str) -> list[str]:
    try:
        return os.listdir(f"/proc/{path}")
    except OSError:
        return []


def _stat(task: str) -> list[bytes]:
    """The fields from the state on."""
    return read(f"{task}/stat").rpartition(b")")[2].split() or [b"0"] * 20


def born(task: str) -> float:
    """In seconds since boot."""
    return int(_stat(task)[19]) * TICK


def is_halted(pid: int) -> bool:
    return _stat(str(pid))[0] in (b"T", b"D")


class Spent(NamedTuple):
    cpu: float = 0
    moved: float = 0  # bytes read and written, of any kind
    written: float = 0
    stored: float = 0  # bytes written to files

    def less(self, other: "Spent") -> "Spent":
        return Spent(*(mine - its for mine, its in zip(self, other, strict=True)))


def _spent(tasks: Iterable[str]) -> Spent:
    """A process's counters take in its threads, living or not, and the children that it has waited for."""
    rows = [Spent()]
    for task in tasks:
        times = _stat(task)[11 : 13 if "/" in task else 15]
        moved, written, _, _, _, stored = map(int, read(f"{task}/io").split()[1:12:2] or [b"0"] * 6)
        rows.append(Spent(sum(map(int, times)) * TICK, moved + written, written, stored))
    return Spent(*map(sum, zip(*rows, strict=True)))


class _Bounds(NamedTuple):
    """What some processes have spent without some threads, which run on while we read."""

    least: Spent
    most: Spent

    @classmethod
    def of(cls, processes: Sequence[str], without: Sequence[str]) -> "_Bounds":
        before, whole, after = _spent(without), _spent(processes), _spent(without)
        return cls(whole.less(after), whole.less(before))

    def since(self, earlier: "_Bounds") -> Spent:
        return self.least.less(earlier.most)


def _places_in_files(processes: Iterable[str]) -> frozenset[tuple[str, bytes]]:
    """Without a call to their file systems, which may be what hangs."""
    places = set()
    for pid in processes:
        for number in _listed(f"{pid}/fd")[:_MAX_DESCRIPTORS]:
            with contextlib.suppress(OSError):
                path = os.readlink(f"/proc/{pid}/fd/{number}")
                if path.startswith("/dev/shm/") or (
                    path.startswith("/") and not path.startswith(("/dev/", "/proc/", "/sys/"))
                ):
                    places.add((path, read(f"{pid}/fdinfo/{number}").partition(b"\n")[0]))
    return frozenset(places)


def files_and_cpu(pids: Iterable[int]) -> tuple[int, float]:
    """A number that changes when these processes read or write files, and their CPU seconds."""
    tasks = list(map(str, pids))
    spent = _spent(tasks)
    return hash((spent.stored, _places_in_files(tasks))), spent.cpu


class Signs(NamedTuple):
    computes: bool
    moves_data: bool


class Change(NamedTuple):
    main: Signs  # of the main thread
    rest: Signs
    wrote: bool  # anything at all, which may have been output


class Reading:
    """The counters of a rank's `family` of processes, in which `lead` runs the program.

    Horovod's threads talk even when nothing moves, so those that `is_horovods` knows by their birth are left
    out. Trackers write a little for ever, so of what was there before `last_call`, only much work counts.
    """

    def __init__(
        self, lead: int, family: Sequence[int], is_horovods: Callable[[float], bool], last_call: float
    ) -> None:
        self.lead, self._at = lead, time.monotonic()
        main = f"{lead}/task/{lead}"
        threads = {f"{lead}/task/{tid}" for tid in _listed(f"{lead}/task")} - {main}
        births = {task: born(task) for task in threads}
        horovods = [task for task in threads if is_horovods(births[task])]
        own = threads.difference(horovods)
        others = [str(pid) for pid in family if pid != lead]
        recent = [str(lead), *(pid for pid in others if born(pid) + TICK >= last_call)]
        earlier = [task for task in own if births[task] + TICK < last_call]
        self._main = _spent([main])
        self._rest = _Bounds.of([str(lead), *others], [main, *horovods])
        self._recent = _Bounds.of(recent, [main, *horovods, *earlier])
        self._places = _places_in_files(recent)
        children_ended = _stat(str(lead))[8]  # their page faults, of which each has some
        self._writing = (_spent([main, *own, *others]).written, children_ended)
        self._counted = bool(read(f"{main}/io"))

    def since(self, earlier: "Reading") -> Change:
        seconds = self._at - earlier._at
        advanced = not self._places <= earlier._places

        def signs(everything: Spent, recent: Spent) -> Signs:
            return Signs(
                everything.cpu >= max(BUSY_CORES * seconds, _ROUNDING_SECONDS),
                everything.moved >= BUSY_BYTES_PER_SECOND * seconds
                or recent.stored > 0
                or (recent.moved > 0 and advanced),
            )

        main = self._main.less(earlier._main)
        rest = signs(self._rest.since(earlier._rest), self._recent.since(earlier._recent))
        return Change(signs(main, main), rest, self._writing != earlier._writing or not self._counted)
