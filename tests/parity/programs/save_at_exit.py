"""Raises, and saves in an exit handler."""

import atexit

from rank import meet, save

meet()
atexit.register(save)
raise RuntimeError("loss is NaN")
