"""One archive with what a help desk needs, and without secrets."""

import io
import os
import re
import tarfile
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from hvdlaunch.util.files import Kind, check_replaceable, write_atomically
from hvdlaunch.util.secrets import redact, secret_values

KEPT_BYTES = 2 * 2**20  # of each end of a log

_MAX_KNOWN = 200  # each costs a pass over the text
_FOLDER = "hvdlaunch-bundle/"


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


def _is_bundle(start: bytes) -> bool:
    try:
        return zlib.decompressobj(wbits=31).decompress(start, len(_FOLDER)) == _FOLDER.encode()
    except zlib.error:
        return False


def write(path: Path, members: Mapping[str, str]) -> None:
    check_replaceable(path, Kind("a bundle of hvdlaunch's", _is_bundle))
    # A secret that is named in one place may stand alone in another. `key: learning_rate` is none.
    named = {value for text in members.values() for value in secret_values({"": text})}
    known = sorted(value for value in named if re.search("[0-9]", value) and re.search("[A-Za-z]", value))
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, text in members.items():
            data = redact(text, os.environ, known[:_MAX_KNOWN]).encode(errors="replace")
            entry = tarfile.TarInfo(_FOLDER + name)
            entry.size, entry.mtime = len(data), int(time.time())
            tar.addfile(entry, io.BytesIO(data))
    write_atomically(path, archive.getvalue(), mode=0o600)
