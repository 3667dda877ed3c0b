"""Scripts for other schedulers: which one, what sbatch makes of its lines, and what Slurm cannot run."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hvdlaunch.scripts.directives import Directive, header_lines, whole_number


class Scheduler(NamedTuple):
    name: str
    marker: str
    variables: str  # a pattern for those that it sets, and Slurm does not
    is_translated: bool  # sbatch reads its directives


class Foreign(NamedTuple):
    """The first directive of another scheduler."""

    scheduler: Scheduler
    line: int

    @property
    def message(self) -> str:
        name, marker, _, is_translated = self.scheduler
        reading = f"reads only some {marker} options" if is_translated else f"ignores {marker} lines"
        return f"this script is written for {name}: sbatch {reading}, and hvdlaunch pins nothing under {name}"

    @property
    def fix(self) -> str:
        return f"for Slurm, use #SBATCH lines and Slurm's variables in place of {self.scheduler.name}'s"


_SCHEDULERS = (
    Scheduler("PBS", "#PBS", r"PBS_\w+", True),
    Scheduler("LSF", "#BSUB", r"LSB_\w+", True),
    Scheduler("Grid Engine", "#$", r"NSLOTS|NHOSTS|PE_HOSTFILE|SGE_\w+", False),
    Scheduler("Cobalt", "#COBALT", r"COBALT_\w+", False),
)
# These ask their own scheduler for the nodes.
OWN_LAUNCHERS = ("aprun", "jsrun", "lrun", "blaunch", "pbsdsh", "qrsh", "runjob")

_SHARED_LETTERS = {"o": "output", "e": "error", "q": "partition"}
_LETTERS = {
    "#PBS": _SHARED_LETTERS | {"N": "job-name", "A": "account", "J": "array", "t": "array"},
    "#BSUB": _SHARED_LETTERS
    | {"J": "job-name", "n": "ntasks", "W": "time", "M": "mem-per-cpu", "cwd": "chdir"},
}
_PBS_RESOURCES = {
    "select": "nodes", "nodes": "nodes", "mpiprocs": "ntasks-per-node", "ppn": "ntasks-per-node",
    "ncpus": "mincpus", "mem": "mem", "walltime": "time",
}  # fmt: skip


def other_scheduler(chars: str) -> Foreign | None:
    for number, line in header_lines(chars):
        for each in _SCHEDULERS:
            if line.startswith(each.marker) and re.match(r"[ \t]+--?[A-Za-z]", line[len(each.marker) :]):
                return Foreign(each, number)
    return None


def translated_directives(chars: str, scheduler: Scheduler) -> Iterator[Directive]:
    """What sbatch takes from #PBS or #BSUB lines for the job's shape, time, name and log."""
    letters = _LETTERS.get(scheduler.marker, {})
    for number, line in header_lines(chars) if letters else ():
        options = line.removeprefix(scheduler.marker).partition("#")[0]
        for letter, value in re.findall(r"""\s-(cwd|\w)\s*("[^"]*"|'[^']*'|[^-\s]\S*)""", options):
            if letter in letters:
                yield Directive(letters[letter], value.strip("\"'"), number)
            elif letter == "l" and scheduler.marker == "#PBS":
                for name, amount in re.findall(r"(\w+)=(\w+(?::[0-9]+)*)", value):
                    is_hosts = name == "nodes" and not whole_number(amount)
                    if name in _PBS_RESOURCES and not is_hosts:
                        yield Directive(_PBS_RESOURCES[name], amount, number)
