"""Counts each signal as it is delivered. A Python handler would take two close ones for one."""

import os
import signal
import time

from rank import await_test, say

delivered, notes = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(notes)
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
await_test()
time.sleep(3)
os.write(notes, b"\0")
say(f"got {[signal.Signals(number).name for number in os.read(delivered, 99) if number]}")
