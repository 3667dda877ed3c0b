"""Starting ranks on a session's nodes."""

import os
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec

from hvdlaunch.backends.slurm.allocation import step_options_in
from hvdlaunch.launchers.base import Line, LineRequest
from hvdlaunch.launchers.registry import launcher_line
from hvdlaunch.model.facts import NodeFacts
from hvdlaunch.model.layout import Layout
from hvdlaunch.model.order import Meeting, Order, Outcome
from hvdlaunch.model.program import Program
from hvdlaunch.model.route import Route
from hvdlaunch.model.spec import JobSpec
from hvdlaunch.planning import variables
from hvdlaunch.planning.hierarchy import effective_settings
from hvdlaunch.planning.horovod_env import horovod_pins
from hvdlaunch.planning.layout import as_launched
from hvdlaunch.planning.pinning import Network, job_pins
from hvdlaunch.planning.rails import choose_ports
from hvdlaunch.planning.user_interface import EXCLUDE_VARIABLE
from hvdlaunch.planning.variables import Pin, Settled
from hvdlaunch.supervise.launch import Launch
from hvdlaunch.supervise.streams import Sink
from hvdlaunch.supervise.watcher import Watcher
from hvdlaunch.util import shell
from hvdlaunch.util.console import count, remark, warn
from hvdlaunch.util.hostlist import fold
from hvdlaunch.util.own_install import shim_command
from hvdlaunch.util.secrets import is_secret, redact_words
from hvdlaunch.workflows.launch.launcher_args import fit_args

if TYPE_CHECKING:
    from hvdlaunch.workflows.launch.session import Session

_CONTROLLERS = {"mpi": "MPI", "either": "MPI", "gloo": "Gloo", "torch": "torch.distributed"}


def launch(
    session: "Session",
    program: Program | None = None,
    *,
    spec: JobSpec | None = None,
    layout: Layout | None = None,
    route: Route | None = None,
    watchers: Sequence[Watcher] = (),
    sink: Sink | None = None,
    quiet: bool = False,
    own_line: Callable[[LineRequest], Line] | None = None,
) -> Outcome:
    """Runs one launch to its end. What is not given is the session's.

    `sink` takes the output in place of our own streams. `own_line` writes a user's launcher line, with
    the request's `shim` before each program; its launcher then decides the ranks and the exit status.
    """
    if route is None and (spec or layout) and session.interface:
        route = session.choose_route(
            spec or session.spec, program or session.program, layout or session.layout
        )
    route = route or session.require_route()
    program, spec, layout = program or session.program, spec or session.spec, layout or session.layout
    layout = layout if own_line else as_launched(layout, route, session.scheduler)
    settled = job_variables(session, spec, route, layout)
    order = _order(session, spec, route, layout, settled, () if own_line else program.argv)
    for text in filter(None, () if quiet else (route.reason, *settled.remarks)):
        remark(text)
    try:
        master = _arm(session, order, layout)
        request = _line_request(session, spec, order, layout, master)
        request, line = _write_line(session, request, own_line or launcher_line)
        if not quiet:
            _announce(order, layout, request, line, counted=not own_line)
        hidden = () if own_line else step_options_in(session.env)
        env = {name: value for name, value in session.env.items() if name not in hidden} | line.env
        env[EXCLUDE_VARIABLE] = None
        if route.launcher == "mpirun" and not any("launch_agent" in name for name in request.mca):
            env = session.daemon_env | env
        needs_all = not own_line or session.nodes[0].software.program.horovod == "needed"
        running = Launch(session.fleet, order, None if own_line else layout, watchers, needs_all)
        return running.run(
            line.commands, {n: v for n, v in env.items() if v is not None}, session.signals, sink
        )
    finally:
        session.fleet.tell("launch.close", {"launch": order.name}, layout.hosts)


