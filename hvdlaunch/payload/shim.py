"""The first thing that runs in each rank: it asks its node's agent what to be, and becomes that.

usage: shim.py SOCKET [--node] [PROGRAM...]

Every rank pays for each import here, so there are only modules that are written in C.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import posix
import resource
import sys

SO_PEERCRED_UID = slice(4, 8)


def stop(status: int, problem: str) -> None:
    sys.stderr.write("hvdlaunch: error: {}: {}\n".format(posix.uname().nodename, problem))
    sys.exit(status)


def send(name: str, message: "dict[str, object]") -> _socket.socket:
    agent = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    agent.connect("\0" + name)
    owner = agent.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)[SO_PEERCRED_UID]
    if int.from_bytes(owner, sys.byteorder) != posix.getuid():
        raise OSError("its socket belongs to another user")
    agent.sendall(marshal.dumps(message, 4))
    agent.shutdown(_socket.SHUT_WR)
    return agent


def ask(name: str, argv: "list[str]") -> bytes:
    # Not posix.environ, to which Python may have added a locale.
    with open("/proc/self/environ", "rb") as file:
        environ = file.read()
    words = [word.encode(sys.getfilesystemencoding(), "surrogateescape") for word in argv]
    agent = send(name, {"environ": environ, "argv": words, "cpus": posix.sched_getaffinity(0)})
    return b"".join(iter(lambda: agent.recv(1 << 16), b""))


def label_output(label: bytes) -> None:
    """For launchers that have no labels. Returns in a child, which becomes the rank."""
    import select

    pipes = {stream: posix.pipe() for stream in (1, 2)}
    child = posix.fork()
    for stream, (_, sink) in pipes.items():
        posix.close(sink) if child else posix.dup2(sink, stream)
    if not child:
        return
    for number in (*range(1, 32), *range(_signal.SIGRTMIN, _signal.NSIG)):
        if number not in (_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGCHLD):
            _signal.signal(number, _signal.SIG_IGN)
    if posix.getpgrp() != posix.getpid():  # or the launcher signals our whole group
        _signal.signal(_signal.SIGTERM, lambda number, _: posix.kill(child, number))
    held = {source: b"" for source, _ in pipes.values()}
    streams = {source: stream for stream, (source, _) in pipes.items()}

    def copy(seconds: float) -> None:
        ready = select.select(list(held), [], [], seconds)[0]
        for source in list(held):
            chunk = posix.read(source, 1 << 20) if source in ready else b""
            lines = (held[source] + chunk).splitlines(True)
            # A progress bar or a prompt gets a line of its own, or another rank's line would join it.
            unfinished = chunk and not chunk.endswith(b"\n") and len(lines[-1]) < 1 << 20
            held[source] = lines.pop() if unfinished else b""
            try:
                for line in lines:
                    text = label + line + b"\n" * (not line.endswith(b"\n")) if line != b"\r" else b""
                    while text:
                        text = text[posix.write(streams[source], text) :]
            except BrokenPipeError:
                ready, chunk = [source], b""
            if source in ready and not chunk:
                del held[source]
                posix.close(source)

    ended = status = 0
    while not ended:
        copy(0.5 if held else 0)
        ended, status = posix.waitpid(child, posix.WNOHANG if held else 0)
    for _ in range(3):  # what is left, an unfinished line, and the end
        copy(0)
    if held and not posix.fork():  # the rank's own children are still writing
        while held:
            copy(0.5)
        posix._exit(0)
    if posix.WIFSIGNALED(status):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if posix.WTERMSIG(status) != _signal.SIGKILL:
            _signal.signal(posix.WTERMSIG(status), _signal.SIG_DFL)
        posix.kill(posix.getpid(), posix.WTERMSIG(status))
    posix._exit(posix.WEXITSTATUS(status))


def main() -> None:
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    if b"HVDLAUNCH_LABEL" in posix.environ:
        label_output(posix.environ[posix.environ[b"HVDLAUNCH_LABEL"]] + b": ")
    try:
        answer = marshal.loads(ask(sys.argv[1], sys.argv[2:]))
        if answer.get("stdin"):
            typed = send(sys.argv[1], {"stdin": True})
            posix.dup2(typed.fileno(), 0)
    except (OSError, EOFError) as error:
        return stop(125, "this rank got no answer from the node's agent ({})".format(error))
    if "error" in answer:
        return stop(125, answer["error"])
    for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE):
        soft, hard = resource.getrlimit(limit)
        # Some programs loop over every possible descriptor, and a container's limit can be a billion.
        soft = max(soft, min(hard, 1 << 20)) if limit == resource.RLIMIT_NOFILE and hard > 0 else hard
        resource.setrlimit(limit, (soft, hard))
    if answer["folder"]:
        posix.chdir(answer["folder"])
    if answer["cpus"]:
        posix.sched_setaffinity(0, answer["cpus"])
    if answer["prelude"]:
        exec(answer["prelude"], {})
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        _signal.signal(number, _signal.SIG_DFL)

    argv, env = answer["argv"], answer["env"]
    folders = (
        [b""] if b"/" in argv[0] else [each + b"/" for each in env.get(b"PATH", b"/usr/bin:/bin").split(b":")]
    )
    status, problem = 127, "command not found"
    for path in (folder + argv[0] for folder in folders):
        try:
            posix.execve(path, argv, env)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            if error.errno == 8:  # a script with no #! line, which shells run with sh
                posix.execve(b"/bin/sh", [b"sh", path, *argv[1:]], env)
            status, problem = 126, str(error.strerror)
    stop(status, "{}: {}".format(argv[0].decode("utf-8", "replace"), problem))


if __name__ == "__main__":
    main()
