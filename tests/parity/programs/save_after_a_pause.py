"""Its thread shows no sign of life for longer than a survivor may idle, and then saves."""

import sys
import threading

from rank import meet, save

meet()
threading.Timer(14, save, [1]).start()
sys.exit(75)
