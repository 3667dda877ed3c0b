"""Closes its output, and goes on."""

import os

from rank import save

os.close(1)
os.close(2)
save(3)
