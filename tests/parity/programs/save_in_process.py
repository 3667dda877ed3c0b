"""Saves in a child that multiprocessing joins at exit, and fails."""

import multiprocessing
import sys

from rank import meet, save

meet()
multiprocessing.get_context("fork").Process(target=save).start()
sys.exit(4)
