"""A launcher's line, split into options and programs without losing a word."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hvdlaunch.launchers.lines.names import Launcher


@dataclass(frozen=True)
class Option:
    name: str  # the long name, with no dashes
    values: tuple[str, ...] = ()
    words: tuple[str, ...] = ()  # as typed; in `-lu` the first option holds the word for both
    known: bool = True

    @property
    def value(self) -> str:
        return self.values[-1] if self.values else ""


@dataclass(frozen=True)
class Part:
    """One program with its options. `mpirun A : B` has two."""

    options: tuple[Option, ...]
    program: tuple[str, ...]


@dataclass(frozen=True)
class Line:
    launcher: Launcher
    command: str
    parts: tuple[Part, ...]
    doubt: str = ""  # why the programs may start elsewhere than `parts` says
    module: tuple[str, ...] = ()  # where the command is Python: its words, such as -m torch.distributed.run

    def options(self, *names: str) -> Iterator[Option]:
        """The options of these names, or all, in order."""
        return (each for part in self.parts for each in part.options if not names or each.name in names)

    def has(self, *names: str) -> bool:
        return any(self.options(*names))

    def value(self, *names: str) -> str | None:
        """The last one counts, as with every launcher."""
        found = list(self.options(*names))
        return found[-1].value if found else None

    @property
    def program(self) -> tuple[str, ...]:
        return self.parts[0].program

    def without(self, unwanted: Sequence[Option]) -> "Line":
        kept = [
            Part(tuple(each for each in part.options if each not in unwanted), part.program)
            for part in self.parts
        ]
        return replace(self, parts=tuple(kept))

    def argv(self, flags: Sequence[str] = (), shim: Sequence[str] = ()) -> list[str]:
        """The line again, with `flags` ahead of the user's own and `shim` before each program."""
        words = [self.command, *self.module, *flags]
        for index, part in enumerate(self.parts):
            words += [":"] if index else []
            words += [word for option in part.options for word in option.words]
            words += [*shim, *part.program] if part.program else []
        return words