def job_variables(session: "Session", spec: JobSpec, route: Route, layout: Layout) -> Settled:
    """The pins that are the same on every node."""
    settings, nodes = spec.settings, session.nodes_of(layout)
    network = _network(spec, nodes, session.interface or "")
    horovod, remarks = effective_settings(spec, route, network, nodes[0].software.horovod)
    pins = list(job_pins(settings, route, network))
    if route.controller != "torch":
        pins += horovod_pins(horovod)
    if settings.launch.threads:
        pins.append(Pin("OMP_NUM_THREADS", str(settings.launch.threads), "launch.threads"))
    if network.mixed and len(nodes) > 1:
        remarks.append("warning: only some nodes have an RDMA port, so all of them use TCP")
    settled = variables.settle(pins, spec, session.env)
    if spec is not session.spec:  # its `env` has not been through the session's set-up
        settled.forced.update(variables.exports(spec))
    fitted = fit_args(settings.launch, route)
    settled.forced.update(fitted.variables)
    harmful = variables.harmful(
        session.env | settled.forced, network.rdma, len(nodes), route.launcher == "mpirun"
    )
    return settled._replace(remarks=[*remarks, *settled.remarks, *fitted.remarks, *harmful])


def _network(spec: JobSpec, nodes: Sequence[NodeFacts], interface: str) -> Network:
    with_ports = [bool(choose_ports(spec.settings, node.hardware)) for node in nodes]
    names = {each.name for node in nodes for each in node.interfaces} - {interface}
    ambiguous = any(name.startswith(interface) for name in names)
    return Network(len(nodes), interface, all(with_ports), any(with_ports) and not all(with_ports), ambiguous)


def _order(
    session: "Session", spec: JobSpec, route: Route, layout: Layout, settled: Settled, argv: tuple[str, ...]
) -> Order:
    env = session.env
    theirs = {name: value for name, value in env.items() if name.startswith(variables.COMMUNICATION)}
    defaults = (
        settled.defaults | theirs | {name: env[name] for name in variables.exports(spec) if name in env}
    )
    forced: dict[str, str | None] = {**settled.forced, EXCLUDE_VARIABLE: None}
    if route.controller == "gloo":
        forced |= {"HOROVOD_CONTROLLER": "gloo", "HOROVOD_CPU_OPERATIONS": "gloo"}
    elif route.controller == "mpi" and env.get("HOROVOD_CONTROLLER", "mpi").lower() != "mpi":
        forced |= {
            "HOROVOD_CONTROLLER": "mpi",
            "HOROVOD_CPU_OPERATIONS": forced.get("HOROVOD_CPU_OPERATIONS"),
        }
    defaults |= {name: env[name] for name in ("HVDLAUNCH_ATTEMPT", "HVDLAUNCH_TRIAL") if name in env}
    if argv:
        forced["PATH"] = env.get(
            "PATH"
        )  # an mpirun that is called by its full path puts its own folder first
        defaults |= {
            name: env[name] for name in ("SLURM_CPUS_PER_TASK", "SLURM_NTASKS_PER_NODE") if name in env
        }
        if session.scheduler.name == "slurm":
            forced["SLURM_NTASKS"] = str(layout.size)
    unwanted = [name for name, value in spec.settings.env.items() if value is None]
    return Order(
        f"hvdlaunch-{os.urandom(12).hex()}",
        spec.settings,
        route,
        layout.hosts,
        session.interface or "",
        argv,
        layout.cpus_per_rank if argv else None,
        _network(spec, session.nodes_of(layout), "").rdma,
        defaults,
        forced,
        (*theirs, *unwanted),
        spec.explicit,
        label=bool(argv) and spec.settings.launch.labels(layout.size, submitted=spec.draft is not None),
    )


