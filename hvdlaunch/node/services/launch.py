"""This node's part in a launch."""

import os
import socket
from signal import SIGCONT
from typing import Any

import msgspec

from hvdlaunch.model.order import Meeting, Order, Work
from hvdlaunch.model.sighting import Wait
from hvdlaunch.node import activity, processes
from hvdlaunch.node.gate import Gate, Rank
from hvdlaunch.node.gloo_address import find_cure, write_hosts_file
from hvdlaunch.node.state import NodeState


def arm(node: NodeState, request: dict[str, Any]) -> dict[str, Any]:
    """Opens the gate. The first node also says where the ranks will meet."""
    order = msgspec.convert(request["order"], Order)
    node.gates[order.name] = gate = Gate(node, order)
    answer: dict[str, Any] = {}
    address = _address(gate)
    if node.name == order.hosts[0] and (
        order.route.controller == "torch" or order.route.launcher == "torchrun"
    ):
        with socket.create_server((address, 0)) as unused:
            answer["master"] = Meeting(address, unused.getsockname()[1])
    if order.route.controller in ("gloo", "either"):
        if node.name == order.hosts[0]:
            from hvdlaunch.node.rendezvous import Hub

            token = os.urandom(16).hex()
            hub = Hub(address, request["addresses"] or [address], token, request["ranks"])
            gate.cleanups.append(hub.close)
            answer["hub"] = Meeting(address, hub.port, token)
        answer["uncured"] = not _move_gloo(gate, address)
    return answer


def meet(node: NodeState, request: dict[str, Any]) -> None:
    gate, meeting = node.gates[request["launch"]], msgspec.convert(request["meeting"], Meeting)
    if gate.order.route.controller != "torch":
        from hvdlaunch.node.rendezvous import Relay

        relay = Relay(_address(gate), (meeting.address, meeting.port), meeting.token, request["ranks"])
        gate.cleanups.append(relay.close)
        meeting = Meeting(_address(gate), relay.port)
    gate.outfitter.meeting = meeting


def release(node: NodeState, request: dict[str, Any]) -> None:
    gate = node.gates[request["launch"]]
    master = gate.outfitter.meeting
    if master and gate.order.route.controller == "torch" and request["first"] != gate.order.hosts[0]:
        gate.outfitter.meeting = Meeting(request["first"], master.port)  # a user's line put rank 0 elsewhere
    gate.release(request["placement"])


def stdin(node: NodeState, request: dict[str, Any]) -> bool:
    node.gates[request["launch"]].type(request["text"].encode("latin-1"))
    return True


def signal(node: NodeState, request: dict[str, Any]) -> list[int]:
    """Returns the ranks that got it."""
    table, number, reached = processes.children_table(), request["number"], []
    for rank, process in _ranks(node, request).items():
        if process.alive() and (request["ranks"] is None or rank in request["ranks"]):
            pids = processes.receivers(process.pid, number, table, request["only_if_handled"])
            if request["send"]:
                processes.kill(pids, number)
            if not request["only_if_handled"]:  # it is to end, which a stopped process cannot
                processes.kill(pids, SIGCONT)
            reached += [rank] * bool(pids)
    return reached


def kill(node: NodeState, request: dict[str, Any]) -> list[str]:
    """Kills the living ranks' process groups, and those of `groups_of`, as mpirun would, and names them.

    What a rank has moved to a group of its own is meant to outlive it.
    """
    groups, doomed = processes.groups(), dict[int, str]()
    for rank, process in _ranks(node, request).items():
        if process.alive() or rank in request["groups_of"]:
            for pid in groups.get(process.group, ()):
                if not processes.is_slurm_client(pid):
                    doomed.setdefault(pid, f"{processes.name(pid)} (pid {pid})")
        if process.alive():
            doomed[process.pid] = f"rank {rank}"
    processes.kill(doomed)
    return list(doomed.values())


def work(node: NodeState, request: dict[str, Any]) -> list[tuple[int, Work]]:
    groups, table, found = processes.groups(), processes.children_table(), []
    notes = node.kept.get(f"notes {request['launch']}", {})
    for rank, process in _ranks(node, request).items():
        pids = set(groups.get(process.group, ()))
        if alive := process.alive():
            pids.update([process.pid, *processes.descendants(process.pid, table)])
        if pids:
            waits = rank in notes and notes[rank].read().wait in (Wait.INIT, Wait.COLLECTIVE, Wait.JOIN)
            found.append((rank, Work(alive, *activity.files_and_cpu(pids), waits)))
    return found


def _ranks(node: NodeState, request: dict[str, Any]) -> dict[int, Rank]:
    """A spare agent has no gate, and is told of the ranks."""
    if "processes" not in request:
        return dict(node.gates[request["launch"]].ranks)
    listed = request["processes"][node.name]
    return {rank: Rank(pid, start_time, (), group=group) for rank, (pid, start_time, group) in listed}


def close(node: NodeState, request: dict[str, Any]) -> None:
    if gate := node.gates.pop(request["launch"], None):
        gate.close()


def _address(gate: Gate) -> str:
    interface = gate.node.facts.interface(gate.order.interface)
    return interface.address if len(gate.order.hosts) > 1 and interface and interface.address else "127.0.0.1"


def _move_gloo(gate: Gate, address: str) -> bool:
    """Whether Gloo's data will take `address`."""
    node, order = gate.node, gate.order
    own = node.facts.own_address
    on_this_node = own is not None and (
        own.startswith("127.") or own in (i.address for i in node.facts.interfaces)
    )
    choice = order.settings.launch.gloo_address
    if own == address or (len(order.hosts) == 1 and on_this_node):
        return True
    if choice == "off":
        return False
    gate.outfitter.hosts_file = hosts_file = write_hosts_file(node, address)
    if order.settings.container.image:
        return True  # the runtime mounts the file
    means: tuple[str, ...] = ("namespace", "nss_wrapper") if choice == "auto" else (choice,)
    if choice == "auto" and order.route.controller == "either" and os.getuid() != 0:
        means = (
            "nss_wrapper",
        )  # these ranks probably use MPI, whose shared memory a user namespace would slow
    cure = find_cure(node, hosts_file, address, means)
    gate.outfitter.cure = cure or gate.outfitter.cure
    return cure is not None
