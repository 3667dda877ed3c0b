"""What options and the profile add to a script's own #SBATCH lines."""

import contextlib
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from hvdlaunch.backends.slurm.sinfo import gpu_count
from hvdlaunch.model.plan import Directive, Shape
from hvdlaunch.model.spec import JobSpec
from hvdlaunch.planning.directives import job_directives
from hvdlaunch.planning.shape import job_shape, requested_gpus
from hvdlaunch.scripts.directives import TASK_OPTIONS, Directives
from hvdlaunch.util.errors import InputError
from hvdlaunch.util.units import parse_seconds, time_in_words

_GPUS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "tres-per-task")
_CPUS = ("cpus-per-task", "cpus-per-gpu", "mincpus")
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
# A script that has one of a family has settled the matter.
_FAMILIES = (
    TASK_OPTIONS, _GPUS, _CPUS, _MEMORY, ("exclusive", "oversubscribe"), ("requeue", "no-requeue"),
    ("nodes", "nodelist", "nodefile", "ntasks"),
)  # fmt: skip


def added_directives(spec: JobSpec, own: Directives, name: str, more: Iterable[Directive]) -> list[Directive]:
    slurm = spec.settings.slurm
    if own.get("gpus-per-node"):  # so that an option replaces that line instead of joining it
        slurm = replace(slurm, gpu_request="gpus-per-node")
        spec = replace(spec, settings=replace(spec.settings, slurm=slurm))
    derived = _derived_shape(spec, own)
    shape = derived or Shape(
        1, 1, 1, requested_gpus(slurm) or 0, slurm.cpus_per_task, slurm.mem, bool(slurm.exclusive)
    )
    counts = {"nodes": slurm.nodes, "ntasks": slurm.ntasks, "ntasks-per-node": slurm.ntasks_per_node}
    if derived and derived.ranks_per_node > 1 and not (slurm.ntasks or slurm.ntasks_per_node):
        counts["ntasks-per-node"] = derived.ranks_per_node
    lines = [Directive(each, str(n), f"slurm.{each.replace('-', '_')}") for each, n in counts.items() if n]
    theirs = {each.name for each in own.found}
    lines += [each for each in job_directives(spec, shape, name, more, theirs) if each.name not in counts]
    return [each for each in lines if each.key in spec.explicit or not own.get(*_family(each.name))]


def _family(name: str) -> list[str]:
    return next((list(family) for family in _FAMILIES if name in family), [name])


def _derived_shape(spec: JobSpec, own: Directives) -> Shape | None:
    """The ranks' share of the profile's node, where the script's lines tell how many ranks a node has."""
    slurm = spec.settings.slurm
    numbers = {
        name: own.number(name.replace("_", "-"))
        for name in ("nodes", "ntasks", "ntasks_per_node", "cpus_per_task")
    }
    is_counted = numbers["ntasks_per_node"] or (numbers["ntasks"] and numbers["nodes"])
    if own.heterogeneous or (own.get(*TASK_OPTIONS, *_GPUS, *_CPUS) and not is_counted):
        return None
    values = {name: n for name, n in numbers.items() if n and f"slurm.{name}" not in spec.explicit}
    if gpus := own.get(*_GPUS):
        count = gpu_count(f"gpu:{gpus.value}" if gpus.name == "gpus-per-node" else gpus.value)
        if not count or gpus.name not in ("gres", "gpus-per-node"):
            return None
        slurm = slurm if slurm.gpus_per_node else replace(slurm, gpus_per_node=str(count))
    with contextlib.suppress(InputError):  # sbatch is the judge of the script's own numbers
        return job_shape(replace(spec.settings, slurm=replace(slurm, **values)), None)
    return None


def in_words(directives: Mapping[str, Directive]) -> str:
    shown = ("nodes", *TASK_OPTIONS, *_GPUS, *_CPUS, *_MEMORY)
    asked = [f"{name} {directives[name].value}" for name in shown if name in directives]
    time = "for the partition's default time"
    if limit := directives.get("time"):
        time = f"with the time limit {limit.value}"
        with contextlib.suppress(ValueError):
            seconds = parse_seconds(limit.value or "", "m")
            time = f"for {time_in_words(seconds)}" if seconds else "with no time limit"
    return f"{', '.join(asked) or 'the default resources'}; {time}"
