"""Launching a user's line: with the shim, with the environment alone, or by another launcher."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from hvdlaunch.launchers import base
from hvdlaunch.launchers.lines.additions import completed, forwarding
from hvdlaunch.launchers.lines.faults import typographic_dash
from hvdlaunch.launchers.lines.line import Line
from hvdlaunch.launchers.lines.programs import obstacle_to_shim, with_plain_programs
from hvdlaunch.launchers.lines.steps import environment_clearer
from hvdlaunch.launchers.lines.user_settings import ranks_per_node
from hvdlaunch.model.layout import Layout
from hvdlaunch.model.order import Outcome
from hvdlaunch.model.program import Program
from hvdlaunch.model.route import Route
from hvdlaunch.model.spec import JobSpec
from hvdlaunch.planning.pinning import device_pins
from hvdlaunch.planning.rails import choose_ports
from hvdlaunch.planning.variables import COMMUNICATION
from hvdlaunch.util.console import remark, warn
from hvdlaunch.util.errors import LaunchError
from hvdlaunch.workflows.launch.attempt import Attempt, run_attempt
from hvdlaunch.workflows.launch.environment import training_environment
from hvdlaunch.workflows.launch.launching import job_variables, launch
from hvdlaunch.workflows.launch.run import leave_rank
from hvdlaunch.workflows.launch.session import Session
from hvdlaunch.workflows.lines.preflight import Preflights
from hvdlaunch.workflows.lines.refusal import fault_of_line, parted_ranks, refuse, too_few_slots
from hvdlaunch.workflows.lines.request import changed, program_of, read_request
from hvdlaunch.workflows.lines.route import choose_way, unusual_plugin
from hvdlaunch.workflows.lines.stand_in import stand_in


def launch_line(spec: JobSpec, line: Line) -> int:
    spec = leave_rank(spec)
    return run_attempt(spec, lambda attempt: _start(attempt, spec, line))


def _start(attempt: Attempt, spec: JobSpec, written: Line) -> Outcome:
    spec = refuse(typographic_dash(written), spec)  # before the options that it hides are missed
    spec, variables, hosts = read_request(spec, written)
    spec = _enter_environment(spec, variables)
    is_checked = spec.settings.check.mode != "off"
    if is_checked:
        spec = refuse(fault_of_line(written, os.environ), spec)
    if written.launcher == "mpirun" and os.path.dirname(written.command) == "/bin":
        # Open MPI would take / for its prefix, and stop.
        command = os.path.join(os.path.realpath("/bin"), os.path.basename(written.command))
        written = dataclasses.replace(written, command=command)
    obstacle = obstacle_to_shim(written, os.environ)
    line = written if obstacle else with_plain_programs(written, os.environ)
    obstacle = obstacle or line.doubt
    program = Program((line.command,)) if obstacle else program_of(line)
    if line.launcher == "srun" and (plugin := unusual_plugin(line, os.environ)):
        spec = changed(spec, "launch", pmi=plugin)
    if clearer := environment_clearer(line.program):
        warn(f"{clearer} clears the environment, so the pinning will not reach the program")
    preflights = Preflights(spec, program, hosts)
    mpirun = line.command if line.launcher == "mpirun" else None
    with Session(preflights.narrowed(spec), program, hosts, mpirun=mpirun) as session:
        if not (session.route and session.interface):
            attempt.preflight(session)  # which says why, and stops
        way = choose_way(session, line)
        session.route = way.route
        if way.line is None:
            stand_in(session, line)
        elif line.launcher != "horovodrun":
            session.layout = _likely_layout(session.layout, line)
        if is_checked:
            fault = too_few_slots(session, way.line) if way.line else parted_ranks(session)
            session.spec = refuse(fault, session.spec, spec.settings.check.mode)
        preflights.run(attempt, session)
        own_line = _writer(session, way.line, obstacle or way.obstacle) if way.line else None
        return launch(session, watchers=attempt.watchers(session), own_line=own_line, typed=line.argv())


def _enter_environment(spec: JobSpec, variables: Mapping[str, str]) -> JobSpec:
    """Now, not in the session, since the modules decide which programs the line's names stand for."""
    env = {**training_environment(spec), **variables}
    os.environ.clear()
    os.environ.update(env)
    return replace(spec, prepared=True, draft=None)


def _likely_layout(allocated: Layout, line: Line) -> Layout:
    """For the preflight alone: the true one is what the shims report."""
    slots = ranks_per_node(line, len(allocated.hosts))
    return Layout(allocated.hosts, (slots,) * len(allocated.hosts), None) if slots else allocated


def _writer(session: Session, line: Line, obstacle: str) -> Callable[[base.LineRequest], base.Line]:
    """Readies the session for the user's own line, and returns what writes that line."""
    if obstacle:
        session.route = _without_shim(session, session.require_route(), obstacle)
    if obstacle or _may_start_workers(session):
        spec = changed(session.spec, "launch", bind="none")
        unpinned = {} if spec.settings.launch.threads else {"OMP_NUM_THREADS": None}
        session.spec = replace(spec, settings=replace(spec.settings, env=unpinned | spec.settings.env))

    def write(request: base.LineRequest) -> base.Line:
        whole = completed(line, request, session.env)
        if not obstacle:
            return base.one(*whole.argv(request.settings.args, request.shim))
        pins = _pins(session, request.route, line)
        whole = forwarding(whole, request, pins, session.env)
        return base.one(*whole.argv(request.settings.args), env=dict(pins))

    return write


def _may_start_workers(session: Session) -> bool:
    """Whether a task may be more than one rank. It then keeps all of its CPUs, and its own thread counts."""
    node = session.nodes[0]
    if node.software.program.horovod in ("needed", "maybe"):
        return False
    return session.layout.slots[0] < max(2, len(node.hardware.gpus) or node.granted_gpus) or not (
        node.software.program.uses_ddp or session.program.python is None
    )


def _without_shim(session: Session, route: Route, obstacle: str) -> Route:
    if session.spec.settings.container.image:
        raise LaunchError(f"--container cannot be applied to this line: {obstacle}", "leave it out")
    if session.spec.settings.launch.stdin is not None:
        raise LaunchError(f"--stdin cannot be applied to this line: {obstacle}", "leave it out")
    remark(f"pinning through the environment alone, with no binding: {obstacle}")
    if route.controller != "gloo" or route.launcher == "horovodrun":
        return route
    if session.spec.settings.launch.controller == "gloo":
        fix = "start the program with `hvdlaunch run --controller gloo train.py`"
        raise LaunchError(f"Gloo's ranks cannot be set up for this line: {obstacle}", fix)
    return Route(route.launcher, "either", route.mpi)


def _pins(session: Session, route: Route, line: Line) -> dict[str, str]:
    """Ours and the user's own, since the launcher may pass on only those that it is told to."""
    settled = job_variables(session, session.spec, route, session.layout, line.argv())
    theirs = {name: value for name, value in session.env.items() if name.startswith(COMMUNICATION)}
    settings = session.spec.settings
    ports = {tuple(port.name for port in choose_ports(settings, node.hardware)) for node in session.nodes}
    devices: Sequence[str] = ports.pop() if len(ports) == 1 else ()
    pins = {name: value for name, value in device_pins(devices).items() if name not in settled.preset}
    pins |= settled.defaults | theirs | settled.forced
    return {name: value for name, value in pins.items() if name not in settled.removed}
