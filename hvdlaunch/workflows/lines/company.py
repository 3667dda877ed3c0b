"""Whether anything else in this batch job may be starting launchers on its other nodes."""

import contextlib
import os
import re
import signal

import psutil

from hvdlaunch.backends.slurm import client
from hvdlaunch.launchers.lines.carriers import command_start
from hvdlaunch.launchers.lines.names import SHELLS, base_name
from hvdlaunch.launchers.lines.steps import is_housekeeping
from hvdlaunch.workflows.lines.task_command import shell_script

# What these start elsewhere can outlive them, and is no step of the job.
_REMOTE_START = re.compile(r"\b(ssh|rsh|pdsh|pssh|clush|parallel|sbatch)\b")


def is_alone() -> bool:
    """True only when it is certain: the job's script waits for us, and has started nothing else."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as a shell leaves it for `command &`
        return False
    try:
        return _is_alone_on_node() and not _has_steps()
    except psutil.Error:
        return False


def _is_alone_on_node() -> bool:
    ours = psutil.Process()
    chain = [ours]
    for parent in ours.parents():
        if parent.name() == "slurmstepd":
            break
        chain.append(parent)
    else:
        return False
    if ".batch]" not in " ".join(parent.cmdline()) or os.getpgid(chain[-1].pid) != os.getpgrp():
        return False
    if not all(_only_waits(process.cmdline(), process.cwd()) for process in chain[1:]):
        return False
    for process in set(chain[-1].children(recursive=True)) - set(chain):
        with contextlib.suppress(psutil.NoSuchProcess):
            if not is_housekeeping(process.cmdline()):
                return False
    return True


def _only_waits(argv: list[str], folder: str) -> bool:
    """A carrier such as flock, or a shell whose scripts reach no other node behind Slurm's back."""
    if command_start(argv):
        return True
    texts = [" ".join(argv), *(shell_script(os.path.join(folder, word)) for word in argv[1:])]
    helpers = set(re.findall(r"[\w./-]+\.sh\b", "\n".join(texts)))
    texts += [shell_script(os.path.join(folder, name)) for name in helpers]
    code = re.sub(r"(?m)^\s*#.*", "", "\n".join(texts))
    return bool(argv) and base_name(argv[0]) in SHELLS and not _REMOTE_START.search(code)


def _has_steps() -> bool:
    job = os.environ.get("SLURM_JOB_ID", "")
    reply = client.call("squeue", "--steps", "--noheader", "--format=%i", f"--jobs={job}", timeout=10)
    return bool(reply.status or re.search(r"(?m)\.[0-9]+$", reply.out))
