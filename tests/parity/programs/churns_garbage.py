"""Drops objects that hold a threading.local in a cycle, whose collection takes an interpreter lock."""

import gc
import threading
import time

from rank import say


class Batch:
    def __init__(self):
        self.me, self.state = self, threading.local()
        self.state.step = 1


gc.set_threshold(20)
for step in range(600):
    for _ in range(step % 8 + 1):
        Batch()
    time.sleep(0.005)
say("trained")
