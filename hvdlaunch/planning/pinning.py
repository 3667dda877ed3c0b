"""The variables that put every library on the same fast path."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hvdlaunch.model.hardware import Port
from hvdlaunch.model.route import Route
from hvdlaunch.model.settings import Settings
from hvdlaunch.planning.variables import Pin

# MKL and OpenBLAS follow the first. Their own variables would beat a program that sets it for itself.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


class Network(NamedTuple):
    nodes: int
    interface: str | None
    rdma: bool  # every node has ports of the job's fabric
    mixed: bool = False  # only some have
    ambiguous: bool = False  # NCCL matches by prefix, and another interface's name starts with this one's


def job_pins(settings: Settings, route: Route, network: Network) -> Iterator[Pin]:
    """Those that are the same on every node."""
    yield from _interface_pins(route, network)
    yield from _fabric_pins(settings, network)
    if route.starts_mpi:
        yield from _mpi_pins(settings, route, network)
    yield Pin("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the order that Slurm, NVML and our binding use
    yield Pin("PYTHONUNBUFFERED", "1")


def _interface_pins(route: Route, network: Network) -> Iterator[Pin]:
    name = network.interface
    if name is None:
        return
    yield Pin("NCCL_SOCKET_IFNAME", f"={name}" if network.ambiguous else name, "network.interface")
    variables = ["GLOO_SOCKET_IFNAME"]
    if route.controller != "torch":
        variables.append("HOROVOD_GLOO_IFACE")
    if route.starts_mpi:
        flavour = route.mpi.flavour if route.mpi else "openmpi"
        variables.append("OMPI_MCA_btl_tcp_if_include" if flavour == "openmpi" else "FI_TCP_IFACE")
        if flavour in ("mpich", "mvapich") and route.launcher == "srun":  # Hydra's -iface sets it otherwise
            variables.append("MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE")
    if not network.rdma:
        variables.append("UCX_NET_DEVICES")
    yield from (Pin(variable, name, "network.interface") for variable in variables)


def _fabric_pins(settings: Settings, network: Network) -> Iterator[Pin]:
    fabric, roce = settings.network.fabric, settings.network.roce
    if fabric in ("ethernet", "none") or network.mixed:
        yield Pin("NCCL_IB_DISABLE", "1", "network.fabric")
    elif fabric != "auto" and network.rdma and network.nodes > 1:
        yield Pin("NCCL_NET", "IB", "network.fabric")  # an error, where NCCL would fall back to TCP
    if fabric == "roce":
        yield Pin("NCCL_IB_ROCE_VERSION_NUM", "2", "network.fabric")
    for field, variables in (
        ("gid_index", ("NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX")),
        ("traffic_class", ("NCCL_IB_TC", "UCX_IB_TRAFFIC_CLASS")),
        ("service_level", ("NCCL_IB_SL", "UCX_IB_SL")),
    ):
        if (value := getattr(roce, field)) is not None:
            yield from (Pin(variable, str(value), f"network.roce.{field}") for variable in variables)


def _mpi_pins(settings: Settings, route: Route, network: Network) -> Iterator[Pin]:
    flavour = route.mpi.flavour if route.mpi else "openmpi"
    if flavour == "openmpi":
        if not network.rdma or network.nodes == 1:
            yield Pin("OMPI_MCA_pml", "ob1")
            yield Pin("OMPI_MCA_btl", "self,vader,tcp")
        elif route.mpi and route.mpi.ucx and settings.network.fabric != "auto":
            # Under auto the ports may be of a kind that UCX does not drive, so Open MPI picks.
            yield Pin("OMPI_MCA_pml", "ucx")
            yield Pin("OMPI_MCA_btl", "^openib,uct")
    elif flavour == "mvapich" and settings.launch.bind_to == "none":
        # MVAPICH would put each rank on one core, and then give up MPI_THREAD_MULTIPLE.
        yield Pin("MV2_ENABLE_AFFINITY", "0")
        yield Pin("MVP_ENABLE_AFFINITY", "0")
    elif flavour == "intel" and network.rdma and settings.network.fabric != "auto":
        # mlx drives only NVIDIA's adapters. Under auto they may be Omni-Path, so Intel MPI picks.
        yield Pin("I_MPI_OFI_PROVIDER", "mlx")


def device_pins(names: Sequence[str], nearest: str | None = None) -> dict[str, str]:
    """NCCL sees all of the node's ports and picks by distance itself. UCX gets the rank's own."""
    if not names:
        return {}
    with_ports = [name if ":" in name else f"{name}:1" for name in names]
    return {"NCCL_IB_HCA": "=" + ",".join(names), "UCX_NET_DEVICES": nearest or ",".join(with_ports)}


def gid_pin(ports: Sequence[Port], nccl: str | None) -> dict[str, str]:
    """NCCL finds the RoCE v2 GID itself from 2.21 on, and takes the unroutable index 0 before."""
    indexes = {port.roce_v2_gid for port in ports if port.link_layer == "Ethernet"}
    release = tuple(int(part) for part in (nccl or "").split(".")[:2] if part.isdecimal())
    if len(indexes) == 1 and None not in indexes and release and release < (2, 21):
        return {"NCCL_IB_GID_INDEX": str(indexes.pop())}
    return {}
