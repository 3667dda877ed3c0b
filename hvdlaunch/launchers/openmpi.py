"""Open MPI's mpirun. Only spellings that both 4 and 5 accept, unless the version is known."""

import os
import shutil

from hvdlaunch.launchers.base import Line, LineRequest, has_option, host_slots, one
from hvdlaunch.model.software import Mpi
from hvdlaunch.util.hostlist import fold


def runtime_parameter(mpi: Mpi | None, old: str, new: str, value: str) -> list[str]:
    """A setting of the daemons, which Open MPI 5 moved to PRRTE."""
    major = (mpi.version if mpi else "").partition(".")[0]
    return ["--prtemca", new, value] if major.isdecimal() and int(major) >= 5 else ["--mca", old, value]


def _command(request: LineRequest) -> str:
    """Called by its full path, mpirun prefers the srun beside it: in /usr/bin, that may be an old Slurm's."""
    mpi = request.route.mpi
    if not (mpi and mpi.mpirun):
        return "mpirun"
    folder, name = os.path.split(mpi.mpirun)
    by_name = shutil.which(name, path=request.search_path)
    is_first = by_name and os.path.realpath(by_name) == os.path.realpath(mpi.mpirun)
    if request.scheduler.name == "slurm" and is_first:
        beside, meant = (shutil.which("srun", path=path) for path in (folder, request.search_path))
        if beside and meant and not os.path.samefile(beside, meant):
            return name
    return mpi.mpirun


def line(request: LineRequest) -> Line:
    settings, layout, mpi = request.settings, request.layout, request.route.mpi
    argv = [_command(request), "-np", str(layout.size)]
    env: dict[str, str | None] = {}
    if request.scheduler.name == "ssh":
        argv += ["--host", host_slots(layout)]
        argv += runtime_parameter(mpi, "plm_rsh_args", "plm_ssh_args", " ".join(request.scheduler.ssh_args))
        # The hosts may have no keys for each other.
        argv += runtime_parameter(mpi, "plm_rsh_no_tree_spawn", "plm_ssh_no_tree_spawn", "1")
    elif request.scheduler.name == "local":
        argv += ["--host", f"localhost:{layout.size}"]
    elif not request.draft:
        # mpirun reads its slots from these, and a --host list could only narrow them.
        env = {
            "SLURM_NODELIST": ",".join(layout.hosts),
            "SLURM_TASKS_PER_NODE": ",".join(map(str, layout.slots)),
        }
        if request.scheduler.here not in layout.hosts and "plm_slurm_args" not in settings.args:
            # Taking that list for the whole job, it names no nodes to srun, which picks the job's first.
            nodes = f"{request.daemon_srun_args} --nodelist={fold(layout.hosts)}".strip()
            argv += runtime_parameter(mpi, "plm_slurm_args", "plm_slurm_args", nodes)
    if not has_option(settings.args, "bind-to"):
        argv += ["--bind-to", settings.bind_to]
    if not has_option(settings.args, "map-by", "N", "npernode", "npersocket"):
        argv += ["--map-by", settings.map_by]
    # mpirun stops at a parameter that is given twice.
    if request.interface and not any(word.startswith(("oob_tcp_if_", "prte_if_")) for word in settings.args):
        argv += runtime_parameter(mpi, "oob_tcp_if_include", "prte_if_include", request.interface)
    if request.label and not has_option(settings.args, "tag-output"):
        argv.append("--tag-output")
    if request.as_root and not has_option(settings.args, "allow-run-as-root"):
        argv.append("--allow-run-as-root")
    return one(*argv, *settings.args, *request.shim, env=env)
