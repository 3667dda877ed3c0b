"""A controller that is down for a while, beside what bare sbatch makes of that."""

import sys

import pytest

from tests.support.cluster import WITNESS, assert_one_job, records, wait_until
from tests.support.jobs import (
    SMALL,
    TWO_NODES,
    WORKER,
    Queued,
    restart_controller,
    start_controller,
    stop_controller,
)

PAUSE = "touch paused; until [ -e go ]; do sleep 0.1; done"
GREET = ("sh", "-c", "touch ran-$$")


@pytest.fixture(scope="module")
def fragile(new_cluster):
    with new_cluster("o") as cluster:
        with open(cluster.state / "slurm.conf", "a") as file:
            file.write("MessageTimeout=2\nSlurmdTimeout=300\n")
        restart_controller(cluster)
        yield cluster


def through_outage(cluster, folders, is_over):
    """Lets the paused jobs go on without a controller, which comes back once `is_over()`."""
    wait_until(lambda: all((folder / "paused").exists() for folder in folders), 120)
    stop_controller(cluster)
    try:
        for folder in folders:
            (folder / "go").touch()
        wait_until(is_over, 120)
    finally:
        start_controller(cluster)


def ranks_that_ran(folder):
    return len(list(folder.glob("ran-*")))


def test_one_node_starts_without_it_and_two_wait_for_it_as_does_a_requeue(fragile, tmp_path):
    bare = tmp_path / "bare"
    bare.mkdir()
    line = f"{PAUSE}; mpirun -np 2 sh -c 'touch ran-$$'"
    fragile.on("login", "sbatch", "-n", "2", "-N", "1", "--wrap", line, cwd=bare, check=True)
    one = Queued(fragile, tmp_path / "one", *SMALL, "-N", "1", "-n", "2", "--setup", PAUSE, *GREET)
    two = Queued(fragile, tmp_path / "two", *SMALL, *TWO_NODES, "--setup", PAUSE, *GREET)
    asking = f"{PAUSE}; exit $((HVDLAUNCH_ATTEMPT == 1 ? 75 : 0))"
    again = Queued(fragile, tmp_path / "again", *SMALL, "--retries", "2", "sh", "-c", asking)
    through_outage(
        fragile,
        [bare, one.folder, two.folder, again.folder],
        lambda: (
            (ranks_that_ran(bare), ranks_that_ran(one.folder)) == (2, 2)
            and all("waiting up to" in job.log for job in (two, again))
        ),
    )
    assert (one.wait(), two.wait(), ranks_that_ran(two.folder)) == (0, 0, 2), one.log + two.log
    restarts = ("squeue", "-h", "-j", again.id, "-O", "RestartCnt")
    wait_until(lambda: fragile.on("login", *restarts).stdout.strip() == "1", what="the requeue")
    assert again.causes()[0] == "request"
    again.abandon()  # a controller that has just come back takes a minute to start it again


@pytest.mark.full
@pytest.mark.parametrize("controller", ["mpi", "gloo"])
def test_horovod_trains_on_one_node_without_it(fragile, tmp_path, python, controller):
    shape = (*SMALL, "-N", "1", "-n", "2", "--python", python, "--controller", controller)
    job = Queued(fragile, tmp_path, *shape, "--setup", PAUSE, WITNESS, "seen")
    through_outage(fragile, [tmp_path], lambda: len(records(tmp_path / "seen")) == 2)
    assert job.wait() == 0, job.log
    assert_one_job(records(tmp_path / "seen"), [2], controller)


@pytest.mark.full
def test_scripts_and_staging_outlast_it_and_the_wait_has_an_end(fragile, tmp_path):
    scripts = {"mpirun": "mpirun -np 1", "srun": "srun -n 1"}
    jobs = {}
    for name, launcher in scripts.items():
        script = tmp_path / f"{name}.sbatch"
        script.write_text(
            f"#!/bin/bash\n#SBATCH -n 1\n{PAUSE}\n{launcher} {sys.executable} {WORKER} exit=0\n"
        )
        jobs[name] = Queued(fragile, tmp_path / name, *SMALL, script)
    jobs["staged"] = Queued(
        fragile, tmp_path / "staged", *SMALL, *TWO_NODES, "--node-setup", PAUSE, WORKER, "exit=0"
    )
    brief = ("--set", "recovery.controller_timeout=1", "--setup", PAUSE)
    hasty = Queued(fragile, tmp_path / "hasty", *SMALL, *TWO_NODES, *brief, WORKER, "exit=0")
    through_outage(
        fragile,
        [job.folder for job in (*jobs.values(), hasty)],
        lambda: (
            jobs["mpirun"].ranks(1)
            and all("waiting up to" in jobs[name].log for name in ("srun", "staged"))
            and "still down" in hasty.log
        ),
    )
    assert [(job.wait(), len(job.ranks(1))) for job in jobs.values()] == [(0, 1), (0, 1), (0, 2)]
    assert (hasty.wait(), hasty.ranks(1)) == (125, [])


@pytest.mark.full
def test_two_nodes_that_exit_with_75_without_it_get_their_next_attempt(fragile, tmp_path):
    asking = f"touch ran-$$; {PAUSE}; exit $((HVDLAUNCH_ATTEMPT == 1 ? 75 : 0))"
    shape = (*SMALL, *TWO_NODES, "--retries", "2")
    jobs = [
        Queued(fragile, tmp_path / name, *shape, "--launcher", name, "sh", "-c", asking)
        for name in ("mpirun", "srun")
    ]
    wait_until(lambda: all(ranks_that_ran(job.folder) == 2 for job in jobs), 120)
    through_outage(
        fragile, [job.folder for job in jobs], lambda: all("waiting up to" in job.log for job in jobs)
    )
    for job in jobs:
        assert (job.wait(300), job.causes()) == (0, ["request", ""]), job.log


@pytest.mark.full
def test_no_shape_is_guessed_without_it(fragile):
    stop_controller(fragile)
    try:
        done = fragile.hvdlaunch("submit", "--dry-run", "-N", "2", "true")
    finally:
        start_controller(fragile)
    assert (done.returncode, done.stdout) == (1, "")
    assert "sinfo could not say what the nodes have" in done.stderr
