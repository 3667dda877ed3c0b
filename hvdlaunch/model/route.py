"""The way that a launch takes, once the nodes have been seen."""

from typing import Literal

from hvdlaunch.model.data import Data
from hvdlaunch.model.software import Mpi


class Route(Data):
    # `direct` starts the ranks itself, where there is neither Slurm nor MPI.
    launcher: Literal["mpirun", "srun", "horovodrun", "torchrun", "direct"]
    # `torch` is a DDP job. `either` serves a wrapper whose Horovod we cannot see: MPI, with Gloo on offer.
    controller: Literal["mpi", "gloo", "torch", "either"]
    mpi: Mpi | None = None
    pmi: str | None = None
    reason: str = ""  # why this is not the way that was asked for
    program_calls_mpi: bool = False  # as with mpi4py, so MPI starts the ranks whatever the controller

    @property
    def starts_mpi(self) -> bool:
        return self.program_calls_mpi or self.controller in ("mpi", "either")
