"""How the ranks are started."""

from typing import Annotated, Literal

from msgspec import Meta

from hvdlaunch.model.settings.base import Amount, Count, Section, key

LauncherName = Literal["auto", "mpirun", "srun", "horovodrun", "torchrun"]
Flavour = Literal["openmpi", "mpich", "intel", "mvapich"]


class LaunchSettings(Section):
    launcher: Annotated[LauncherName, key("What starts the ranks.")] = "auto"
    controller: Annotated[
        Literal["auto", "mpi", "gloo"], key("Horovod's controller. Only auto falls back to Gloo.")
    ] = "auto"
    args: Annotated[tuple[str, ...], key("More arguments for the launcher.")] = ()
    ssh_args: Annotated[tuple[str, ...], key("More arguments for ssh, as in [-p, 2222].")] = ()
    mpi: Annotated[
        Flavour, key("The MPI that scripts are written for. A job uses the one that Horovod is linked with.")
    ] = "openmpi"
    pmi: Annotated[str | None, key("srun's --mpi plugin. Default: the one that fits.", form="word")] = None
    bind: Annotated[
        Literal["auto", "none"], key("auto gives each rank the cores, memory and NIC nearest to its GPU.")
    ] = "auto"
    bind_to: Annotated[str, key("mpirun's --bind-to. With none, launch.bind decides.", form="word")] = "none"
    map_by: Annotated[str, key("Open MPI's --map-by.", form="word")] = "slot"
    threads: Annotated[Count | None, key("OpenMP threads for each rank. Default: its CPUs.")] = None
    label: Annotated[
        bool | None, key("Put the rank before each line of output. Default: in submitted jobs.")
    ] = None
    stdin: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        key("The one rank that gets standard input. Default: as the launcher does it."),
    ] = None
    failure_grace: Annotated[
        Amount,
        key("How long the other ranks may idle after one has failed; 0 never ends them.", form="seconds"),
    ] = 10
    exit_timeout: Annotated[
        Amount,
        key("How long a failed job's threads and exit handlers may idle; 0 is no limit.", form="seconds"),
    ] = 300
    start_timeout: Annotated[
        Amount, key("How long the launcher may take to start every rank; 0 is no limit.", form="seconds")
    ] = 120
    gloo_address: Annotated[
        Literal["auto", "namespace", "nss_wrapper", "off"],
        key("How the host's name is made to resolve to the pinned interface, which Gloo's data follows."),
    ] = "auto"
    exit_hook: Annotated[
        bool, key("Have Python ranks report a failure as it happens, so that the first one sets the status.")
    ] = True

    def labels(self, ranks: int, submitted: bool) -> bool:
        if self.label is not None:
            return self.label
        return (submitted and ranks > 1) or self.launcher == "horovodrun"