def _arm(session: "Session", order: Order, layout: Layout) -> Meeting | None:
    """Readies the nodes. Returns where torch's ranks meet, if they do."""
    found = [node.interface(order.interface) for node in session.nodes_of(layout)]
    with_gloo = order.route.controller in ("gloo", "either")
    addresses = [each.address for each in found if each and with_gloo and len(found) > 1]
    # A user's line may start more ranks than the job has tasks, and the rendezvous' bounds follow this.
    ranks = layout.size if order.argv else max(layout.size, 64 * len(layout.hosts))
    answers = session.fleet.ask(
        "launch.arm", {"order": order, "addresses": addresses, "ranks": ranks}, layout.hosts
    )
    first = answers[layout.hosts[0]]
    if meeting := first.get("hub") or first.get("master"):
        session.fleet.ask(
            "launch.meet", {"launch": order.name, "meeting": meeting, "ranks": ranks}, layout.hosts
        )
    uncured = [host for host, answer in answers.items() if answer.get("uncured")]
    if uncured and order.route.controller == "gloo":
        warn(
            f"on {fold(uncured)}, Gloo's data will not take {order.interface}, but the address that the "
            "host's name resolves to. Only CPU tensors and control messages go that way\n"
            "  fix: use MPI, or ask your site to allow user namespaces or to install nss_wrapper"
        )
    return msgspec.convert(first["master"], Meeting) if "master" in first else None


def _line_request(
    session: "Session", spec: JobSpec, order: Order, layout: Layout, master: Meeting | None
) -> LineRequest:
    route, software, launch_settings = order.route, session.nodes[0].software, spec.settings.launch
    interface: str | None = order.interface
    if len(layout.hosts) == 1:
        interface = "lo" if route.launcher == "horovodrun" else None  # or it searches for one
    elif not session.scheduler.here and order.interface not in (name for _, name in socket.if_nameindex()):
        interface = None  # mpirun runs here, on a login node that is not on the fabric
    return LineRequest(
        msgspec.structs.replace(launch_settings, args=fit_args(launch_settings, route).args),
        route,
        layout,
        session.scheduler,
        shim=shim_command(order.name),
        interface=interface,
        label=launch_settings.labels(layout.size, submitted=spec.draft is not None),
        interactive=any(map(os.isatty, (0, 1, 2))) or launch_settings.stdin is not None,
        executable=software.horovodrun if route.launcher == "horovodrun" else software.python,
        meeting=master,
        as_root=os.getuid() == 0,
        daemon_srun_args=session.env.get("OMPI_MCA_plm_slurm_args", ""),
        search_path=session.env.get("PATH", ""),
    )


def _write_line(
    session: "Session", request: LineRequest, write: Callable[[LineRequest], Line]
) -> tuple[LineRequest, Line]:
    if not session.container:
        return request, write(request)
    from hvdlaunch.workflows.launch.container import container_line

    return container_line(session.container, request, write)


def _announce(order: Order, layout: Layout, request: LineRequest, line: Line, counted: bool) -> None:
    who = f"{count(layout.size, 'rank')} on {fold(layout.hosts)}" if counted else "pinned"
    remark(f"{who}: {_CONTROLLERS[order.route.controller]} over {order.interface}{' and RDMA' * order.rdma}")
    text = _readable(order, request, line)
    remark(f"running: {text if len(text) < 4000 else text[:4000] + ' ...'}")


def _readable(order: Order, request: LineRequest, line: Line) -> str:
    """The shim only becomes the program, so the line reads as if the launcher started that."""
    if order.route.launcher == "direct":
        return shell.join(redact_words(order.argv))
    # A container's command before the shim stays.
    shim = shell.join(redact_words(request.shim[-len(shim_command("")) :]))
    text = shell.join(redact_words(line.commands[0])).replace(f"{shim} --node ", "")
    return text.replace(shim, shell.join(redact_words(order.argv)))


def preview(session: "Session") -> str:
    """The variables and the line that `launch` would use. Those of single nodes and ranks are left out."""
    spec, route = session.spec, session.require_route()
    layout = as_launched(session.layout, route, session.scheduler)
    settled = job_variables(session, spec, route, layout)
    for text in filter(None, (route.reason, *settled.remarks)):
        remark(text)
    order = _order(session, spec, route, layout, settled, session.program.argv)
    request = _line_request(session, spec, order, layout, None)
    pins = (settled.defaults | settled.forced).items()
    exports = [f"export {name}={shell.quote(value)}" for name, value in pins if not is_secret(name, value)]
    return "\n".join([*exports, _readable(order, *_write_line(session, request, launcher_line))])
