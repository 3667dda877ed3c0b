"""Leaves with the given status while a thread still writes the checkpoint."""

import sys
import threading

from rank import meet, save

meet()
threading.Thread(target=save).start()
sys.exit(int(sys.argv[1]))
