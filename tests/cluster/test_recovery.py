"""--retries on three nodes. A requeued job waits 16 s, so the jobs of a group are queued together."""

import re
import sys
import time

import pytest

from tests.support.cluster import ROOT, wait_until
from tests.support.jobs import SMALL, TWO_NODES, WORKER, Queued, kill_node, restart_controller

EXAMPLE = ROOT / "examples" / "pytorch_train.py"
LAUNCHERS = ("mpirun", "srun", "horovodrun", "torchrun")
FIRST_TWO = ("--exclude", "node3")
PREEMPTING = """PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=grace Nodes=node1 PriorityTier=1 GraceTime=60 PreemptMode=REQUEUE
PartitionName=sudden Nodes=node2 PriorityTier=1 PreemptMode=REQUEUE
PartitionName=fatal Nodes=node3 PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=9
"""


@pytest.fixture(scope="module")
def three(new_cluster):
    with new_cluster("r", nodes=3) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def queue(three, tmp_path_factory):
    def submit(*args, env=None, cluster=three):
        folder = tmp_path_factory.mktemp("job")
        clean = {"XDG_CONFIG_HOME": folder, "HVDLAUNCH_SITE": folder}
        return Queued(cluster, folder, *args, env=clean | (env or {}))

    return submit


@pytest.fixture(scope="module")
def jobs(queue, three, python, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "config.yaml").write_text(
        "site:\n  on_node_failure: echo $HVDLAUNCH_BAD_NODES $HVDLAUNCH_REASON >>reported\n"
    )
    for node in ("node2", "node3"):  # each node has a /dev/shm of its own
        three.on(node, "ln", "-s", sys.executable, "/dev/shm/python", check=True)
    lacking = (*SMALL, *TWO_NODES, "--python", "/dev/shm/python", "--retries", "2")
    # A step takes a second in the first attempt, and no time later.
    pace = "--step-seconds $((HVDLAUNCH_ATTEMPT == 1))"
    training = f"exec {python} {EXAMPLE} --steps 100 --checkpoint model.pt {pace}"
    hook = {"HVDLAUNCH_SITE": site}
    queued = {
        # First, so that it gets node1.
        "bad node": queue(*lacking, WORKER, "exit=0", env=hook),
        "no spare": queue(*lacking, *FIRST_TWO, WORKER, "exit=0"),
        "example": queue(*SMALL, *TWO_NODES, "--retries", "2", "-t", "1", "sh", "-c", training),
        "bug": queue(*SMALL, "--retries", "2", WORKER, "raise"),
        "budget": queue(*SMALL, "--retries", "1", WORKER, "exit=75"),
        "zero": queue(*SMALL, "--retries", "1", WORKER, "save=0", "exit=0"),
        "unfinished": queue(*SMALL, "--retries", "1", "--timeline=t.json", WORKER, "save=0"),
        "by slurm": queue(*SMALL, "--set", "horovod.autotune_log=tune.csv", WORKER, "sleep=100", "exit=0"),
        "cancelled": queue(*SMALL, "--retries", "1", WORKER, "sleep=100"),
    }  # fmt: skip
    for name in ("unfinished", "by slurm"):
        queued[name].wait_for_ranks(1, 1)
    queued["unfinished"].warn()
    three.on("login", "scontrol", "requeue", queued["by slurm"].id, check=True)
    return queued


def test_a_program_that_saves_and_leaves_with_zero_is_requeued(jobs):
    job = jobs["zero"]
    job.wait_for_ranks(1, 1)
    job.warn()
    assert job.wait() == 0, job.log
    assert job.causes() == ["time limit", ""]


def test_a_requeue_by_slurm_keeps_the_first_log_and_autotune_log(jobs, three):
    job = jobs["by slurm"]
    assert job.wait() == 0, job.log
    assert job.log.count("preflight passed") == 2
    assert [(job.folder / name).read_text() for name in ("tune.attempt-1.csv", "tune.csv")] == ["1", "2"]


