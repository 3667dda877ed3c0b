"""Says nothing for a long time."""

import time

from rank import say

time.sleep(40)
say("trained")
