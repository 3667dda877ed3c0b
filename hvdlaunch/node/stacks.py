"""A rank's Python stacks. py-spy reads them from its memory, and neither stops nor signals it."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from hvdlaunch.model.sighting import Stack
from hvdlaunch.node import activity, processes

DUMP_SIGNAL = signal.SIGRTMAX - 3
PY_SPY_SECONDS = 10

_OUTERMOST = ("<module>", "_run_module_as_main")


@functools.cache
def _py_spy() -> str | None:
    return shutil.which("py-spy", path=f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}")


@functools.cache
def ptrace_scope() -> int:
    """Yama's rule for us. 0: any of our processes may be read; 1: those that allow it; more: none."""
    try:
        scope = int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    except OSError:
        return 0
    return 0 if os.getuid() == 0 and scope < 3 else scope


def py_spy_may_read() -> bool:
    return ptrace_scope() < 2 and _py_spy() is not None


def sample(pid: int) -> list[Stack]:
    """The main thread's stack, a hundred times in one second. Empty if it cannot be had."""
    try:
        with tempfile.NamedTemporaryFile(prefix="hvdlaunch-") as file:
            subprocess.run(
                [_py_spy() or "py-spy", "record", f"--pid={pid}", "--nonblocking", "--idle", "--duration=1",
                 "--full-filenames", "--format=speedscope", f"--output={file.name}"],
                capture_output=True, check=True, timeout=PY_SPY_SECONDS,
            )  # fmt: skip
            record = json.load(file)
    except (OSError, subprocess.SubprocessError, ValueError):
        return []
    frames = [
        (frame["file"], frame["line"] or 0, frame["name"].rpartition(".")[2])
        for frame in record["shared"]["frames"]
    ]
    stacks = (
        tuple(frames[index] for index in reversed(indexes))
        for thread in record["profiles"]
        for indexes in thread["samples"]
        if indexes and frames[indexes[0]][2] in _OUTERMOST
    )
    return [own for stack in stacks if (own := _without_hook(stack))]


def _without_hook(stack: Stack) -> Stack:
    ours = next((index for index, frame in enumerate(stack) if frame[0] == "<hvdlaunch>"), len(stack))
    return stack[:ours]


def ask_for_dump(pid: int) -> bool:
    """Has the rank write its stacks to standard error, if it offered to and that is not a file by now."""
    try:
        target = os.readlink(f"/proc/{pid}/fd/2")
    except OSError:
        return False
    caught = activity.read(f"{pid}/status").partition(b"SigCgt:")[2].split()[:1] or [b"0"]
    offered = int(caught[0], 16) >> (DUMP_SIGNAL - 1) & 1
    willing = bool(offered) and target.startswith(("pipe:", "socket:", "/dev/pts/"))
    if willing:
        processes.kill([pid], DUMP_SIGNAL)
    return willing
