"""Picking the interface, with the nodes' help."""

from collections.abc import Mapping, Sequence

from hvdlaunch.model.facts import NodeFacts
from hvdlaunch.model.spec import JobSpec
from hvdlaunch.planning.interface import Choice, Timings, choose_interface
from hvdlaunch.planning.user_interface import excluded_interfaces, wanted_interfaces
from hvdlaunch.supervise.fleet import Fleet


def pick_interface(
    spec: JobSpec,
    env: Mapping[str, str],
    nodes: Sequence[NodeFacts],
    fleet: Fleet,
    ports: Mapping[str, Mapping[str, int]],
    token: str,
) -> Choice:
    """`ports` says where each node listens on each of its addresses."""

    def target(node: NodeFacts, name: str) -> tuple[str, int]:
        address = next(each.address or "" for each in node.interfaces if each.name == name)
        return address, ports[node.name].get(address, 0)

    def ring(names: Sequence[str], size: int) -> Timings:
        following = {
            node.name: (after.name, {name: target(after, name) for name in names})
            for node, after in zip(nodes, [*nodes[1:], nodes[0]], strict=True)
        }
        answers = fleet.ask("ring", {"next": following, "token": token, "size": size})
        return {name: {host: seconds[name] for host, seconds in answers.items()} for name in names}

    wanted, warnings = wanted_interfaces(spec, env, nodes)
    choice = choose_interface(wanted, nodes, ring, excluded_interfaces(spec, env, nodes[0]))
    if token:
        fleet.tell("ring.close")
    return Choice(choice.interface, warnings + choice.findings)
