"""The user's terminal. A launcher runs in a session of its own, so that Ctrl-C reaches us alone."""

import contextlib
import fcntl
import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator

_POLL_SECONDS = 0.1


def output_channel(stream: int | None) -> tuple[int, int]:
    """The ends to read and to write: a terminal like ours if `stream` is one, else a pipe."""
    if stream is not None and os.isatty(stream):
        with contextlib.suppress(OSError):
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, fcntl.ioctl(stream, termios.TIOCGWINSZ, bytes(8)))
            return ours, theirs
    return os.pipe()


def relay_input(write: Callable[[bytes], object], over: threading.Event) -> None:
    """Passes our input on as it comes, and then an empty chunk. What is typed at the shell stays there."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    with contextlib.suppress(OSError):
        while not over.is_set():
            if not select.select([0], [], [], _POLL_SECONDS)[0] or over.is_set():
                continue
            if _in_background():
                over.wait(_POLL_SECONDS)
            elif chunk := os.read(0, 1 << 15):
                write(chunk)
            else:
                break
    write(b"")


def _in_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False  # it is no terminal of ours


@contextlib.contextmanager
def passing_on_ctrl_z(send: Callable[[int], object]) -> Iterator[None]:
    """mpirun stops its ranks, and starts them again on `fg`."""

    def stop(*_: object) -> None:
        send(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, stop)
        send(signal.SIGCONT)

    is_ours = threading.current_thread() is threading.main_thread() and os.isatty(0)
    if not is_ours or signal.getsignal(signal.SIGTSTP) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTSTP, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