def test_retries_that_run_out_are_no_success_and_each_keeps_its_timeline(jobs, three):
    job = jobs["unfinished"]
    waiting = ("sbatch", "--parsable", "-d", f"afterok:{job.id}", "--wrap", "true")
    follower = three.on("login", *waiting, check=True).stdout.strip()
    job.wait_for_ranks(2, 1)
    job.warn()
    assert (job.wait(), job.status()["state"]) == (75, "TIMEOUT"), job.log
    assert "--retries 1 is used up" in job.said
    wait_until(lambda: "NeverSatisfied" in three.on("login", "squeue", "-j", follower, "-o", "%r").stdout)
    assert [(job.folder / name).read_text() for name in ("t.attempt-1.json", "t.json")] == ["1", "2"]


def test_scancel_is_not_retried(jobs, three):
    job = jobs["cancelled"]
    job.wait_for_ranks(1, 1)
    three.on("login", "scancel", job.id, check=True)
    assert job.wait() == 143
    assert (job.status()["state"], job.causes()) == ("CANCELLED", ["cancel"])


def test_a_bug_is_not_retried(jobs):
    job = jobs["bug"]
    assert job.wait() == 1
    assert "ValueError: a bug" in job.said
    assert job.causes() == [""]


def test_the_budget_survives_requeues_and_the_log_is_appended(jobs):
    job = jobs["budget"]
    assert job.wait() == 75
    assert [len(job.ranks(attempt)) for attempt in (1, 2, 3)] == [1, 1, 0]
    assert job.log.count("preflight passed") == 2
    assert "hvdlaunch: attempt 2 of 2" in job.log
    assert "--retries 1 is used up" in job.said


def test_a_node_that_fails_its_preflight_is_left_out_and_reported(jobs):
    job = jobs["bad node"]
    assert job.wait() == 0, job.log
    assert (job.nodes(1), job.nodes(2)) == ([], ["node2", "node3"])
    assert (job.folder / "reported").read_text() == "node1 python: the training interpreter does not start\n"


def test_a_job_with_no_node_to_spare_ends_at_once(jobs):
    job = jobs["no spare"]
    assert job.wait() == 125
    assert "its partition has only 1 node" in job.said
    assert job.causes() == ["bad node"]


def test_the_example_outlives_its_time_limit(jobs):
    job = jobs["example"]
    assert job.wait() == 0, job.log
    steps = [int(count) for count in re.findall(r"(\d+) in this attempt", job.log)]
    assert len(steps) > 1
    assert sum(steps) == 100
    assert "finished: 100 steps in total" in job.log
    assert job.causes() == ["time limit"] * (len(steps) - 1) + [""]


@pytest.mark.full
def test_the_warning_reaches_every_rank_once_under_every_launcher(queue, python):
    shape = (*SMALL, "-N", "2", "--ntasks-per-node", "2", "--python", python, "--retries", "1")
    jobs = [queue(*shape, "--launcher", launcher, WORKER, "save=75", "exit=0") for launcher in LAUNCHERS]
    for job in jobs:
        job.wait_for_ranks(1, 4)
        job.warn()
    for job in jobs:
        assert job.wait() == 0, job.log
        assert [path.read_text().count('"warnings": 1') for path in job.folder.glob("saved-1-*")] == [1] * 4
        assert job.causes() == ["time limit", ""]


@pytest.mark.full
def test_programs_that_take_the_warning_late_or_not_at_all(queue, three, tmp_path):
    script = tmp_path / "job.sbatch"
    script.write_text(
        f"#!/bin/bash\n#SBATCH -t 1\nsrun {sys.executable} {WORKER} save=75 exit=0\necho after >>lines\n"
    )
    wrapped = queue("--profile", "cpu", "--retries", "1", "--set", "recovery.warning=55", script)
    late = queue(*SMALL, "--retries", "1", WORKER, "late=3", "exit=0")
    deaf = queue(*SMALL, "--retries", "1", WORKER, "sleep=4")
    endless = queue(*SMALL, "--retries", "1", WORKER, "sleep=500", "exit=0")
    for job in (deaf, late, endless):
        job.wait_for_ranks(1, 1)
        job.warn()
    wait_until(lambda: "no rank handles" in late.log)
    (late.folder / "go").touch()
    three.on("login", "scontrol", "update", f"JobId={endless.id}", "EndTime=now+1", check=True)

    assert (deaf.wait(), deaf.causes()) == (0, [""]), deaf.log
    for job in (late, endless, wrapped):
        assert (job.wait(), job.causes()) == (0, ["time limit", ""]), job.log
    assert "DUE TO TIME LIMIT" in endless.log
    assert (wrapped.folder / "lines").read_text() == "after\n"  # not after the attempt that only saved


