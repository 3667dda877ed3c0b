"""From a sifted log to its diagnosis."""

import re
from collections.abc import Iterable, Mapping, Sequence

from hvdlaunch.diagnosis import weighing
from hvdlaunch.diagnosis.clues import Clue, Log, groups_of
from hvdlaunch.diagnosis.messages import Message
from hvdlaunch.diagnosis.result import Diagnosis, Evidence, Place, Remark
from hvdlaunch.diagnosis.rulebook import PLACEHOLDER
from hvdlaunch.diagnosis.schema import RuleFile
from hvdlaunch.diagnosis.sieve import Catch, Sieve
from hvdlaunch.diagnosis.weighing import Weight

MAX_CONTEXT_LINES = 4
MAX_TRACEBACK_LINES = 24

_FIT_FOR_A_COMMAND = re.compile(r"[\w./:,@%+\[\]][\w./:,@%+\[\]-]{0,999}", re.ASCII)
_WE_ENDED_IT = "hvdlaunch: hang: "  # and then the order of the exits says nothing
_NEXT_STEPS = (
    "Read what the first rank to fail wrote last; if standard error went to another file, diagnose that too.",
    "Ask Slurm how the job ended: sacct -j JOB -o JobID,State,ExitCode,MaxRSS,NodeList",
    "Run again with --env NCCL_DEBUG=WARN --env PYTHONFAULTHANDLER=1, so that the cause gets printed.",
)


def diagnose(blocks: Iterable[bytes], rules: RuleFile) -> Diagnosis:
    sieve = Sieve(rules)
    for block in blocks:
        sieve.feed(block)
    return judge(sieve.finish(), rules, {})


def judge(catch: Catch, rules: RuleFile, nodes: Mapping[int, str]) -> Diagnosis:
    """Of the last attempt, unless that failed without saying why. `nodes` are the ranks', if known."""
    whole = Log(rules, catch, nodes)
    if restarts := whole.matching(rules.restart):
        latest = _of(Log(rules, catch, nodes, restarts[-1].offset))
        if latest.cause or not latest.failed:
            return latest
    return _of(whole)


def _of(log: Log) -> Diagnosis:
    if ranking := weighing.ranked(log, log.clues()):
        return _explained(log, ranking)
    if _ends_in_failure(log):
        return _unexplained(log)
    title = "The log shows no known sign of failure" if log.catch.line_count else "The log is empty"
    return Diagnosis(title=title, lines=log.catch.line_count)


def _ends_in_failure(log: Log) -> bool:
    """A lost connection to a logging service, with training going on after it, is no failure."""
    if not log.secondary:
        return False
    later = sum(offset > log.secondary[-1].offset for offset in log.catch.progress)
    return later < weighing.CARRIED_ON_LINES or _first_exit(log) is not None


def _explained(log: Log, ranking: Sequence[tuple[Weight, Clue]]) -> Diagnosis:
    (weight, clue), kinds = ranking[0], log.rules.kinds
    kind, place = kinds[clue.kind], _place(log, clue.message, clue.groups)
    values = clue.groups | {"node": place.node or "", "rank": "" if place.rank is None else str(place.rank)}
    related = log.matching(kinds[clue.announced_as or clue.kind].context)
    context = sorted(related, key=lambda line: abs(line.number - clue.message.number))
    for line in context[:MAX_CONTEXT_LINES]:
        values = groups_of(line, kind.context) | values
    frames = clue.traceback.body[-MAX_TRACEBACK_LINES:] if clue.traceback else []
    certain = weight <= Weight.EXCEPTION or (
        weight == Weight.SUSPECT and clue.sign and clue.sign.strength == "ending"
    )
    return Diagnosis(
        cause=clue.kind,
        failed=weight != Weight.SILENT or _ends_in_failure(log),
        title=f"{kind.title}: {clue.traceback.summary}" if clue.traceback else kind.title,
        explanation=kind.explanation,
        confidence="certain" if certain else "likely",
        rank=place.rank,
        node=place.node,
        first_exit=None if _WE_ENDED_IT in clue.message.text else _first_exit(log),
        location=clue.traceback.place if clue.traceback else None,
        evidence=_evidence([clue.message, *clue.support, *context[:MAX_CONTEXT_LINES], *frames]),
        fix=tuple(_filled(step, values) for step in kind.fix if _applies(step, values)),
        also=tuple(
            Remark(other.kind, kinds[other.kind].title, other.message.number) for _, other in ranking[1:]
        ),
        lines=log.catch.line_count,
    )


