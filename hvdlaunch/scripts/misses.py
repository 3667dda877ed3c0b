"""The places that may hold a launch which stays unpinned: why, and the edit to make."""

from dataclasses import dataclass
from typing import Literal

from hvdlaunch.scripts.text import readable

Reason = Literal[
    "container",
    "unknown",
    "argument",
    "input",
    "exported",
    "evaluated",
    "shell-only",
    "function",
    "syntax",
    "language",
    "file",
]

_BY_HAND = "put `hvdlaunch run --` before the launcher"
_WORDS: dict[Reason, tuple[str, str]] = {
    "container": (
        "the launcher runs inside a container ({name}), where hvdlaunch may not exist",
        "start the container from the launcher instead, as in `srun {name} ... python train.py`",
    ),
    "unknown": (
        "{name} is not a launcher that hvdlaunch knows",
        "use srun, mpirun, horovodrun or torchrun, or replace it with `hvdlaunch run`",
    ),
    "argument": (
        "a launcher is an argument of {name}, which may or may not run it",
        f"if it is run, {_BY_HAND}",
    ),
    "input": ("a launcher is named in a text that may or may not be run", f"if it is run, {_BY_HAND}"),
    "exported": (
        "${name} holds a launcher, and goes to other programs without being run here",
        "put `hvdlaunch run --` before ${name} where it is run",
    ),
    "evaluated": ("${name} is read as code, and its value cannot be changed safely", _BY_HAND),
    "shell-only": (
        "the command can start with {name}, which only this shell can run",
        "put `hvdlaunch run --` directly before the launcher that it finally runs",
    ),
    "function": (
        "{name} is a shell function from outside this script, which a prefix would bypass",
        "in that function, put `hvdlaunch run --` before the launcher",
    ),
    "syntax": (
        "the shell syntax around this launcher could not be read",
        f"check it with `bash -n`, then {_BY_HAND}",
    ),
    "language": ("this is a {name} script, and only Bourne shells are wrapped", _BY_HAND),
    "file": ("it runs another file, which has a launch at {name}", "wrap that file too, with --in-place"),
}


@dataclass(frozen=True, order=True)
class Miss:
    line: int
    reason: Reason
    name: str = ""

    @property
    def message(self) -> str:
        return _WORDS[self.reason][0].format(name=readable(self.name))

    @property
    def fix(self) -> str:
        return _WORDS[self.reason][1].format(name=readable(self.name))
