"""Replaces itself with a new interpreter, as scripts do to apply a variable."""

import os
import sys

from rank import say

if "AGAIN" not in os.environ:
    os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, "AGAIN": "1"})
say(f"again with {sys.argv[1:]}")
