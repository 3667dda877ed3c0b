"""Whether Horovod's two-level collectives can act, and what to say when they cannot."""

import msgspec

from hvdlaunch.model.route import Route
from hvdlaunch.model.settings.horovod import HorovodSettings
from hvdlaunch.model.software import Horovod
from hvdlaunch.model.spec import JobSpec
from hvdlaunch.planning.pinning import Network


def effective_settings(
    spec: JobSpec, route: Route, network: Network, build: Horovod | None
) -> tuple[HorovodSettings, list[str]]:
    """A profile's wish is dropped where it would do nothing or harm. An option is obeyed, with a warning."""
    settings, remarks = spec.settings.horovod, []
    off: dict[str, bool | None] = {}
    for field in ("hierarchical_allreduce", "hierarchical_allgather", "torus_allreduce"):
        if not getattr(settings, field):
            continue
        name = field.replace("_", " ")
        useless = _no_effect(field, settings, route, network, build)
        slow = _over_tcp(route, network) if field != "torus_allreduce" else None
        reasons = " and ".join(filter(None, (useless and f"it has no effect {useless}", slow)))
        if not reasons:
            continue
        if f"horovod.{field}" in spec.explicit:
            remarks.append(f"warning: {name} is on as asked, but {reasons}")
        else:
            off[field] = False
            if network.nodes > 1 and route.controller != "torch":
                remarks.append(f"{name} is left off: {reasons}")
    if settings.ccl is not None and route.controller != "mpi":
        off["ccl"] = None
    if settings.ccl and (route.controller != "mpi" or (build and not build.ccl)):
        off["ccl"] = None
        remarks.append("warning: horovod.ccl has no effect: it needs MPI and a Horovod built with oneCCL")
    if settings.timeline not in (None, "DYNAMIC") and settings.cache_capacity is None:
        settings = msgspec.structs.replace(settings, cache_capacity=0)
        remarks.append(
            "the timeline turns Horovod's response cache off, which would hide the late rank; "
            "set horovod.cache_capacity to keep it"
        )
    shutdown = settings.stall_shutdown_seconds
    if shutdown and shutdown < (settings.stall_warning_seconds or 60):
        remarks.append("warning: Horovod ignores a stall_shutdown_seconds below stall_warning_seconds (60)")
    return msgspec.structs.replace(settings, **off), remarks


def _no_effect(
    field: str, settings: HorovodSettings, route: Route, network: Network, build: Horovod | None
) -> str | None:
    if route.controller == "torch":
        return "on a job that does not use Horovod"
    if network.nodes == 1:
        return "on one node"
    if route.controller == "gloo" and field != "torus_allreduce":
        return "under Gloo"
    if build and not build.nccl and not (field == "hierarchical_allgather" and build.cuda):
        return "with a Horovod built without NCCL"
    if field == "torus_allreduce" and settings.hierarchical_allreduce and not _over_tcp(route, network):
        return "beside hierarchical allreduce, which wins" if route.controller != "gloo" else None
    return None


def _over_tcp(route: Route, network: Network) -> str | None:
    if network.nodes == 1 or route.controller not in ("mpi", "either"):
        return None
    if not network.rdma:
        return "its leg between nodes would be TCP, since not every node has an RDMA port"
    if route.launcher == "horovodrun":
        return "its leg between nodes would be TCP, since horovodrun forces Open MPI's ob1"
    if route.mpi and route.mpi.flavour == "openmpi" and not route.mpi.ucx:
        return "its leg between nodes would be TCP, since this Open MPI has no UCX, or is set to leave it out"
    return None
