"""A real Apptainer image with Horovod in it, and stand-ins for the Docker and enroot commands."""

import functools
import json
import subprocess
import sys
from pathlib import Path

from tests.support.site import open_folder

# Wrong for every node here, as an image built elsewhere would be.
IMAGE_VARIABLES = {
    "NCCL_SOCKET_IFNAME": "eth9",
    "OMPI_MCA_btl_tcp_if_include": "docker0",
    "NCCL_DEBUG": "TRACE",
}


@functools.cache
def sandbox(horovod_stack):
    """This machine's libraries and the stack, under /opt/stack. It has no hvdlaunch."""
    root = open_folder() / "image"
    for name in (
        "usr/lib",
        "usr/share",
        "etc",
        "opt",
        "proc",
        "sys",
        "dev",
        "tmp",
        "var/tmp",
        ".singularity.d/env",
    ):
        (root / name).mkdir(parents=True)
    copies = ["/usr/bin", "/usr/lib64", *subprocess.getoutput("echo /usr/lib/*-linux-gnu").split()]
    copies += [
        "/usr/share/openmpi",
        "/usr/share/pmix",
        "/etc/alternatives",
        "/etc/openmpi",
        "/etc/ld.so.cache",
    ]
    for source, target in [*((path, path[1:]) for path in copies), (horovod_stack, "opt/stack")]:
        link_or_copy = 'test ! -e "$0" || cp -al "$0" "$1" || { rm -rf "$1"; cp -a "$0" "$1"; }'
        subprocess.run(["sh", "-c", link_or_copy, source, root / target], check=True, capture_output=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group", "hosts", "resolv.conf"):
        (root / "etc" / name).touch()
    variables = IMAGE_VARIABLES | {"PATH": "/opt/stack/bin:/usr/bin", "WITNESS_IMAGE": "yes"}
    exports = "".join(f"export {name}={value}\n" for name, value in variables.items())
    (root / ".singularity.d/env/90-environment.sh").write_text(exports)
    return root


class StandIns:
    """Commands for runtimes that cannot run on the testbed, whose image has the Horovod of `stack`."""

    def __init__(self, folder, stack, *tools, **variables):
        self.folder = folder
        folder.mkdir()
        image = IMAGE_VARIABLES | {"PATH": f"{stack}/bin:/usr/bin", "WITNESS_IMAGE": "yes"} | variables
        (folder / "image.json").write_text(json.dumps(image))
        text = Path(__file__).with_name("container_stand_in.py").read_text()
        for tool in tools:
            (folder / tool).write_text(f"#!{sys.executable} -IS\n{text}")
            (folder / tool).chmod(0o755)
        self.env = {"PATH": f"{folder}:/usr/bin:/usr/sbin"}

    def hosts_that_ran(self, *words):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return sorted(host for host, *argv in calls if tuple(argv[: len(words)]) == words)

    def calls(self, *words):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [argv for _, *argv in calls if tuple(argv[: len(words)]) == words]

    def containers(self):
        return list(self.folder.glob("container.*"))
