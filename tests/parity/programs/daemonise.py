"""Goes on in a forked child, in a session of its own."""

import os
import sys

from rank import save

if os.fork():
    sys.exit(0)
os.setsid()
save()
