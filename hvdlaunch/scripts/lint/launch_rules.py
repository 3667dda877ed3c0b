"""Rules about the launchers' own flags, and the network that they leave a job on."""

import re
from collections import Counter
from collections.abc import Iterator

from hvdlaunch.launchers.lines.line import Option
from hvdlaunch.launchers.lines.mpi_options import NEED_TWO_DASHES
from hvdlaunch.launchers.lines.user_settings import mca_parameters
from hvdlaunch.scripts.lint.problem import Problem
from hvdlaunch.scripts.lint.script import Script
from hvdlaunch.scripts.lint.shape_rules import is_local
from hvdlaunch.scripts.text import readable

_PINNED = re.compile(
    r"SOCKET_IFNAME|_if_include|UCX_NET_DEVICES|IFACE|-iface|--network-interface|NCCL_IB_HCA"
)
_WRAP = "or let `hvdlaunch submit` or `hvdlaunch wrap` do it"
# What Open MPI 5.0.11 refuses and 4.1 takes, with what stands for it now.
_DROPPED = {
    "bind-to-socket": "--bind-to socket",
    "bind-to-none": "--bind-to none",
    "display-diffable-map": "--display map",
    "display-devel-allocation": "--display allocation",
} | dict.fromkeys(
    ("novm", "use-regexp", "do-not-resolve", "cartofile", "debugger", "tv", "ompi-server", "hnp", "xml-file",
     "report-events", "index-argv-by-rank"), "",
)  # fmt: skip


def no_interface(script: Script) -> Iterator[Problem]:
    steps = [step for step in script.steps if step.trains and not step.wrapped]
    steps = [step for step in steps if step.line.launcher != "horovodrun" or not is_local(step)]
    steps = [step for step in steps if "1" not in (step.line.value("nodes"), step.line.value("np", "ntasks"))]
    if steps and (script.allocation.nodes or 0) > 1 and not _PINNED.search(script.live_text):
        message = "the job spans nodes and names no interface: it may hang on docker0, or use a slow network"
        fix = f"set NCCL_SOCKET_IFNAME and OMPI_MCA_btl_tcp_if_include, {_WRAP}"
        yield Problem(steps[0].number, "no-interface", message, fix)


def needs_ssh(script: Script) -> Iterator[Problem]:
    shape = script.allocation
    # A job that asks for neither nodes nor tasks gets one of each.
    may_span = shape.nodes != 1 and bool(script.directives.get("nodes", "ntasks", "nodelist", "gpus"))
    for step in script.steps:
        names_several = shape.nodes != 1 and "," in (step.line.value("hosts") or "")
        is_remote = step.line.has("hosts", "hostfile") and not is_local(step) and (may_span or names_several)
        if step.line.launcher == "horovodrun" and is_remote and not step.wrapped:
            message = "horovodrun reaches the other nodes by ssh, which many clusters do not allow"
            yield Problem(step.number, "needs-ssh", message, f"start the ranks with srun or mpirun, {_WRAP}")


def openmpi5_flag(script: Script) -> Iterator[Problem]:
    # Hydra spells these with one dash, and is right to.
    for step in script.steps if not script.names_hydra else ():
        changes = {
            readable(" ".join(option.words)): new
            for option in step.line.options()
            if step.line.launcher == "mpirun" and (new := _in_version_5(option)) is not None
        }
        if changes:
            message = (
                f"Open MPI 5 refuses {', '.join(changes)}, so the job stops working when the site upgrades"
            )
            edits = [f"write {readable(new)}" if new else f"remove {old}" for old, new in changes.items()]
            yield Problem(step.number, "openmpi5-flag", message, "; ".join(edits))


def _in_version_5(option: Option) -> str | None:
    if option.name == "rank-by" and option.value.lower() in ("core", "socket", "numa"):
        return "--rank-by slot"
    if option.name in NEED_TWO_DASHES and not option.words[0].startswith("--"):
        return "-" + " ".join(option.words)
    return _DROPPED.get(option.name)


def mca_conflict(script: Script) -> Iterator[Problem]:
    for step in (each for each in script.steps if len(each.line.parts) == 1):
        given = Counter(option.values[0] for option in step.line.options("mca") if option.values)
        for name in (name for name, times in given.items() if times > 1 and "$" not in name):
            message = f"the parameter {readable(name)} is given twice, so Open MPI refuses to start"
            yield Problem(step.number, "mca-conflict", message, "keep one, with a comma between the values")
        if {"btl_tcp_if_include", "btl_tcp_if_exclude"} <= mca_parameters(step.line).keys():
            message = (
                "btl_tcp_if_include and btl_tcp_if_exclude rule each other out, so Open MPI cannot use TCP"
            )
            yield Problem(step.number, "mca-conflict", message, "keep btl_tcp_if_include alone")


RULES = (no_interface, needs_ssh, openmpi5_flag, mca_conflict)
