"""Saves when it is warned, and asks for another attempt."""

import signal
import sys
import time

from rank import meet, save


def warned(*_):
    save(4)
    sys.exit(75)


signal.signal(signal.SIGUSR1, warned)
meet()
time.sleep(100)
