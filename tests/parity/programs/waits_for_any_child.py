"""Reaps whatever children it has, as a pool of workers does."""

import os

from rank import say

try:
    os.wait()
except ChildProcessError:
    say("no children")
