"""Putting payload/hook.py and whereabouts.py under a rank that is plainly a Python program."""

import contextlib
import os
from typing import TypeVar

from hvdlaunch.model.order import Order
from hvdlaunch.node import stacks
from hvdlaunch.node.notes import Notes
from hvdlaunch.node.start import Start
from hvdlaunch.node.state import NodeState
from hvdlaunch.planning.program import describe, python_target
from hvdlaunch.util.own_install import payload_text

T = TypeVar("T")

# A program that starts itself again from /proc's copy of its command line runs without the hook.
_PLAINLY = "import os, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
_SOURCE = f"__import__('os').environ.pop('HVDLAUNCH_HOOK', {_PLAINLY!r})"
_HOOK = f"exec(compile({_SOURCE}, '<hvdlaunch>', 'exec'), {{}})"
# prctl(PR_SET_PTRACER): Yama then lets the agent's py-spy read this rank. It lasts through exec, not fork.
_ALLOW_READING = "libc.prctl(0x59616D61, ctypes.c_ulong({}), 0, 0, 0)"


def with_hook(node: NodeState, order: Order, start: Start, rank: int) -> Start:
    if order.settings.hang.shortest and stacks.ptrace_scope() == 1:
        start = start._replace(calls=(*start.calls, _ALLOW_READING.format(os.getpid())))
    program = describe(start.argv, order.settings.python)
    plain = program.module or (program.script or "").endswith(".py")
    if not (
        order.settings.launch.exit_hook and plain and program.python and not start.argv[0].endswith(".py")
    ):
        return start
    at = python_target(start.argv)
    unbuffered_by_us = "PYTHONUNBUFFERED" in order.defaults and "PYTHONUNBUFFERED" not in order.settings.env
    call = f"run({order.name!r}, {rank}, {unbuffered_by_us and '-u' not in start.argv[:at]})"
    hook = "\n".join((payload_text("hook"), _whereabouts(node, order, rank), call))
    return start._replace(
        argv=[*start.argv[:at], "-c", _HOOK, *start.argv[at:]],
        env=start.env | {"HVDLAUNCH_HOOK": hook},
        pinned=(*start.pinned, "HVDLAUNCH_HOOK"),
        hooked=True,
    )


def _whereabouts(node: NodeState, order: Order, rank: int) -> str:
    limits = order.settings.hang
    if limits.shortest is None:
        return ""
    lines = [payload_text("whereabouts"), f"offer_stack({stacks.DUMP_SIGNAL}, {stacks.py_spy_may_read()})"]
    with contextlib.suppress(OSError):  # then the rank is followed as one behind a wrapper is
        notes = Notes()
        kept_for(node, order.name, "notes", dict[int, Notes]())[rank] = notes
        lines.append(f"keep_notes({notes.segment}, {notes.token}, {bool(limits.timeout)})")
    source = "\n".join(lines)
    return f"exec(compile({source!a}, '<hvdlaunch>', 'exec'), {{'__name__': 'hvdlaunch'}})"


def kept_for(node: NodeState, launch: str, name: str, new: T) -> T:
    """What the node keeps under this name until the launch ends. The first caller's `new` becomes that."""
    key = f"{name} {launch}"
    kept: T = node.kept.setdefault(key, new)
    if kept is new:
        node.gates[launch].cleanups.append(lambda: node.kept.pop(key))
    return kept
