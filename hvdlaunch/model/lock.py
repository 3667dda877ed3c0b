"""A record of a software stack. Only what it lists is held to."""

from typing import Annotated

from hvdlaunch.model.settings.base import Natural, Section, key

LOCK_NAME = "hvdlaunch.lock"
RAN_WITH_NAME = "ran-with.lock"  # in a job's record
LOCK_VERSION = 2  # from 2, a version is followed by its commit, where it has one
AT_COMMIT = " @ "


class Lock(Section):
    version: Annotated[int, key("Of the file's format.", ge=1, le=LOCK_VERSION)]
    interpreter: Annotated[str | None, key("The Python that was looked at.")] = None
    nodes: Annotated[Natural, key("How many nodes were looked at.")] = 1
    stack: Annotated[dict[str, str], key("Python, Horovod, frameworks, MPI, NCCL, CUDA.", form="line")] = {}
    packages: Annotated[dict[str, str], key("The other Python distributions.", form="line")] = {}
    site: Annotated[dict[str, str], key("Driver, HCA firmware, UCX and rdma-core.", form="line")] = {}
    modules: Annotated[tuple[str, ...], key("The loaded environment modules.")] = ()
    communication: Annotated[dict[str, str], key("Variables for Horovod, NCCL, MPI and UCX.")] = {}
