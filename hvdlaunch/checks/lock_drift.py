"""Making a lock from what the nodes answered, and finding where two locks differ."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from hvdlaunch.checks import software_components as components
from hvdlaunch.checks.software_evidence import answered, is_wrapper
from hvdlaunch.checks.subject import Subject
from hvdlaunch.model.facts import NodeFacts
from hvdlaunch.model.lock import AT_COMMIT, LOCK_VERSION, Lock
from hvdlaunch.util.secrets import is_secret

REFUSING = ("stack", "packages")  # drift in the other sections only warns

_INSTALLERS = ("pip", "wheel", "uv")  # they change often, and never run in a job
_COMMUNICATION = re.compile(
    r"(HOROVOD|NCCL|TORCH_NCCL|GLOO|UCX|CCL|FI|I_MPI|MV2|MVP|MPICH|MPIR_CVAR|(OMPI|PRTE|PMIX)_MCA)_"
)
# Logs, build switches, installation paths, and what belongs to one job or rank.
_INCIDENTAL = re.compile(
    r"DEBUG|LOG|TIMELINE|RENDEZVOUS|^HOROVOD_(WITH|GPU_|HOSTNAME|(LOCAL_|CROSS_)?(RANK|SIZE))"
    r"|_(HOME|ROOT|DIR|PATH|LIB|INCLUDE|VERSION)$|_MCA_(orte|plm|ess|ras|rmaps|hwloc)_|_HYDRA_|yield|tmpdir"
)
# These follow from the nodes that a job gets, so one node's values say nothing about several.
_PLACED = re.compile(
    r"IFNAME|IFACE|_if_(in|ex)clude|_HCA$|NET_DEVICES|^NCCL_(NET$|IB_(DISABLE|GID_INDEX))|HIERARCHICAL|TORUS"
    r"|_MCA_(pml|btl|osc)$|^UCX_TLS$"
)


class Drift(NamedTuple):
    section: str
    name: str
    locked: str | None
    found: str | None


def communication(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value.encode("utf-8", "replace").decode()
        for name, value in sorted(env.items())
        if _COMMUNICATION.match(name) and not _INCIDENTAL.search(name) and not is_secret(name, value)
    }


def node_lock(node: NodeFacts, variables: Mapping[str, str], nodes: int = 1) -> Lock:
    software = node.software
    stack = components.stack(software)
    skipped = (*_INSTALLERS, "horovod", *software.frameworks)

    def with_commits(table: Mapping[str, str]) -> dict[str, str]:
        commits = software.commits
        return {
            name: text + AT_COMMIT + commits[name] if name in commits else text
            for name, text in table.items()
        }

    return Lock(
        version=LOCK_VERSION,
        interpreter=software.python,
        nodes=nodes,
        stack=with_commits(stack),
        packages={
            name: version
            for name, version in sorted(with_commits(software.packages).items())
            if name not in skipped
        },
        site=components.site(node),
        modules=software.modules,
        communication=dict(sorted({**communication(software.nccl_conf), **variables}.items())),
    )


def snapshot(subject: Subject) -> Lock:
    """What most nodes have. A wrapper's Python cannot be seen, so its record lists no packages."""
    nodes = answered(subject) or subject.nodes or [NodeFacts("")]
    stacks = [tuple(components.stack(node.software).items()) for node in nodes]
    usual = nodes[stacks.index(Counter(stacks).most_common(1)[0][0])]
    lock = node_lock(usual, communication(subject.env), len(subject.nodes))
    if not is_wrapper(subject):
        return lock
    return Lock(
        version=lock.version,
        nodes=lock.nodes,
        site=lock.site,
        modules=lock.modules,
        communication=lock.communication,
    )


def drift(locked: Lock, found: Lock) -> list[Drift]:
    """What a job is held to: the versions that the lock lists, and the settings that are comparable."""
    spans = locked.nodes > 1 and found.nodes > 1
    return [
        each
        for each in differences(locked, found)
        if each.locked is not None or (each.section == "communication" and locked.communication)
        if each.section != "communication" or spans or not _PLACED.search(each.name)
    ]


def differences(locked: Lock, found: Lock) -> Iterator[Drift]:
    knows_commits = min(locked.version, found.version) > 1
    ours, theirs = _sections(locked, knows_commits), _sections(found, knows_commits)
    for section, table in ours.items():
        other = theirs[section]
        for name in () if table == other else {**table, **other}:
            if not matches(table.get(name), other.get(name)):
                yield Drift(section, name, table.get(name), other.get(name))


def _sections(lock: Lock, commits: bool) -> dict[str, Mapping[str, str]]:
    def versions(table: Mapping[str, str]) -> Mapping[str, str]:
        return table if commits else {name: text.partition(AT_COMMIT)[0] for name, text in table.items()}

    modules = (module.partition("/") for module in lock.modules)
    return {
        "stack": versions(lock.stack),
        "packages": versions(lock.packages),
        "site": lock.site,
        "modules": {name: version or "loaded" for name, _, version in modules},
        "communication": lock.communication,
    }


def matches(locked: str | None, found: str | None) -> bool:
    return locked == found or bool(
        locked and found is not None and "*" in locked and fnmatchcase(found, locked)
    )


def drift_table(drifts: Sequence[Drift], where: Iterable[str] = ()) -> list[str]:
    """With `where`, a last column names each row's nodes."""
    rows = [["", "locked", "found"]]
    for each in drifts:
        name = f"module {each.name}" if each.section == "modules" else each.name
        rows.append([name, *("(none)" if value is None else value for value in (each.locked, each.found))])
    for row, nodes in zip(rows, ["on", *where] if where else (), strict=False):
        row.append(nodes)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
