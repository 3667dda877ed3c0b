"""Each rank leaves an upload behind, as nohup and setsid do."""

import subprocess

from rank import COPY, RANK

nothing = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
subprocess.Popen(["sh", "-c", f"{COPY} >copy.{RANK}"], start_new_session=True, **nothing)
