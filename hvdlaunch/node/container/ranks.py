"""A rank's variables inside a container. The image's own fill the gaps that the user and the order leave."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hvdlaunch.backends.containers.registry import RUNTIMES
from hvdlaunch.node.container.opening import Opened
from hvdlaunch.node.start import Start
from hvdlaunch.node.state import NodeState
from hvdlaunch.planning.variables import COMMUNICATION

if TYPE_CHECKING:
    from hvdlaunch.node.outfit import Outfitter

# Inside there is no munge, and no sight of the files that Slurm's PMIx keeps in its spool folder.
# Never under mpirun, whose files are in /tmp: there `hash` makes Open MPI miscount a node's ranks.
_SLURM_PMIX = {"PMIX_MCA_psec": "native", "PMIX_MCA_gds": "hash"}

_writing_hosts = threading.Lock()


def inherited(outfitter: "Outfitter", arrived: dict[str, str]) -> dict[str, str]:
    """What a shim brought, less what the image put there that a pin might want to set."""
    images = _contested(outfitter)
    # Over ssh the user's variables missed the launcher, so they are taken as the runtime let them in before.
    sent = {name: value for name, value in _opened(outfitter).env.items() if name in outfitter.node.forwarded}
    env = {name: value for name, value in (arrived | sent).items() if images.get(name) != value}
    # A secret of --env is in no order: it reaches only the job's environment, which Docker leaves outside.
    named = (key.removeprefix("env.") for key in outfitter.order.explicit if key.startswith("env."))
    secrets = set(named) - set(outfitter.order.settings.env)
    return env | {name: value for name, value in outfitter.node.env.items() if name in secrets}


def enclose(outfitter: "Outfitter", start: Start) -> Start:
    order, opened = outfitter.order, _opened(outfitter)
    if outfitter.hosts_file:
        _show_hosts(outfitter.hosts_file, Path(opened.container.folder, "hosts"))
    runtime = RUNTIMES[opened.container.runtime]
    for_mpi = runtime.mpi_env | (_SLURM_PMIX if order.route.launcher == "srun" else {})
    ours = {
        name: value for name, value in for_mpi.items() if order.route.starts_mpi and name not in order.kept
    }
    gaps = ours | _contested(outfitter)
    decided = {*order.forced, *order.settings.env}
    env = {name: value for name, value in gaps.items() if name not in decided} | start.env
    if "PATH" not in order.settings.env and "PATH" in opened.env:
        env["PATH"] = opened.env["PATH"]
    folders = env["LD_LIBRARY_PATH"].split(":") if env.get("LD_LIBRARY_PATH") else []
    if runtime.driver_folder and runtime.driver_folder not in folders:
        env["LD_LIBRARY_PATH"] = ":".join([*folders, runtime.driver_folder])
    if opened.gpus and "CUDA_VISIBLE_DEVICES" in outfitter.node.env:
        env["CUDA_VISIBLE_DEVICES"] = _renumbered(
            env.get("CUDA_VISIBLE_DEVICES"), outfitter.node, opened.gpus
        )
    return start._replace(env=env)


def _renumbered(selection: str | None, node: NodeState, inside: Sequence[str]) -> str:
    """Docker numbers the GPUs that it was given from 0. A rank keeps its own among them, in its order."""
    entries = node.env["CUDA_VISIBLE_DEVICES"].split(",")
    uuids = {entry: gpu.uuid for entry, gpu in zip(entries, node.facts.hardware.gpus, strict=False)}
    own = entries if selection is None else selection.split(",")
    if not {"", *entries}.issuperset(own):  # the launcher has passed on the numbers of its own node
        own = entries
    return ",".join(str(inside.index(uuids[each])) if uuids.get(each) in inside else each for each in own)


def _opened(outfitter: "Outfitter") -> Opened:
    opened: Opened = outfitter.node.kept["container"]
    return opened


def _contested(outfitter: "Outfitter") -> dict[str, str]:
    order = outfitter.order
    return {
        name: value
        for name, value in _opened(outfitter).env.items()
        if name.startswith(COMMUNICATION) or name in order.defaults or name in order.settings.env
    }


def _show_hosts(source: Path, mounted: Path) -> None:
    """In place, since a mount follows the file and not its name; and once, since ranks are reading it."""
    with _writing_hosts:
        if mounted.read_bytes() != (text := source.read_bytes()):
            mounted.write_bytes(text)