def _unexplained(log: Log) -> Diagnosis:
    crashes = _secondary_with(log, "crash")
    first, groups = (
        crashes[0] if crashes else (log.secondary[0], groups_of(log.secondary[0], log.rules.secondary))
    )
    place = _place(log, first, _witnessed(log) or groups)
    what = f"A process crashed ({groups['crash']})" if crashes else "The job failed"
    return Diagnosis(
        failed=True,
        title=f"{what}, but the cause is not in this log, or not one that we know",
        explanation="" if crashes else "These lines only follow from a failure somewhere else.",
        rank=place.rank,
        node=place.node,
        first_exit=None if crashes else _first_exit(log),
        evidence=_evidence(([line for line, _ in crashes] or log.secondary)[:MAX_CONTEXT_LINES]),
        fix=_NEXT_STEPS,
        lines=log.catch.line_count,
    )


def _secondary_with(log: Log, *names: str) -> list[tuple[Message, dict[str, str]]]:
    """The secondary lines in which one of these groups took part."""
    found = ((line, groups_of(line, log.rules.secondary)) for line in log.secondary)
    return [(line, groups) for line, groups in found if not groups.keys().isdisjoint(names)]


def _place(log: Log, line: Message, groups: dict[str, str]) -> Place:
    """A message that names a rank or node counts for more than the prefix of whoever printed it."""
    if "node" in groups or "rank" in groups:
        return _named_in(groups)
    origin = line.origin
    if origin.rank is None:
        witnessed = _witnessed(log)
        if witnessed and "raised" in witnessed and f"{witnessed['raised']}:" in f"{origin.message}:":
            return _named_in(witnessed)
        return Place(None, origin.node)
    task = origin.rank if origin.task is None else origin.task
    return Place(origin.rank, origin.node or log.nodes.get(origin.rank) or _node_of(log, task))


def _witnessed(log: Log) -> dict[str, str] | None:
    """Our own word on the first failure. The launcher often sees a rank that followed it exit first."""
    return next((groups for _, groups in _secondary_with(log, "witnessed")), None)


def _node_of(log: Log, task: int) -> str | None:
    for _, groups in _secondary_with(log, "node"):
        spans = re.findall(r"([0-9]{1,7})(?:-([0-9]{1,7}))?", groups.get("rank", ""))
        if any(int(low) <= task <= int(high or low) for low, high in spans):
            return groups["node"]
    return None


def _first_exit(log: Log) -> Place | None:
    if witnessed := _witnessed(log):
        return _named_in(witnessed)
    exits = _secondary_with(log, "rank", "node")
    if exits and _secondary_with(log, "local_rank"):  # under torchrun, Slurm's tasks are not ranks
        return Place(None, exits[0][1].get("node"))
    return _named_in(exits[0][1]) if exits else None


def _named_in(groups: dict[str, str]) -> Place:
    return Place(_first_number(groups.get("rank")), groups.get("node"))


def _first_number(text: str | None) -> int | None:
    found = re.match(r"[0-9]{1,7}", text or "")
    return int(found[0]) if found else None


def _evidence(lines: Iterable[Message]) -> tuple[Evidence, ...]:
    by_offset = {line.offset: line for line in lines}
    return tuple(Evidence(line.number, line.text) for _, line in sorted(by_offset.items()))


def _applies(step: str, values: dict[str, str]) -> bool:
    """Not if it speaks of a rank that the log does not name."""
    return all(values.get(name) for name in re.findall(r"\brank \{([a-z_]+)\}", step))


def _filled(step: str, values: dict[str, str]) -> str:
    """Text from a log enters a command only if it is a plain word."""

    def value(match: re.Match[str]) -> str:
        text = values.get(match[1], "")
        return text if _FIT_FOR_A_COMMAND.fullmatch(text) else match[1].upper()

    return PLACEHOLDER.sub(value, step)
