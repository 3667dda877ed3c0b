"""Following a text that a command prints, to learn whether the script goes on to run it."""

import functools
import posixpath
from collections.abc import Sequence
from typing import Literal

from hvdlaunch.launchers.lines.carriers import command_start, shell_operand
from hvdlaunch.launchers.lines.names import base_name
from hvdlaunch.launchers.lines.slurm_options import SBATCH
from hvdlaunch.launchers.lines.steps import HOUSEKEEPING
from hvdlaunch.scripts.syntax import Command
from hvdlaunch.scripts.variables import Variables

# Run by a shell here; submitted as a job; handed to something that may run it; only shown or stored.
Fate = Literal["run", "job", "unsure", "kept"]

_FATES: tuple[Fate, ...] = ("job", "run", "unsure", "kept")


def own_argv(command: Command) -> list[str]:
    return command.argv[command_start(command.argv) :]


def file_run_by(argv: Sequence[str]) -> str | None:
    """The file that this command runs as a script."""
    if argv[0] in ("source", "."):
        return argv[1] if argv[1:] else None
    if operand := shell_operand(argv):
        return None if operand[1] or operand[0] == len(argv) else argv[operand[0]]
    if base_name(argv[0]) == "sbatch":
        index = 1
        while index < len(argv) and argv[index].startswith("-") and argv[index].strip("-"):
            index += len(SBATCH.read(argv, index)[0].words)
        return argv[index] if index < len(argv) else None
    return argv[0]


class Streams:
    def __init__(self, commands: Sequence[Command], variables: Variables) -> None:
        self._variables = variables
        self._commands = commands

    @functools.cached_property
    def _files(self) -> dict[str, set[Fate]]:
        files: dict[str, set[Fate]] = {}
        for argv in map(own_argv, self._commands):
            script, name = file_run_by(argv), base_name(argv[0])
            for word in argv if name not in HOUSEKEEPING else ():
                fate: Fate = "unsure" if word != script else "job" if name == "sbatch" else "run"
                for path in self._paths(word):
                    files.setdefault(path, set()).add(fate)
        return files

    def of_input(self, command: Command) -> Fate:
        return _strongest({self._use_of_input(command), *self._uses_of_output(command, copied_only=True)})

    def of_output(self, command: Command) -> Fate:
        return _strongest(self._uses_of_output(command, copied_only=False))

    def _use_of_input(self, command: Command) -> Fate:
        argv = own_argv(command)
        name = base_name(argv[0])
        if shell_operand(argv) == (len(argv), False):
            return "run"
        if name == "sbatch" and file_run_by(argv) in (None, "/dev/stdin"):
            return "job"
        if name in ("source", "."):
            return "run"
        return "kept" if name in HOUSEKEEPING or name in ("mail", "mailx", "sendmail", "while") else "unsure"

    def _uses_of_output(self, first: Command, copied_only: bool) -> set[Fate]:
        fates: set[Fate] = set()
        command: Command | None = first
        faithful = True  # whether the text is still what was written
        while command:
            self._variables.budget.spend(16 * len(command.words))
            argv = own_argv(command)
            name = base_name(argv[0])
            found = {self._use_of_input(command)} if command is not first else set()
            fates |= found if faithful else {"unsure" for fate in found if fate != "kept"}
            if command is not first or copied_only:
                faithful = faithful and name in ("cat", "tee")
                if name not in HOUSEKEEPING:
                    break
            targets = [word.pattern for word in command.outputs] + (argv[1:] if name == "tee" else [])
            found = {
                fate for each in targets for path in self._paths(each) for fate in self._files.get(path, ())
            }
            fates |= found if faithful else {"unsure" for _ in found}
            if command.captured and name == "cat":
                fates.add("unsure")
            command = command.reader
        return fates

    def _paths(self, pattern: str) -> set[str]:
        paths = {posixpath.normpath(each).removeprefix("${PWD}/") for each in self._variables.expand(pattern)}
        return {path for path in paths if not path.startswith(("-", "/dev/")) and not path.isdigit()}


def _strongest(fates: set[Fate]) -> Fate:
    return next((fate for fate in _FATES if fate in fates), "kept")
