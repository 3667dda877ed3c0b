"""What a rank's notes cost each collective, with real Horovod, beside the same call without them.

One rank does both in turn, so they share a process and the machine's load. A whole allreduce hides the cost
in its noise, so the notes are also timed alone, around a function that returns at once.

usage: python benchmarks/hook_cost.py [--rounds N]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from ratios import ratio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.cluster import HVDLAUNCH, build_stack

RANK = """
import json, sys, timeit, torch, horovod.torch as hvd
from horovod.torch import mpi_lib_v2 as library
hvd.init()
noted = library.horovod_torch_wait_and_clear
keeper = sys.meta_path[[type(finder).__name__ for finder in sys.meta_path].index("Notekeeper")]
noted_abs = keeper.attach.__globals__["noted"](abs, 5, keeper.notes)
tensor, times = torch.ones(1), {}
for number in range(int(sys.argv[1])):
    ways = [("noted", noted, noted_abs), ("bare", noted.__wrapped__, abs)]
    for name, library.horovod_torch_wait_and_clear, empty in ways[::1 if number % 2 else -1]:
        times.setdefault(name, []).append(timeit.timeit(lambda: hvd.allreduce(tensor), number=100) / 100)
        times.setdefault(name + " call", []).append(timeit.timeit(lambda: empty(1), number=1000) / 1000)
print(json.dumps(times))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=40)
    rounds = str(parser.parse_args().rounds)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rank.py").write_text(RANK)
        run = [HVDLAUNCH, "run", "-np=1", "--check=off", "--controller=gloo"]
        python = build_stack("openmpi") / "bin/python"
        times = json.loads(subprocess.check_output([*run, python, "rank.py", rounds], cwd=folder))
    median = {name: 1e6 * statistics.median(each) for name, each in times.items()}
    print(f"the notes of one call: {median['noted call'] - median['bare call']:.2f} microseconds")
    print(f"the smallest allreduce: {median['bare']:.0f} microseconds")
    print("with notes, against without:", ratio(times["noted"], times["bare"]))


if __name__ == "__main__":
    main()
