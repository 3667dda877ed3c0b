"""Rank 1 fails at once. Rank 0 has not noticed, and saves for longer than a survivor may idle."""

import sys

from rank import RANK, meet, save

meet()
sys.exit(7) if RANK else save(14)
