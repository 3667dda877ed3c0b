"""Readies the container on one node, and clears it away again."""

import contextlib
import getpass
import os
import select
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hvdlaunch.backends.containers import docker, pyxis
from hvdlaunch.backends.containers.registry import entry
from hvdlaunch.model.container import Container
from hvdlaunch.node.container import image
from hvdlaunch.node.hardware.gpus import visible_gpus
from hvdlaunch.node.hardware.nvml import NvmlUnavailable, open_nvml
from hvdlaunch.node.hardware.sysfs import Sysfs
from hvdlaunch.node.software_child import ask
from hvdlaunch.planning.variables import COMMUNICATION
from hvdlaunch.util.errors import LaunchError
from hvdlaunch.util.own_install import payload_path

REMOVAL_SECONDS = 120

_LOOK_AROUND = r"""printf '\0%s\0' "$(command -v python || command -v python3)"; cat /proc/$$/environ"""


class Opened(NamedTuple):
    container: Container
    enter: list[str]  # argv that runs one command inside
    python: str | None
    env: dict[str, str]  # what a command finds there when the job sets nothing for communication
    gpus: tuple[str, ...] = ()  # under Docker, the UUIDs of those that it was given, in its order


def open_here(container: Container, env: image.Env, cleanup: contextlib.ExitStack) -> Opened:
    _make_folder(container, cleanup)
    gpus = _job_gpus(env) if container.runtime == "docker" and container.gpus else None
    if container.runtime == "docker":
        _start_docker(container, gpus, env, cleanup)
    unpacked = _find_pyxis(container, env, cleanup) if container.runtime == "pyxis" else None

    def enter(preset: Iterable[str]) -> list[str]:
        if unpacked:
            return pyxis.enter(pyxis.deferring(container, preset), unpacked)
        return list(entry(container).prefix)

    listing = image.call(
        [*enter(pyxis.HOOK_VARIABLES), "sh", "-c", _LOOK_AROUND],
        {name: value for name, value in env.items() if not name.startswith(COMMUNICATION)},
        container.timeout,
        f"{container.runtime} could not start {container.image}",
        "check the image, --mount and container.args by hand on that node",
    )
    _, python, *items = listing.split("\0")  # before the first NUL may be the image's greeting
    variables = {name: value for name, equals, value in (item.partition("=") for item in items) if equals}
    return Opened(container, enter({**env, **variables}), python or None, variables, gpus or ())


def _job_gpus(env: image.Env) -> tuple[str, ...] | None:
    """Docker's daemon is outside the job, where Slurm's numbers mean other GPUs. None is all of them."""
    selection = env.get("CUDA_VISIBLE_DEVICES")
    if selection is None and "SLURM_JOB_ID" not in env:
        return None
    try:
        with open_nvml() as nvml:
            gpus = nvml.gpus(Sysfs.at(None, env))
    except NvmlUnavailable as error:
        raise LaunchError(
            f"Docker needs the UUIDs of the job's GPUs: {error}", "check that nvidia-smi works there"
        ) from None
    slices = [entry for entry in (selection or "").split(",") if entry.startswith("MIG-")]
    selected = visible_gpus(gpus, selection)
    return (*(gpu.uuid for gpu in gpus if gpu.uuid and gpu in selected), *slices)


def _make_folder(container: Container, cleanup: contextlib.ExitStack) -> None:
    folder = Path(container.folder)
    # Whoever else made a folder of this name could choose what the ranks run, so it must be new.
    folder.mkdir(0o700)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    shutil.copyfile(payload_path("shim"), folder / "shim.py")
    shutil.copyfile("/etc/hosts", folder / "hosts")
    for mount in container.mounts:
        if not os.path.exists(mount.source):
            raise LaunchError(f"cannot mount {mount.source}: it is not there", "correct --mount")


def _find_pyxis(container: Container, env: image.Env, cleanup: contextlib.ExitStack) -> str:
    """Finds the container that pyxis has unpacked here."""
    listing = image.call([container.tool, "list"], env, container.timeout, "`enroot list` failed", "")
    name = pyxis.unpacked_name(container, listing)
    if not name:
        raise LaunchError(
            "enroot does not list the container that pyxis made", "unset ENROOT_DATA_PATH, or use Apptainer"
        )
    cleanup.callback(_quietly, [container.tool, "remove", "--force", name], env)
    Path(container.folder, "rc").write_text(pyxis.RC_SCRIPT)
    return name


def _start_docker(
    container: Container, gpus: Sequence[str] | None, env: image.Env, cleanup: contextlib.ExitStack
) -> None:
    groups = list(dict.fromkeys([os.getgid(), *os.getgroups()]))
    argv = docker.run(container, getpass.getuser(), os.getuid(), groups, gpus)
    pipe = subprocess.PIPE
    with tempfile.TemporaryFile() as errors:
        holder = subprocess.Popen(
            argv, env=env, stdin=pipe, stdout=pipe, stderr=errors, bufsize=0, start_new_session=True
        )
        cleanup.callback(holder.kill)
        cleanup.callback(_quietly, docker.remove(container), env)
        if not _echoes(holder, container.timeout):
            errors.seek(0)
            said = " / ".join(errors.read().decode(errors="replace").split("\n")[-4:]).strip(" /")
            raise LaunchError(
                f"Docker could not start {container.image}: {said or 'no answer'}",
                "check that `docker run` works for you there; GPUs need NVIDIA's Container Toolkit",
            )


def _echoes(holder: "subprocess.Popen[bytes]", timeout: float) -> bool:
    assert holder.stdin and holder.stdout
    with contextlib.suppress(BrokenPipeError):
        holder.stdin.write(b"\n")
    return bool(select.select([holder.stdout], [], [], timeout)[0] and holder.stdout.read(1))


def _quietly(argv: list[str], env: image.Env) -> None:
    ask(argv, env, time.monotonic() + REMOVAL_SECONDS)
