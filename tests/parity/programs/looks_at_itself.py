"""Prints what libraries learn about the interpreter."""

import os
import signal
import sys
import threading

from rank import say

say(f"argv {sys.argv} of {sys.orig_argv}, path {sys.path}, file {__file__}, names {sorted(globals())}")
say(f"threads {threading.active_count()}, tracing {sys.gettrace()} {sys.getprofile()}, {sys.flags}")
say(f"handlers {[int(number) for number in signal.Signals if callable(signal.getsignal(number))]}")
say(f"blocked {signal.pthread_sigmask(signal.SIG_BLOCK, [])}, umask {os.umask(0):o}")
