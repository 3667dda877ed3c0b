"""Times its steps out with SIGALRM."""

import signal
import time

from rank import say


def late(*_):
    raise TimeoutError


signal.signal(signal.SIGALRM, late)
signal.alarm(1)
try:
    time.sleep(60)
except TimeoutError:
    say("timed out")
