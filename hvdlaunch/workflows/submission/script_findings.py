"""Lint's findings under `submit`: it refuses what cannot work, and repeats what wastes or harms a job."""

import re
from collections.abc import Mapping

from hvdlaunch.launchers.lines.names import base_name
from hvdlaunch.launchers.lines.split import split_text
from hvdlaunch.launchers.lines.steps import is_set_up
from hvdlaunch.scripts.launches import Launch
from hvdlaunch.scripts.lint.problem import RULES, Problem
from hvdlaunch.scripts.lint.run import problems_of
from hvdlaunch.scripts.lint.script import Script
from hvdlaunch.scripts.schedulers import OWN_LAUNCHERS, Foreign
from hvdlaunch.scripts.text import readable
from hvdlaunch.util.errors import InputError

MAX_SHOWN = 20

_REPEATED_WARNINGS = ("np-mismatch", "ranks-vs-gpus", "gpus-per-task", "other-scheduler", "typographic-quote")
_PLACING = ("np", "npernode", "ntasks", "nodes", "nnodes", "host", "hosts", "hostfile")
_WITHOUT_DEFAULT = re.compile(r"\$\{?([A-Za-z_]\w*)\b(?!:?[-=])")


def judged(script: Script, *, refuses: bool) -> list[str]:
    """The warnings for a script that may be queued. Raises InputError for one that may not."""
    path = script.source.path
    problems = [
        each for each in problems_of(script) if RULES[each.rule] == "error" or each.rule in _REPEATED_WARNINGS
    ]
    if refuses and script.foreign and not re.search("(?m)^#SBATCH", script.source.chars):
        _refuse_foreign(script, script.foreign)
    fatal = [each for each in problems if each.sure and (refuses or each.rule == "bad-directive")]
    if fatal:
        lines = "\n".join(_shown(script, each) for each in fatal[:MAX_SHOWN])
        raise InputError(f"{path} was not submitted, since it cannot work:\n{lines}")
    more = [f"warning: `hvdlaunch lint {path}` lists {len(problems) - MAX_SHOWN} more"] * (
        len(problems) > MAX_SHOWN
    )
    return [*(f"warning: {_shown(script, each)}" for each in problems[:MAX_SHOWN]), *more]


def _shown(script: Script, problem: Problem) -> str:
    return f"{script.source.path}:{problem.line}: {problem.message} [{problem.rule}]\n  fix: {problem.fix}"


def _refuse_foreign(script: Script, foreign: Foreign) -> None:
    """Only if none of its launches can run under Slurm."""
    name = foreign.scheduler.name
    unset = _unset_under_slurm(script, foreign.scheduler.variables)
    set_up = {step.number for step in script.steps if is_set_up(step.line)}
    launches = [each for each in (*script.survey.launches, *script.survey.others) if each.line not in set_up]
    obstacles = [_obstacle(each, unset) for each in launches]
    if obstacles and all(obstacles):
        raise InputError(
            f"{script.source.path}:{launches[0].line}: not submitted: it is written for {name}, "
            f"and {obstacles[0]}",
            f"submit it to {name}; or for Slurm, write #SBATCH lines and start the ranks with srun",
        )


def _unset_under_slurm(script: Script, pattern: str) -> dict[str, str]:
    """The scheduler's variables and those that draw on them alone, each with the one that it comes from."""
    assignments = [each for text in script.survey.texts for each in text.assignments]
    own = {each.name for each in assignments}
    unset = {name: name for name in _WITHOUT_DEFAULT.findall(script.live_text) if re.fullmatch(pattern, name)}
    unset = {name: name for name in unset if name not in own}
    sound = set()
    for each in assignments:
        used = _WITHOUT_DEFAULT.findall(" ".join(word.typed for word in each.words))
        if origin := next((unset[name] for name in used if name in unset), None):
            unset[each.name] = origin
        else:
            sound.add(each.name)
    return {name: origin for name, origin in unset.items() if name not in sound}


def _obstacle(launch: Launch, unset: Mapping[str, str]) -> str:
    name = base_name(launch.words[0].pattern)
    if name in OWN_LAUNCHERS:
        return f"{name} cannot start ranks under Slurm"
    line = split_text([word.typed for word in launch.words])
    # Only the ranks' count and hosts: the program may well do without a job's id.
    for option in line.options(*_PLACING) if line else ():
        for variable in _WITHOUT_DEFAULT.findall(option.value):
            if variable in unset:
                return f"its {readable(name)} line needs ${unset[variable]}, which Slurm does not set"
    return ""
