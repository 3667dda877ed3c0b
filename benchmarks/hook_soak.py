"""Ranks that churn the garbage collector while hvdlaunch follows them as hard as it can. All must finish.

Each rank first makes an allreduce in every step, so its notes are written hundreds of times a second. Then
rank 0 waits past `hang.stall` while the others churn on, so the agent reads their stacks at every look.
The interpreter is the system's, with the packages of the testbed's openmpi stack, so it must be a 3.11.

usage: python benchmarks/hook_soak.py [--ranks N] [--batch N] [--python PATH]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.cluster import HVDLAUNCH, build_stack

CHURN = """
import gc, random, threading, time, torch, horovod.torch as hvd
class Thing:
    def __init__(self): self.me, self.state = self, threading.local(); self.state.x = 1
def churn():
    for _ in range(random.randrange(1, 9)): Thing()
hvd.init()
gc.set_threshold(20)
for step in range(300):
    churn()
    hvd.allreduce(torch.ones(1), name="step")
end = time.time() + 8
with open(f"log-{hvd.rank()}", "w", buffering=1) as log:
    while hvd.rank() and time.time() < end:
        churn()
        print(time.time(), file=log)
        time.sleep(0.005)
hvd.barrier()
assert "/SYSV" in open("/proc/self/maps").read(), "this rank kept no notes"
open(f"done-{hvd.rank()}", "w").close()
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=200)
    parser.add_argument("--batch", type=int, default=10)
    parser.add_argument("--python", default="/usr/bin/python3")
    args = parser.parse_args()
    env = os.environ | {"PYTHONPATH": str(build_stack("openmpi") / "lib/python3.11/site-packages")}
    started = finished = reprieves = 0
    while started < args.ranks:
        size = min(args.batch, args.ranks - started)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "churn.py").write_text(CHURN)
            done = subprocess.run(
                ["timeout", "600", HVDLAUNCH, "run", f"-np={size}", "--check=off", "--controller=gloo",
                 "--set=hang.stall=4", args.python, "churn.py"],
                cwd=folder, env=env | {"XDG_STATE_HOME": folder}, capture_output=True, text=True,
            )  # fmt: skip
            finished += 0 if done.returncode else len(list(Path(folder).glob("done-*")))
        started += size
        reprieves += "the job goes on" in done.stderr
        print(f"{finished} of {started} finished", done.stderr if done.returncode else "", flush=True)
    version = subprocess.check_output([args.python, "--version"], text=True).strip()
    print(f"{version}: {finished} of {started} ranks finished; {reprieves} batches waited past the limit")
    sys.exit(finished != started)


if __name__ == "__main__":
    main()
