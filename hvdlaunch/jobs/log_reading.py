"""Reading a log that may still grow."""

import io
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from hvdlaunch.util.errors import HvdlaunchError
from hvdlaunch.util.rank_labels import LineBreaker

MAX_LINE_BYTES = 1 << 20  # a longer one comes in pieces


class GrowingLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def new_lines(self, whole_only: bool) -> Iterator[str]:
        """What has come since the last call. It is opened anew each time, which is what NFS needs."""
        try:
            if not self.path.is_file():
                return
            with open(self.path, "rb") as file:
                if os.fstat(file.fileno()).st_size < self._offset:
                    self._offset = 0  # a requeue without --open-mode=append starts it again
                file.seek(self._offset)
                while line := file.readline(MAX_LINE_BYTES):
                    if whole_only and len(line) < MAX_LINE_BYTES and not line.endswith(b"\n"):
                        return
                    self._offset += len(line)
                    yield line.decode(errors="surrogateescape")
        except OSError as error:
            raise HvdlaunchError(f"{self.path}: {error.strerror}", "check its permissions") from None


class RankFilter:
    """Picks ranks' lines by the labels that launchers put before them."""

    def __init__(self, ranks: Collection[int]) -> None:
        self.seen: set[int] = set()
        self._ranks = ranks

    def pick(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            yield from filter(self, map(os.fsdecode, io.BytesIO(LineBreaker()(os.fsencode(line)))))

    def __call__(self, line: str) -> bool:
        from hvdlaunch.diagnosis.prefixes import parse

        rank = parse(line[:1000]).rank
        if rank is not None:
            self.seen.add(rank)
        return rank in self._ranks
