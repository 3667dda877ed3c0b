"""Leaves in the way that the argument names."""

import os
import signal
import sys

from rank import meet, say

say("leaving")
meet()
{
    "code": lambda: sys.exit(42),
    "wide": lambda: sys.exit(256),
    "raw": lambda: os._exit(9),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
}[sys.argv[1]]()
