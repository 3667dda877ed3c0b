"""The first node decides for all: which runtime, which file and which devices."""

import glob
import os
import shutil
import time

from hvdlaunch.backends.containers import registry
from hvdlaunch.model.container import Container, Mount, Wish
from hvdlaunch.node.container import image
from hvdlaunch.node.hardware.sysfs import Sysfs
from hvdlaunch.node.software_child import ask


def decide(wish: Wish, env: image.Env) -> Container:
    settings, named = wish.settings, wish.image
    tools = _tools(wish, env)
    runtime, command = registry.choose(wish.runtimes, tools)
    tool = tools[command]
    reference = registry.RUNTIMES[runtime].reference(named) if wish.pulled else None
    if reference:
        suffix = registry.RUNTIMES[runtime].suffix
        named = image.cache_path(reference, suffix, settings.cache, env) if suffix else reference
    folder = Container(runtime, tool, named, wish.name, wish.workdir).folder
    ours = (Mount(folder, folder), Mount(f"{folder}/hosts", "/etc/hosts", read_only=True))
    # enroot's hook is for Mellanox alone, and would hide any other adapter.
    adapters = "/sys/bus/pci/drivers/mlx?_core/*/infiniband" if runtime == "pyxis" else "/dev/infiniband/*"
    return Container(
        runtime,
        tool,
        named,
        wish.name,
        wish.workdir,
        reference,
        mounts=(*wish.mounts, *ours),
        args=settings.args,
        timeout=settings.timeout,
        gpus=wish.gpus and os.path.exists(f"{Sysfs.at(None, env).dev}/nvidiactl"),
        rdma=bool(glob.glob(adapters)),
    )


def _tools(wish: Wish, env: image.Env) -> dict[str, str]:
    """With their whole paths, since a launcher that comes over ssh has not the job's PATH."""
    names = [tool for runtime in registry.RUNTIMES.values() for tool in runtime.tools]
    found = {tool: path for tool in names if (path := shutil.which(tool, path=env.get("PATH")))}
    if "enroot" in found:
        usage = ask(["srun", "--help"], env, time.monotonic() + wish.settings.timeout).output
        if "--container-image" not in usage:
            del found["enroot"]
    return found
