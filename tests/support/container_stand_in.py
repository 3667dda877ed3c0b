"""Stands in for `docker`, `enroot`, and srun with pyxis, by the name that it is called under.

It keeps to their documented rules for variables and for mounting over /etc/hosts, and logs each call.
The "image" is this machine with the variables in image.json.
"""

import json
import os
import re
import socket
import sys
from pathlib import Path

HOME = Path(sys.argv[0]).parent
TOOL, ARGS = Path(sys.argv[0]).name, sys.argv[1:]
HOST = socket.gethostname()
IMAGE = json.loads((HOME / "image.json").read_text())


def values(option, args=ARGS):
    return [word.partition("=")[2] for word in args if word.startswith(f"{option}=")]


def after_options(args):
    return args[next(index for index, word in enumerate(args) if not word.startswith("-")) :]


def state(name):
    return HOME / f"container.{HOST}.{name}"


def inside(argv, env, mounts):
    hosts = re.search(r"(/[^,=\s]*/hosts)(:|,destination=)/etc/hosts", " ".join(mounts))[1]
    script = 'mount --bind "$0" /etc/hosts && exec "$@"'
    os.execvpe("unshare", ["unshare", "--mount", "sh", "-c", script, hosts, *argv], env)


def docker(action, *rest):
    pulled = HOME / f"pulled.{HOST}"
    if action == "image":
        sys.exit(print(pulled.read_text()) if pulled.exists() else "No such image")
    elif action == "pull":
        pulled.write_text("sha256:1234")
    elif action == "run":
        state(values("--name")[0]).write_text(json.dumps(rest))
        os.execvp("cat", ["cat"])
    elif action == "rm":
        state(rest[-1]).unlink()
    elif action == "exec":
        name, *argv = after_options(rest)
        passed = {name: os.environ[name] for name in values("--env", rest[: rest.index(name)])}
        inside(argv, IMAGE | passed, values("--mount", json.loads(state(name).read_text())))


def enroot(action, *rest):
    if action == "import":
        Path(rest[1]).write_text(rest[2])
    elif action == "list":
        print(*(path.name.rpartition(".")[2] for path in HOME.glob(f"container.{HOST}.*")), sep="\n")
    elif action == "remove":
        state(rest[-1]).unlink()
    elif action == "start":
        script, name, *argv = rest[rest.index("--rc") + 1 :]
        assert state(name).exists()
        inside(["sh", script, *argv], IMAGE, rest)
    elif action == "as-pyxis":
        options, argv = json.loads(rest[0]), rest[1:]
        container = state("pyxis_" + values("--container-name", options)[0].partition(":")[0])
        if image := values("--container-image", options):
            container.write_text(Path(image[0]).read_text())
            return
        assert container.exists()
        # enroot's hook for GPUs prefers its own environment to the image's.
        gave = {"HOOK_GAVE": (IMAGE | dict(os.environ)).get("NVIDIA_DRIVER_CAPABILITIES", "utility")}
        inside(argv, os.environ | IMAGE | gave, values("--container-mounts", options))


def srun(*args):
    if args == ("--help",):
        sys.exit(print("--container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH"))
    if options := [word for word in args if re.match("--(no-)?container-", word)]:
        argv = after_options(args)
        own = [word for word in args[: -len(argv)] if word not in options]
        args = [*own, HOME / "enroot", "as-pyxis", json.dumps(options), *argv]
    os.execv("/usr/bin/srun", ["srun", *args])


with open(HOME / "calls", "a") as log:
    log.write(json.dumps([HOST, TOOL, *ARGS]) + "\n")
{"docker": docker, "enroot": enroot, "srun": srun}[TOOL](*ARGS)
