"""Telling what a command is by its name."""

import re
from collections.abc import Sequence
from typing import Literal

Launcher = Literal["srun", "mpirun", "horovodrun", "torchrun"]

LAUNCHERS: dict[str, Launcher] = {
    "srun": "srun",
    "mpirun": "mpirun",
    "mpirun.openmpi": "mpirun",
    "mpirun.mpich": "mpirun",
    "mpiexec": "mpirun",
    "mpiexec.hydra": "mpirun",
    "mpiexec.openmpi": "mpirun",
    "mpiexec.mpich": "mpirun",
    "orterun": "mpirun",
    "horovodrun": "horovodrun",
    "torchrun": "torchrun",
}
TORCH_MODULES = ("torch.distributed.launch", "torch.distributed.run")  # torchrun, as `python -m` starts it
OTHER_LAUNCHERS = ("ibrun", "aprun", "jsrun", "lrun", "mpprun", "ccc_mprun", "mpirun_rsh", "deepspeed")
CONTAINER_ENGINES = (
    "apptainer", "singularity", "docker", "nvidia-docker", "podman", "podman-hpc", "shifter", "enroot",
    "ch-run", "sarus",
)  # fmt: skip
SHELLS = ("bash", "sh", "dash", "ash", "ksh", "zsh")

_NAMES = "|".join(map(re.escape, (*LAUNCHERS, *TORCH_MODULES)))
LAUNCHER_WORD = re.compile(rf"(?<![\w.$])(?<![^:]-)(?:{_NAMES})(?![\w./=-])")
_PYTHON_FLAGS = re.compile(r"-[bBdEIOPqsSuv]+|-[WX].+")
_PYTHON = re.compile(r"(python|pypy)[0-9.]*m?")


def base_name(word: str) -> str:
    return word.rpartition("/")[2]


def launcher_of(word: str) -> Launcher | None:
    return LAUNCHERS.get(base_name(word))


def launcher_in(argv: Sequence[str]) -> Launcher | None:
    """The launcher that a command starts: by its name, or as a module of Python."""
    if python_module(argv)[0] in TORCH_MODULES:
        return "torchrun"
    return launcher_of(argv[0]) if argv else None


def python_module(argv: Sequence[str]) -> tuple[str | None, int]:
    """For `python -u -m NAME ...`: NAME, and the index after it. A script's `$PYTHON` counts as Python."""
    if argv and (is_python(argv[0]) or "$" in base_name(argv[0])):
        index = 1
        while index < len(argv) and (argv[index] in ("-W", "-X") or _PYTHON_FLAGS.fullmatch(argv[index])):
            index += 2 if argv[index] in ("-W", "-X") else 1
        if match := re.fullmatch(r"-[bBdEIOPqsSuv]*m(.*)", "".join(argv[index : index + 1])):
            if match[1]:
                return match[1], index + 1
            if index + 1 < len(argv):
                return argv[index + 1], index + 2
    return None, 1


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(base_name(word)))


def other_launcher(argv: Sequence[str]) -> str | None:
    """The name of the launcher that `argv` starts, if it is one whose lines we do not understand."""
    name = base_name(argv[0])
    if name in OTHER_LAUNCHERS:
        return name
    if name == "accelerate" and "launch" in argv[1:2]:
        return "accelerate launch"
    module = python_module(argv)[0]
    return module if module == "horovod.runner.launch" else None
