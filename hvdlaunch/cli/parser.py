"""argparse, with our errors, and with everything after PROGRAM left untouched."""

import argparse
import os
import re
import shutil
from collections.abc import Iterable
from typing import Any, NoReturn

from hvdlaunch.util.console import warn
from hvdlaunch.util.errors import InputError, nearest
from hvdlaunch.util.secrets import ARGUMENTS_VARIABLE, redact

# Names that no training script is likely to have for itself.
_PLAINLY_OURS = (
    "--dry-run", "--plain", "--parsable", "--wait", "--ntasks-per-node", "--gpus-per-node", "--launcher-arg",
    "--hierarchical-allreduce", "--no-hierarchical-allreduce", "--node-setup", "--hang-timeout", "--no-lock",
    "--sbatch", "--cpus-per-task",
)  # fmt: skip


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        unknown = re.match(r"unrecognized arguments: (-[^\s=]+)", message)
        guess = unknown and nearest(unknown[1], self._option_string_actions)
        raise InputError(redact(message), f"did you mean {guess}?" if guess else f"see `{self.prog} --help`")

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        if handed_over := os.environ.pop(ARGUMENTS_VARIABLE, ""):
            import json

            args = json.loads(handed_over)
        if not any(action.nargs == argparse.REMAINDER for action in self._actions):
            return super().parse_known_args(None if args is None else list(args), namespace)
        ours, command, after_dashes = self._split(list(args or ()))
        namespace, unknown = super().parse_known_args(ours, namespace)
        setattr(
            namespace, next(each.dest for each in self._actions if each.nargs == argparse.REMAINDER), command
        )
        for word in () if after_dashes else command[1:]:
            if word.partition("=")[0] in _PLAINLY_OURS:
                warn(
                    f"{word} comes after the program, so the program gets it; "
                    f"put it before {command[0]} if it is for hvdlaunch"
                )
        return namespace, unknown

    def _split(self, words: list[str]) -> tuple[list[str], list[str], bool]:
        ours: list[str] = []
        while words and words[0].startswith("-") and words[0] not in ("--", "-m"):
            word = words.pop(0)
            action = self._option_string_actions.get(word)
            if action and action.nargs != 0 and words and (action.nargs is None or _is_value(words[0])):
                word = (
                    f"{action.option_strings[-1]}={words.pop(0)}"  # so that the value may start with a dash
                )
            ours.append(word)
        return (ours, words[1:], True) if words[:1] == ["--"] else (ours, words, False)


def _is_value(word: str) -> bool:
    """After an option whose value may be left out, as opposed to the program."""
    return not (word.startswith("-") or word.endswith((".py", ".sh", ".sbatch")) or shutil.which(word))
