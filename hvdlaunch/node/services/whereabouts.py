"""Where this node's ranks are in their programs."""

from typing import Any

from hvdlaunch.model.sighting import Sighting
from hvdlaunch.node import stacks
from hvdlaunch.node.hooking import kept_for
from hvdlaunch.node.lookout import Lookout
from hvdlaunch.node.state import NodeState


def serve(node: NodeState, request: dict[str, Any]) -> list[Sighting]:
    """The living ranks."""
    name = request["launch"]
    lookout = kept_for(node, name, "lookout", Lookout(node.name, bool(node.facts.hardware.gpus)))
    ranks = dict(node.gates[name].ranks)
    return lookout.look(ranks, kept_for(node, name, "notes", {}), request["closely"], request["last"])


def dump(node: NodeState, request: dict[str, Any]) -> bool:
    """Whether the rank is here, and was asked to write its own stacks. Only for a job that is lost."""
    rank = node.gates[request["launch"]].ranks.get(request["rank"])
    return rank is not None and rank.hooked and rank.alive() and stacks.ask_for_dump(rank.pid)
