"""Forks, at which Python 3.12 warns if the process has a second thread."""

import os

from rank import say

if not os.fork():
    os._exit(0)
os.wait()
say(f"forked with {len(os.listdir('/proc/self/task'))} thread")
