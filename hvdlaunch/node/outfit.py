"""What each rank of a launch gets on this node: its command, variables, CPUs and memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvdlaunch.model.hardware import Binding
from hvdlaunch.model.order import Meeting, Order
from hvdlaunch.node.gloo_address import Cure
from hvdlaunch.node.hooking import with_hook
from hvdlaunch.node.start import Start as Start
from hvdlaunch.node.state import NodeState
from hvdlaunch.planning import pinning
from hvdlaunch.planning.binding import bind_ranks
from hvdlaunch.planning.rails import choose_ports
from hvdlaunch.planning.ranks import Place, ddp_variables, gloo_variables, with_note
from hvdlaunch.util.own_install import payload_text

MARKER = "HVDLAUNCH_LAUNCH"

_FEW_CPUS = 4


class Arrival(NamedTuple):
    """A shim, as its launcher started it."""

    env: dict[str, str]
    argv: list[str]
    cpus: tuple[int, ...]


class Outfitter:
    def __init__(self, node: NodeState, order: Order) -> None:
        self.node = node
        self.order = order
        self.meeting: Meeting | None = None  # this node's relay, or torch's master
        self.hosts_file: Path | None = None
        self.cure = Cure()
        self.marker = f"{order.name}/{node.name}"

    def for_node(self, arrival: Arrival) -> Start:
        """torchrun itself, which starts this node's ranks."""
        number = str(self.order.hosts.index(self.node.name))
        own = {"PET_NODE_RANK": number, MARKER: self.marker}
        quiet = {"OMP_NUM_THREADS": "1"}  # or it sets that itself, with a warning
        return Start(arrival.argv[1:], quiet | arrival.env | self.node.forwarded | own)

    def for_rank(self, arrival: Arrival, place: Place, shares_cpus: bool) -> Start:
        """`shares_cpus` is false where the launcher has bound each rank already."""
        order = self.order
        binding = bind_ranks(order.settings, self.node.facts.hardware, place.local_size, arrival.cpus)[
            place.local_rank
        ]
        cpus = len(binding.cpus) or max(1, len(arrival.cpus) // place.local_size)
        if not shares_cpus:
            binding, cpus = Binding(gpu=binding.gpu, port=binding.port), len(arrival.cpus)

        env = arrival.env | self.node.forwarded
        if order.settings.container.image:
            from hvdlaunch.node.container.ranks import inherited

            env = inherited(self, arrival.env)
        env |= self._own_gpus()
        if order.route.launcher == "torchrun" and order.settings.env.get("OMP_NUM_THREADS", "") is not None:
            env.pop("OMP_NUM_THREADS", None)  # torchrun's default of 1; the user's own is in the order
        own = self._node_pins(
            binding, cpus, threads="OMP_NUM_THREADS" not in {*env, *order.defaults, *order.forced}
        )
        defaults = {name: value for name, value in own.items() if name not in order.kept} | order.defaults
        forced = order.forced | self._rank_variables(place, env) | self.cure.env
        if "network.hcas" in order.explicit:
            forced |= {name: own[name] for name in ("NCCL_IB_HCA", "UCX_NET_DEVICES") if name in own}
        env = {name: value for name, value in (defaults | env | forced).items() if value is not None}
        env = with_note(env, arrival.env)

        calls = (f"prefer_memory({binding.numa})" if binding.numa is not None else "", self.cure.call)
        pinned = tuple(name for name in defaults | forced if name in env)
        argv = list(order.argv) or [order.masked.get(word, word) for word in arrival.argv]
        start = Start(argv, env, binding.cpus, tuple(filter(None, calls)), pinned)
        start = with_hook(self.node, order, start, place.rank)
        if order.settings.container.image:
            from hvdlaunch.node.container.ranks import enclose

            return enclose(self, start)
        return start

    def _own_gpus(self) -> dict[str, str]:
        """Hydra gives every rank the values of mpirun's node, where the job may have other GPUs."""
        order = self.order
        if order.route.launcher != "mpirun" or not order.argv or order.settings.container.image:
            return {}
        typed = " ".join(order.settings.launch.args)
        names = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
        return {name: self.node.env[name] for name in names if name in self.node.env and name not in typed}

    def _node_pins(self, binding: Binding, cpus: int, threads: bool) -> dict[str, str]:
        order, facts = self.order, self.node.facts
        pins: dict[str, str] = {}
        if threads and "OMP_NUM_THREADS" not in order.kept:
            pins |= dict.fromkeys(pinning.THREAD_VARIABLES, str(min(cpus, order.cpus_per_rank or cpus)))
        if cpus < _FEW_CPUS and order.route.controller in ("mpi", "either"):
            # Horovod's own thread would spin in MPI on a core that the training needs.
            pins["OMPI_MCA_mpi_yield_when_idle"] = "1"
        if order.rdma:
            ports = choose_ports(order.settings, facts.hardware)
            pins |= pinning.device_pins([port.name for port in ports], binding.port)
            pins |= pinning.gid_pin(ports, facts.software.horovod.nccl if facts.software.horovod else None)
        return pins

    def _rank_variables(self, place: Place, env: dict[str, str]) -> dict[str, str]:
        route = self.order.route
        variables = {
            MARKER: self.marker,
            "HVDLAUNCH_RANK": str(place.rank),
            "HVDLAUNCH_SIZE": str(place.size),
        }
        if route.controller == "torch" and self.meeting:
            trainer = self.node.facts.software.program.uses_trainer
            variables |= ddp_variables(place, self.meeting, route.launcher, trainer, env)
        elif route.controller in ("gloo", "either") and self.meeting:
            variables |= gloo_variables(place, self.node.name, self.meeting)
        if self.order.settings.monitor.debug:
            from hvdlaunch.node.monitor.nccl_log import debug_variables

            variables |= debug_variables(self.order, place.rank)
        return variables


def answer_for(start: Start, folder: str) -> dict[str, object]:
    """As the shim reads it."""
    prelude: Sequence[str] = (payload_text("confine"), *start.calls) if start.calls else ()
    return {
        "argv": [os.fsencode(word) for word in start.argv],
        "env": {os.fsencode(name): os.fsencode(value) for name, value in start.env.items()},
        "folder": os.fsencode(folder),
        "cpus": list(start.cpus),
        "prelude": "\n".join(prelude),
    }
