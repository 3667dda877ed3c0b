"""Leaves with a message, as Hydra and argparse do, and takes its time as PyTorch does."""

import atexit
import sys
import time

from rank import meet

meet()
atexit.register(time.sleep, 2)
sys.exit("config error: no key 'lrr'")
