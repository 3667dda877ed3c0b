"""Whether the nodes still have what the job's lock lists."""

import os
from collections.abc import Iterator, Mapping

import msgspec

from hvdlaunch.checks.lock_drift import REFUSING, Drift, communication, drift, drift_table, node_lock
from hvdlaunch.checks.software_evidence import (
    FULL,
    Check,
    Weight,
    answered,
    interpreter_weight,
    is_wrapper,
    weighed,
)
from hvdlaunch.checks.subject import Subject
from hvdlaunch.model.findings import Finding, Level
from hvdlaunch.model.lock import LOCK_NAME, Lock
from hvdlaunch.model.software import Software
from hvdlaunch.model.spec import JobSpec
from hvdlaunch.util import shell
from hvdlaunch.util.files import find_upwards
from hvdlaunch.util.hostlist import fold
from hvdlaunch.util.secrets import redact_words


def lock(subject: Subject) -> Iterator[Finding]:
    """The software is what the lock lists; the site's versions, modules and settings are too, or it warns."""
    if subject.spec.lock is None:
        return
    locked, path = msgspec.convert(subject.spec.lock, Lock), subject.spec.lock_path or LOCK_NAME
    nodes, variables = answered(subject), communication(subject.env)
    if not nodes:
        yield Finding("lock", "UNKNOWN", f"no interpreter answered, so {path} was not compared")
        return
    drifted: dict[Drift, list[str]] = {}
    for node in nodes:
        for each in drift(locked, node_lock(node, variables, len(subject.nodes))):
            drifted.setdefault(each, []).append(node.name)

    def finding(check: str, level: Level, what: str, remedy: str, *sections: str) -> Finding:
        rows = {each: names for each, names in drifted.items() if each.section in sections}
        if not rows:
            return Finding(check, "OK", f"{what} as in {path}")
        return _drifted(Finding(check, level, f"{what} drifted from {path}", remedy), rows)

    remedy = restore_or_relock(subject.spec, nodes[0].software.python, len(nodes))
    yield weighed(finding("lock", "FAIL", "the software", remedy, *REFUSING), _weight(subject, locked))
    record = shell.join(["hvdlaunch", "lock", *_lock_option(subject.spec), "--from-job", "JOB"])
    remedy = f"if this is as it should be, record it with `{record}`"
    yield finding("lock-site", "WARN", "the site's versions", remedy, "site")
    yield finding("lock-settings", "WARN", "modules and settings", remedy, "modules", "communication")


def restore_or_relock(spec: JobSpec, python: str | None, nodes: int = 0) -> str:
    """The command names the job's environment, or it would lock whichever Python is first on PATH."""
    settings, words = spec.settings, ["hvdlaunch", "lock", *_lock_option(spec)]
    # A path that leads nowhere from here came from a settings file, which will name it again.
    is_lost = ("/" in spec.profile or spec.profile.endswith(".yaml")) and not os.path.exists(spec.profile)
    words += [] if is_lost or spec.profile == "auto" else ["--profile", spec.profile]
    if nodes and "SLURM_JOB_ID" in os.environ:
        words += ["-N", str(nodes)]
        words += [
            f"--{name}={value}"
            for name in ("partition", "account")
            if (value := getattr(settings.slurm, name))
        ]
    named = {"container": settings.container.image, "conda": settings.conda, "venv": settings.venv}
    own = settings.venv and python and os.path.dirname(python) == os.path.join(settings.venv, "bin")
    named["python"] = None if own else python
    words += [word for name, value in named.items() if value for word in (f"--{name}", value)]
    words += [word for name in dict.fromkeys(settings.modules) for word in ("--load", name)]
    words += [word for line in settings.setup if "setup" in spec.explicit for word in ("--setup", line)]
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        words += ["--env", f"{name}={settings.env[name]}"] if settings.env.get(name) else []
    command = shell.join(redact_words(words))
    return f"restore those versions; or accept them with `{command}`; or run once with --no-lock"


def _lock_option(spec: JobSpec) -> list[str]:
    """Left out for the lock that is found anyway, and for the site's, which a lock of your own replaces."""
    usual = (None, spec.settings.site.lock, str(find_upwards(LOCK_NAME)))
    return [] if spec.lock_path in usual else ["--lock", str(spec.lock_path)]


def _drifted(finding: Finding, rows: Mapping[Drift, list[str]]) -> Finding:
    nodes = tuple(dict.fromkeys(name for names in rows.values() for name in names))
    table = drift_table(list(rows), [fold(names) for names in rows.values()])
    return msgspec.structs.replace(finding, nodes=nodes, details=tuple(table))


def _weight(subject: Subject, locked: Lock) -> Weight:
    everyone = [node.software for node in answered(subject)]
    same_python = all(software.python == locked.interpreter for software in everyone)
    if is_wrapper(subject):
        weight = interpreter_weight(subject)
        return Weight("WARN", weight.reason) if same_python else weight
    if not same_python and all(is_set_up_step(software) for software in everyone):
        return Weight("UNKNOWN", "this step does no training, and runs in another environment")
    return FULL


def is_set_up_step(software: Software) -> bool:
    return software.program.horovod == "no" and not software.horovod and not software.frameworks


CHECKS: dict[str, Check] = {"lock": lock, "lock-site": lock, "lock-settings": lock}
