"""What a line's ranks run, and whether a shim can stand before it."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace

from hvdlaunch.launchers.lines.line import Line, Option, Part
from hvdlaunch.launchers.lines.names import is_python
from hvdlaunch.launchers.lines.steps import starts_own_ranks


def obstacle_to_shim(line: Line, env: Mapping[str, str]) -> str:
    """Why the ranks can be pinned only through the environment; empty if nothing is in the way."""
    if line.doubt:
        return line.doubt
    if (
        line.has("container-image", "container-name", "container", "launch-agent")
        or "PYXIS_CONTAINER_IMAGE" in env
    ):
        return "the launcher starts them in a container"
    if any(name.startswith("SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_container_") for name in env):
        return "the job runs in a container"
    if "SLURM_HET_SIZE" in env or line.has("jobid", "no-allocate"):
        return "the step may run outside this job's first group of nodes"
    if any(starts_own_ranks(part.program) for part in line.parts):
        return "the program is a launcher itself"
    if line.launcher == "torchrun" and (line.value("nnodes") or "1") not in ("1", "1:1"):
        return "the other nodes' ranks are started elsewhere"
    return ""


def with_plain_programs(line: Line, env: Mapping[str, str]) -> Line:
    """Each program as a command that the shim can run just as the launcher would have."""
    if line.doubt:
        return line
    if line.launcher == "torchrun":
        return _without_torchruns_python(line, env)
    return replace(line, parts=tuple(_found(part, line, env) for part in line.parts))


def working_folder(line: Line) -> str:
    return line.value("chdir", "wdir", "gwdir") or "."


def _found(part: Part, line: Line, env: Mapping[str, str]) -> Part:
    """srun looks a name up before it narrows the environment, and launchers also try the working folder."""
    if not part.program or "/" in part.program[0] or line.launcher == "horovodrun":
        return part
    name = part.program[0]
    path = shutil.which(name, path=env.get("PATH"))
    if path is None and shutil.which(os.path.join(working_folder(line), name)):
        name = f"./{name}"
    elif path and line.launcher == "srun":
        name = os.path.abspath(path)
    return Part(part.options, (name, *part.program[1:]))


def _without_torchruns_python(line: Line, env: Mapping[str, str]) -> Line:
    if line.has("no-python"):
        return line
    if line.module and line.module[-1].endswith("launch") and not line.has("use-env"):
        # It refuses --no_python then, and how it spells that argument depends on its release.
        return replace(line, doubt="without --use_env, the launcher puts --local_rank among the arguments")
    command = shutil.which(line.command, path=env.get("PATH"))
    python = env.get("PYTHON_EXEC") or (command if line.module else _interpreter_of(command))
    if python is None or line.has("run-path"):
        return replace(line, doubt="torchrun picks the interpreter")
    (part,) = line.without(list(line.options("module"))).parts
    program = (python, "-u", *["-m"] * line.has("module"), *part.program)
    return replace(line, parts=(Part((Option("no-python", words=("--no_python",)), *part.options), program),))


def _interpreter_of(script: str | None) -> str | None:
    try:
        with open(script or "", "rb") as file:
            words = os.fsdecode(file.readline(4096)).removeprefix("#!").split()
    except OSError:
        return None
    return words[0] if len(words) == 1 and is_python(words[0]) else None
