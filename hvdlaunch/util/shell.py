"""Turning argv into shell text: the one place where words are quoted."""

import re
import shlex
from collections.abc import Mapping, Sequence

_CONTROL = re.compile("[\x00-\x1f\x7f\udc80-\udcff]")
_WIDTH = 96


class Expansion(str):
    """A word of our own that the shell is meant to expand."""


def quote(word: str) -> str:
    """For bash, and always on one line: sbatch refuses a script that holds a raw CRLF."""
    if isinstance(word, Expansion):
        return str(word)
    if _CONTROL.search(word):
        data = word.encode("utf-8", "surrogateescape")
        return (
            "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data) + "'"
        )
    if re.search(r"[$`\\\u2018\u2019]", word):  # in single quotes, shellcheck takes these for mistakes
        return '"' + re.sub(r'([$`\\"])', r"\\\1", word) + '"'
    return shlex.quote(word)


def join(argv: Sequence[str]) -> str:
    return " ".join(map(quote, argv))


def wrapped(argv: Sequence[str], indent: str = "    ") -> str:
    """The same over several lines, broken only before an option."""
    groups: list[str] = []
    for word in argv:
        if word.startswith("-") or not groups:
            groups.append(quote(word))
        else:
            groups[-1] += f" {quote(word)}"
    lines = groups[:1]
    for group in groups[1:]:
        if len(lines[-1]) + len(group) < _WIDTH:
            lines[-1] += f" {group}"
        else:
            lines.append(group)
    return f" \\\n{indent}".join(lines)


def bash(text: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run `text`. It may hold a secret, and a command line is public."""
    return ["bash", "-c", 'eval "unset HVDLAUNCH_TEXT; $HVDLAUNCH_TEXT"'], {**env, "HVDLAUNCH_TEXT": text}


def comment(text: str) -> str:
    """Text that stays inside one comment line."""
    return re.sub("[\x00-\x1f\x7f\udc80-\udcff]", "?", text)
