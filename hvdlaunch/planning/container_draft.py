"""How a job script shows its container. `run` chooses the runtime, and enters the image, on the nodes."""

from hvdlaunch.backends.containers import docker, registry
from hvdlaunch.model.container import Container, Wish
from hvdlaunch.model.settings import Settings
from hvdlaunch.util import shell

_OF_THE_USER = ("--user=", "--env=USER=")


def likely_container(wish: Wish, settings: Settings) -> Container:
    runtime = registry.RUNTIMES[wish.runtimes[0]]
    return Container(
        wish.runtimes[0],
        runtime.tools[0],
        runtime.reference(wish.image) if wish.pulled else wish.image,
        "hvdlaunch-job",
        wish.workdir,
        mounts=wish.mounts,
        args=wish.settings.args,
        gpus=wish.gpus,
        rdma=settings.network.fabric in ("infiniband", "roce"),
    )


def enclosed(launcher: tuple[str, ...], container: Container) -> tuple[str, ...]:
    if container.runtime == "docker":
        return (*launcher, "docker", "exec", container.name)
    entry = registry.entry(container)
    image = (f"--container-image={container.image}",) if entry.srun_args else ()
    return (*launcher, *image, *entry.srun_args, *entry.prefix)


def container_note(container: Container) -> str:
    if container.runtime == "docker":
        whole = docker.run(container, "", 0, [0], ["UUIDS"])
        argv = [word for word in whole if not word.startswith(_OF_THE_USER)]
        return f"Each node gets one container, which runs as you: {shell.join(argv)}"
    return f"The ranks run in {container.image}. An image from a registry is pulled once, before they start."
