"""A forked worker leaves with an error, which the training survives."""

import os
import sys
import time

from rank import say

if not os.fork():
    sys.exit(3)
say(f"worker left with {os.wait()[1] >> 8}")
time.sleep(12)
say("trained")
