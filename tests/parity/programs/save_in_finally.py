"""Raises, and saves on the way up."""

from rank import meet, save

meet()
try:
    raise MemoryError("batch too large")
finally:
    save()
