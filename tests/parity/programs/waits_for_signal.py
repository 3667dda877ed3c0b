"""Takes USR1 with sigwait: rank 0 in a thread, rank 1 in its main thread."""

import signal
import threading

from rank import RANK, meet, say


def wait():
    say(f"got {signal.sigwait([signal.SIGUSR1]).name}")


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
meet()
wait() if RANK else threading.Thread(target=wait).start()
