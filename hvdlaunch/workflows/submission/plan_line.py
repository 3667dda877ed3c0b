"""`hvdlaunch submit -- LAUNCHER ...`: asking Slurm for what the line needs, or refusing it at once."""

from collections.abc import Sequence

from msgspec.structs import replace

from hvdlaunch.config.hosts import parse_hosts
from hvdlaunch.launchers.lines.faults import Fault, awaited_nodes, typographic_dash
from hvdlaunch.launchers.lines.line import Line
from hvdlaunch.launchers.lines.split import split_text
from hvdlaunch.launchers.lines.user_settings import number_of, stated_per_node
from hvdlaunch.model.spec import JobSpec
from hvdlaunch.util.errors import InputError

_COUNTS = ("nodes", "ntasks", "ntasks_per_node")


def fit_to_line(spec: JobSpec, argv: Sequence[str]) -> tuple[JobSpec, list[str]]:
    """The line's counts beat the profile's, and submit's own options beat both. Also returns any warnings."""
    line = split_text(argv)
    assert line
    remarks = judged(typographic_dash(line), spec)
    slurm = spec.settings.slurm
    given = {name: getattr(slurm, name) for name in _COUNTS if f"slurm.{name}" in spec.explicit}
    wanted = {name: number for name, number in _counts(line).items() if number}
    if wanted and not given.keys() - {"nodes"}:
        counts = dict.fromkeys(_COUNTS) | wanted | given
        if "ntasks" not in wanted:
            counts["nodes"] = counts["nodes"] or slurm.nodes
        elif given:  # with three counts, one would disagree
            counts["ntasks_per_node"] = None
            counts["ntasks"] = max(wanted["ntasks"], given["nodes"] or 1)
        slurm = replace(slurm, **counts)
        spec = replace(spec, settings=replace(spec.settings, slurm=slurm))
    awaited = awaited_nodes(line.argv()) if line.launcher == "torchrun" else None
    if awaited and awaited[0] > 1:
        message = f"torchrun waits for {awaited[0]} nodes, and this line starts it on the first alone"
        fix = f"let hvdlaunch start it: hvdlaunch submit -N {awaited[0]} --launcher torchrun train.py"
        # A job that is told to take one node may be one of several that join.
        remarks += judged(Fault(message, fix, sure=given.get("nodes") != 1), spec)
    return spec, remarks


def judged(fault: Fault | None, spec: JobSpec) -> list[str]:
    if fault and fault.sure and spec.settings.check.mode == "fail":
        raise InputError(fault.message, f"{fault.fix}; --check warn submits it as it is")
    return [f"warning: {fault.message}\n  fix: {fault.fix}"] if fault else []


def _counts(line: Line) -> dict[str, int | None]:
    if line.launcher == "torchrun":
        return {"ntasks_per_node": stated_per_node(line)}
    ranks = sum(number_of(Line(line.launcher, "", (part,)), "np", "ntasks") or 0 for part in line.parts)
    nodes = number_of(line, "nodes")
    if lists := [option.value.rstrip(",") for option in line.options("host", "hosts")]:
        nodes = min(len(parse_hosts(",".join(lists))), ranks) or None
    elif line.launcher == "horovodrun" and not line.has("hostfile"):
        nodes = 1
    each = stated_per_node(line) if not (ranks and nodes) else None
    return {"nodes": nodes, "ntasks": ranks, "ntasks_per_node": each}
