"""This node's part in running inside a container."""

import contextlib
import os
from typing import Any

import msgspec

from hvdlaunch.backends.containers.pyxis import HOOK_VARIABLES
from hvdlaunch.model.container import Container, Inside, Wish
from hvdlaunch.node.container import choice, image, opening
from hvdlaunch.node.state import NodeState
from hvdlaunch.planning.variables import COMMUNICATION
from hvdlaunch.util.secrets import is_secret

_REPORTED = (*COMMUNICATION, *HOOK_VARIABLES, "CUDA_DEVICE_ORDER", "PYTHONUNBUFFERED")


def fetch(node: NodeState, request: dict[str, Any]) -> Container:
    """Asked of the first node alone, so that the others find the image pulled."""
    container = choice.decide(msgspec.convert(request, Wish), node.env)
    if container.reference and container.runtime != "docker" and not os.path.exists(container.image):
        node.send({"event": "said", "text": f"pulling {container.reference} into {container.image}"})
    image.ensure(container, node.env)
    return container


def enter(node: NodeState, request: dict[str, Any]) -> Inside:
    container = msgspec.convert(request, Container)
    node.kept["container.cleanup"] = cleanup = contextlib.ExitStack()
    node.cleanups.append(cleanup.close)
    image.ensure(container, node.env)
    opened, identity = opening.open_here(container, node.env, cleanup), image.identity(container, node.env)
    # Each conversion of a registry's image gives other bytes, so there the lock goes by its name.
    converted = container.reference and container.runtime != "docker"
    node.kept.update(
        container=opened, enter=opened.enter, image=container.reference if converted else identity
    )
    own = {name: value for name, value in opened.env.items() if name.startswith(_REPORTED)}
    return Inside(identity, opened.python, {n: v for n, v in own.items() if not is_secret(n, v)})


def close(node: NodeState, _request: None) -> None:
    if cleanup := node.kept.pop("container.cleanup", None):
        cleanup.close()