@pytest.mark.full
@pytest.mark.parametrize(
    ("victim", "launcher"), [("node2", "mpirun"), ("node2", "srun"), ("node1", "mpirun")]
)
def test_a_job_whose_node_dies_finishes_on_the_others(new_cluster, queue, python, victim, launcher):
    with new_cluster("d", nodes=3) as cluster:
        job = queue(
            *SMALL, *TWO_NODES, "--python", python, "--retries", "1", "--launcher", launcher, EXAMPLE,
            "--steps", "40", "--step-seconds", "0.2", "--checkpoint", "model.pt", "--checkpoint-every", "5",
            cluster=cluster,
        )  # fmt: skip
        wait_until(lambda: "step 10:" in job.log, 90)
        kill_node(cluster, victim)
        assert job.wait() == 0, job.log
        survivors = {"node1": "node[2-3]", "node2": "node[1,3]"}[victim]
        assert [run["nodes"] for run in job.status()["runs"]] == ["node[1-2]", survivors]
        assert "finished: 40 steps in total" in job.log
        assert "attempt 2: 2 ranks start at step 0" not in job.log


@pytest.mark.full
@pytest.mark.parametrize(
    "setting", ["SlurmctldParameters=preempt_send_user_signal\n", ""], ids=["USR1", "TERM"]
)
def test_preempted_jobs_come_back(new_cluster, queue, setting):
    with new_cluster("p", nodes=3) as cluster:
        with open(cluster.state / "slurm.conf", "a") as file:
            file.write(PREEMPTING + setting)
        restart_controller(cluster)
        retried = (*SMALL, "--retries", "1", WORKER)
        jobs = [
            queue("-p", name, *retried, "save=75", "exit=0", cluster=cluster)
            for name in ("grace", "sudden", "fatal")
        ]
        cancelled = queue("-p", "grace", *retried, "sleep=100", cluster=cluster)
        for job in (*jobs, cancelled):
            job.wait_for_ranks(1, 1)
        urgent = ("sbatch", "-p", "urgent", "-N", "3", "--exclusive", "-o", "/dev/null", "--wrap", "true")
        cluster.on("login", *urgent, check=True)
        wait_until(lambda: "no rank handles" in cancelled.log)
        time.sleep(2)  # Slurm's stamps are whole seconds
        cluster.on("login", "scancel", cancelled.id, check=True)

        assert (cancelled.wait(), cancelled.causes()) == (143, ["cancel"])
        for job in jobs:
            assert (job.wait(), job.causes()) == (0, ["preemption", ""]), job.log
        assert list(jobs[0].folder.glob("saved-1-*"))


@pytest.mark.full
def test_requeues_by_slurm_spend_the_budget_too(queue, three):
    job = queue(*SMALL, "--retries", "1", WORKER, "sleep=100")
    for attempt in (1, 2):
        job.wait_for_ranks(attempt, 1)
        three.on("login", "scontrol", "requeue", job.id, check=True)
    assert job.wait() == 125
    assert "--retries 1 is used up (requeue: 2)" in job.said
    assert not job.ranks(3)


@pytest.mark.full
def test_a_script_whose_retries_run_out_does_not_go_on_to_succeed(queue, three, tmp_path):
    script = tmp_path / "job.sbatch"
    script.write_text(f"#!/bin/bash\n#SBATCH -t 2\nsrun {sys.executable} {WORKER} save=0\ntouch evaluated\n")
    job = queue("--profile", "cpu", "--retries", "1", "--set", "recovery.warning=115", script)
    assert job.wait() == 143, job.log
    assert "--retries 1 is used up" in job.said
    assert three.on("login", "squeue", "-h", "-t", "all", "-j", job.id, "-o", "%T").stdout == "CANCELLED\n"
    assert len(list(job.folder.glob("saved-*"))) == 2
    assert not (job.folder / "evaluated").exists()
