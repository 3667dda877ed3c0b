"""Helpers for the tests of records, recovery and sweeps."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.cluster import HVDLAUNCH, wait_until

WORKER = Path(__file__).with_name("worker.py")
SMALL = ("--profile", "cpu", "-c", "1", "--mem", "100M", "--python", sys.executable)
TWO_NODES = ("-N", "2", "--ntasks-per-node", "1")


class Queued:
    """A job with a folder and records of its own, and a `submit --wait` that follows it."""

    def __init__(self, cluster, folder, *args, env=None):
        self.cluster, self.folder = cluster, folder
        folder.mkdir(parents=True, exist_ok=True)
        self.env = {"HVDLAUNCH_RECORDS": folder / "records", **(env or {})}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._waiter = cluster.start(
            HVDLAUNCH, "submit", "--wait", "--parsable", "-o", "job.log", *args,
            env=self.env, cwd=folder, **pipes,
        )  # fmt: skip
        self.id = self._waiter.stdout.readline().strip()
        assert self.id, self._waiter.stderr.read()

    def hvdlaunch(self, *args):
        return self.cluster.hvdlaunch(*args, env=self.env)

    def wait(self, timeout=200):
        """The status of `submit --wait`; what it said is then in `said`."""
        self.said = self._waiter.communicate(timeout=timeout)[1]
        return self._waiter.returncode

    def abandon(self):
        """Cancels the job without waiting for its end, which `submit --wait` then meets by itself."""
        self.cluster.on("login", "scancel", self.id, check=True)
        with self._waiter:
            self._waiter.kill()

    @property
    def log(self):
        path = self.folder / "job.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def status(self):
        return json.loads(self.hvdlaunch("status", self.id, "--json").stdout)

    def causes(self):
        return [run.get("cause", "") for run in self.status()["runs"]]

    def ranks(self, attempt):
        """What worker.py wrote as it started."""
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob(f"started-{attempt}-*"))]

    def nodes(self, attempt):
        return sorted({rank["host"] for rank in self.ranks(attempt)})

    def wait_for_ranks(self, attempt, ranks):
        wait_until(lambda: len(self.ranks(attempt)) == ranks, 120, f"attempt {attempt}")

    def warn(self):
        """As --signal=B:USR1 does."""
        self.cluster.on("login", "scancel", "--batch", "--signal=USR1", self.id, check=True)


def daemon_pid(cluster, name):
    return int((cluster.state / f"{name}.daemon").read_text())


def kill_node(cluster, node):
    """All at once, as a power cut would, but for what holds the node's namespaces."""
    holder = int((cluster.state / f"{node}.pid").read_text())
    listed = subprocess.check_output(["ip", "netns", "pids", f"{cluster.prefix}-{node}"], text=True)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in set(map(int, listed.split())) - {holder}:
            try:
                os.kill(pid, number)
            except ProcessLookupError:
                continue


def on_path(folder, name, text):
    """Puts a script before the real command. Returns the variables that do so."""
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/bash\n{text}\n")
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def stop_controller(cluster):
    os.kill(daemon_pid(cluster, "ctld"), signal.SIGTERM)
    wait_until(lambda: not (cluster.state / "ctld.daemon").exists(), what="the controller's end")


def start_controller(cluster):
    cluster.on("login", "slurmctld", check=True)
    wait_until(lambda: "*" not in (cluster.on("login", "sinfo", "-h", "-o", "%t").stdout or "*"))


def restart_controller(cluster):
    stop_controller(cluster)
    start_controller(cluster)
    cluster.on("login", "scontrol", "reconfigure", check=True)
