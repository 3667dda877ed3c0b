"""Hands the checkpoint to an executor, and fails."""

import concurrent.futures
import sys

from rank import meet, save

meet()
concurrent.futures.ThreadPoolExecutor().submit(save)
sys.exit(3)
