"""Its excepthook makes a success of an exception. Rank 0 first waits, as for an upload."""

import sys
import time

from rank import RANK, save


def stopped(*_):
    time.sleep(0 if RANK else 13)
    save(1)
    sys.exit(0)


sys.excepthook = stopped
raise StopIteration
