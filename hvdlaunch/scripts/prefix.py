"""What wrapping adds to a script, and how it is taken out again."""

import os
import re
import shlex
from collections.abc import Sequence

from hvdlaunch.scripts.source import Source
from hvdlaunch.util import own_install
from hvdlaunch.util.errors import REFUSED, InputError
from hvdlaunch.util.templates import render

PREAMBLE_VERSION = 1
AS_WRITTEN = "--as-written"

_MARKER = re.compile(r"# >>> hvdlaunch wrap ([0-9]{1,9})\b")
# Each of our lines names one of our variables, so a line that someone added between them is never taken.
_PREAMBLE = re.compile(rf"{_MARKER.pattern}.*\n(?:(?=.*HVDLAUNCH_).*\n)+?# <<< hvdlaunch wrap\r?\n")
_VARIABLE = r"\\*\$(?:HVDLAUNCH_RUN|\\*\{HVDLAUNCH_RUN:-hvdlaunch\\*\})"
_PREFIX = re.compile(rf'(?<!\\)(\\*)"{_VARIABLE}\1"\\* run(?P<options>(?:(?!_RUN" run).)*?)\\* --\\* ')


def prefix(options: Sequence[str], *, computed: bool, nested: bool) -> str:
    """A nested text may be saved and run some other day, without our variable."""
    command = '"${HVDLAUNCH_RUN:-hvdlaunch}"' if nested else '"$HVDLAUNCH_RUN"'
    words = [_quoted(word) for word in options] + [AS_WRITTEN] * computed
    return " ".join([command, "run", *words, "-- "])


def _quoted(word: str) -> str:
    if re.search(r"[\r\n]", word):
        raise InputError(f"the option value {word!r} has a line break", "put it in a profile instead")
    # The first ` -- ` must be the prefix's end.
    return shlex.quote(word).replace(" -- ", " -''- ")


def travelling_preamble() -> str:
    """For a script that is saved: it outlives this version, and may move to another cluster."""
    lasting = os.environ.get("HVDLAUNCH_STABLE") or own_install.executable() or ""
    return render("wrap/saved.sh.j2", version=PREAMBLE_VERSION, lasting=lasting, status=REFUSED)


def pinned_preamble(plan: str, script: str | None = None, *, is_bash: bool = False) -> str:
    """For the copy that is queued: it keeps the version and the settings that it was submitted with.

    With `script`, the job finds that path as its Command in Slurm, in place of the copy's.
    """
    path = own_install.executable()
    if path is None:
        raise InputError("the hvdlaunch command is not installed beside this Python", "install it with pip")
    for_awk = script and script.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
    return render(
        "wrap/queued.sh.j2", version=PREAMBLE_VERSION, path=path, plan=plan, status=REFUSED, script=for_awk,
        is_bash=is_bash,
    )  # fmt: skip


def earlier_options(chars: str) -> list[str]:
    """Those of the prefixes that a script has already."""
    match = next((each for each in _PREFIX.finditer(chars) if '"$HVDLAUNCH_RUN"' in each[0]), None)
    try:
        words = shlex.split(os.fsdecode(match["options"].encode("latin-1"))) if match else []
    except ValueError:
        return []
    return [word for word in words if word != AS_WRITTEN]


def without_preambles(source: Source) -> Source:
    for marker in _MARKER.finditer(source.chars):
        if int(marker[1]) > PREAMBLE_VERSION:
            problem, fix = "wrapped by a newer hvdlaunch", "use that version, or a later one"
        elif not _PREAMBLE.match(source.chars, marker.start()):
            problem = "the lines that wrap added here have been edited"
            fix = "move your own lines below `# <<< hvdlaunch wrap`, or delete the whole block"
        else:
            continue
        raise InputError(
            f"{source.path}:{source.chars.count(chr(10), 0, marker.start()) + 1}: {problem}", fix
        )
    return Source(source.path, _PREAMBLE.sub("", source.chars))


def unwrapped(source: Source) -> Source:
    return Source(source.path, _PREFIX.sub("", without_preambles(source).chars))
