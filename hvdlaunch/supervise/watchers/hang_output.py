"""Whether a job's output says anything new."""

import re
import threading

_HELD_BYTES = 64 * 2**10  # of each stream, from one asking to the next
_TIMES = re.compile(
    rb"""(?<![0-9.])(?=[0-9])(?:
        [0-9]{4}-?[0-9]{2}-?[0-9]{2}[T_-][0-9]{2}[:_-]?[0-9]{2}[:_-]?[0-9]{2}(?:[.,][0-9]+)?
      | [0-9]{1,4}(?::[0-9]{2})+(?:[.,][0-9]+)?
      | [12][0-9]{9}(?:[0-9]{3}){0,3}(?:\.[0-9]+)?(?![0-9])                                # since 1970
      | (?:[0-9]+[hm]){0,2}[0-9]+(?:\.[0-9]+)?\ ?(?:m?s|secs?|seconds?|mins?|minutes?|hours?)\b
      | (?<=[\[ ])[0-9]+\.[0-9]+(?=\])                                                     # as dmesg has it
    )""",
    re.VERBOSE,
)
_DOTS = re.compile(rb"\.{2,}")


class NewLines:
    """A line is new unless, apart from its times of day and durations, it is among the recent ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held = {1: b"", 2: b""}
        self._unfinished = {1: False, 2: False}
        self._recent: dict[int, None] = {}

    def add(self, stream: int, chunk: bytes) -> None:
        with self._lock:
            self._held[stream] = (self._held[stream] + chunk[-_HELD_BYTES:])[-_HELD_BYTES:]

    def forget(self) -> None:
        """After progress, what the last evaluation printed is new again."""
        self._recent.clear()

    def any_came(self, ranks: int) -> bool:
        """Since the last call."""
        lines = [*self._take(1), *self._take(2)]
        came = False
        for line in dict.fromkeys(lines):
            if text := _DOTS.sub(b".", _TIMES.sub(b"", line)).strip():
                came |= self._recent.pop(hash(text), True) is True
                self._recent[hash(text)] = None
        kept = 64 + 4 * ranks  # each may repeat a line or two with its number in it
        if len(self._recent) > kept:
            self._recent = dict.fromkeys(list(self._recent)[-kept:])
        return came

    def _take(self, stream: int) -> list[bytes]:
        """A line with no end waits one turn for it, and then counts as it is."""
        with self._lock:
            held = self._held[stream]
            end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
            if not end and self._unfinished[stream]:
                end = len(held)
            self._held[stream], self._unfinished[stream] = held[end:], end < len(held)
        return held[:end].splitlines()[len(held) == _HELD_BYTES :]  # the first may be cut
