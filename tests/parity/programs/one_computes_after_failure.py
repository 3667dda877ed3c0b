"""Rank 1 fails at once. Rank 0 evaluates in silence, and then saves."""

import sys
import time

from rank import RANK, meet, save

meet()
if RANK:
    sys.exit(7)
end = time.monotonic() + 14
while time.monotonic() < end:
    sum(range(10_000))
save(1)
