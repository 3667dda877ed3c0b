"""Replaces itself with a new interpreter, by the command line that the argument names."""

import os
import sys
from pathlib import Path

from rank import say

if "AGAIN" not in os.environ:
    lines = {
        "argv": [sys.executable, *sys.argv],
        "orig_argv": sys.orig_argv,
        "proc": Path("/proc/self/cmdline").read_text().split("\0")[:-1],
    }
    os.execve(sys.executable, lines[sys.argv[1]], {**os.environ, "AGAIN": "1"})
say(f"again with {sys.argv[1:]}")
