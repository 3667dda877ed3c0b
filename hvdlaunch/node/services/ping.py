"""Tells the supervisor that this node is still there."""

from hvdlaunch.node.state import NodeState


def ping(node: NodeState, request: object) -> bool:
    return True
