"""One archive with what a help desk needs, and without secrets."""

import io
import os
import tarfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from hvdlaunch.util.files import write_atomically
from hvdlaunch.util.secrets import redact

KEPT_BYTES = 2 * 2**20  # of each end of a log


class Ends:
    """The start and the end of a log, gathered as it streams by."""

    def __init__(self) -> None:
        self._head, self._tail, self._size = b"", b"", 0

    def passing(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            room = KEPT_BYTES - len(self._head)
            self._head += block[:room]
            self._tail = (self._tail + block[max(room, len(block) - KEPT_BYTES) :])[-KEPT_BYTES:]
            self._size += len(block)
            yield block

    def text(self) -> str:
        if self._size <= 2 * KEPT_BYTES:
            return (self._head + self._tail).decode(errors="replace")
        # Whole lines only: a secret that is cut from its name could not be found.
        head, tail = self._head.rpartition(b"\n")[0], self._tail.partition(b"\n")[2]
        gap = f"\n[{self._size - len(head) - len(tail):,} bytes left out]\n"
        return head.decode(errors="replace") + gap + tail.decode(errors="replace")


def write(path: Path, members: Mapping[str, str]) -> None:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, text in members.items():
            data = redact(text, os.environ).encode(errors="replace")
            entry = tarfile.TarInfo(f"hvdlaunch-bundle/{name}")
            entry.size, entry.mtime = len(data), int(time.time())
            tar.addfile(entry, io.BytesIO(data))
    write_atomically(path, archive.getvalue(), mode=0o600)
