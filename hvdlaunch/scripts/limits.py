"""What reading one script may cost. Past these limits it is refused, lest it hold a login node."""

import re
from itertools import islice

from hvdlaunch.util.errors import InputError

MAX_SCRIPT_BYTES = 4 * 2**20  # Slurm's default max_script_size
MAX_STATEMENTS = 250_000
MAX_SUBSTITUTION_DEPTH = 64
MAX_READING = 6 * MAX_SCRIPT_BYTES

_STATEMENT = re.compile(r"[\n;|&(`]+")


class Budget:
    """One script's account. Whatever can go over a text many times pays for each."""

    def __init__(self, name: str = "the script") -> None:
        self._name = name
        self._left = MAX_READING

    def admit(self, chars: str) -> None:
        if any(islice(_STATEMENT.finditer(chars), MAX_STATEMENTS, None)):
            raise self.refusal(f"it has more lines and commands than the limit of {MAX_STATEMENTS:,}")

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self.is_spent:
            what = "its syntax errors, here-documents, strings of code and variables take more reading"
            raise self.refusal(f"{what} than the limit of {MAX_READING // 2**20} MiB")

    def spend_later(self, characters: int) -> None:
        """For where nothing may be raised. The next `spend` does."""
        self._left -= characters

    @property
    def is_spent(self) -> bool:
        return self._left < 0

    def refusal(self, problem: str, line: int | None = None) -> InputError:
        fix = "move that part to a file that the script runs, or put `hvdlaunch run --` before each launcher"
        return InputError(f"{self._name}{f':{line}' if line else ''}: {problem}", f"{fix} and use sbatch")
