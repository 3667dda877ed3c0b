"""A job and its record find each other, whatever its folder, its id and the state of the record."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.cluster import wait_until
from tests.support.jobs import SMALL, WORKER, Queued

HELD = ("submit", "--parsable", *SMALL, "--sbatch=--hold")
SCRIPT = f"#!/bin/bash\n#SBATCH -n 1\nsrun {sys.executable} {WORKER} save=75 exit=0\n"


def status(cluster, job):
    return json.loads(cluster.hvdlaunch("status", "--json", job, check=True).stdout)


def state_in_slurm(cluster, job):
    return cluster.on("login", "squeue", "-h", "-t", "all", "-j", job, "-o", "%T").stdout.strip()


def sbatch(cluster, *args, **options):
    return cluster.on("login", "sbatch", "--parsable", *args, check=True, **options).stdout.strip()


def render(cluster, *command):
    Path("job.sbatch").write_text(cluster.hvdlaunch("submit", "--dry-run", *SMALL, *command).stdout)
    return Path("job.sbatch").absolute()


def wait_for_all(cluster):
    wait_until(lambda: not cluster.on("login", "squeue", "-h", check=True).stdout, 120)


@pytest.mark.parametrize("damage", ["cut short", "deleted"])
def test_a_job_is_cancelled_without_its_record(cluster, damage):
    job = cluster.hvdlaunch(*HELD, "true", check=True).stdout.strip()
    record = Path(status(cluster, job)["record"], "job.json")
    record.write_text(record.read_text()[:40]) if damage == "cut short" else shutil.rmtree(record.parent)
    assert status(cluster, job)["state"] == "PENDING"
    assert cluster.hvdlaunch("cancel", job, check=True).stdout == f"Cancelled job {job}\n"
    assert state_in_slurm(cluster, job) == "CANCELLED"


def test_logs_after_plain_sbatch_from_a_folder_that_reads_like_a_pattern(cluster):
    script, jobs = render(cluster, "sh", "-c", "echo I am job $SLURM_JOB_ID."), {}
    for name, options in (("pct50%j", ()), ("back\\slash", ()), ("new\nline", ("--array=3",))):
        Path(name).mkdir()
        jobs[name] = sbatch(cluster, *options, script, cwd=name)
    wait_for_all(cluster)
    for name, job in jobs.items():
        (log,) = Path(name).iterdir()
        assert "I am job" in log.read_text()
        assert cluster.hvdlaunch("logs", job, check=True).stdout == log.read_text()


def test_line_breaks_and_bars_in_a_folder_or_an_argument_hide_no_job(cluster, tmp_path):
    Path("job.sbatch").write_text(SCRIPT)
    folder = tmp_path / "a\n1@|@b"
    folder.mkdir()
    job = cluster.hvdlaunch(*HELD, "../job.sbatch", "a\nb", "@|@", cwd=folder, check=True).stdout.strip()
    assert status(cluster, job)["state"] == "PENDING"
    assert cluster.hvdlaunch("cancel", job, check=True).stdout == f"Cancelled job {job}\n"
    assert state_in_slurm(cluster, job) == "CANCELLED"


@pytest.mark.full
def test_a_script_with_a_line_break_in_its_argument_is_warned_and_requeued(cluster, tmp_path):
    Path("job.sbatch").write_text(SCRIPT)
    early = ("-t", "2", "--retries", "1", "--set", "recovery.warning=115")
    job = Queued(cluster, tmp_path / "a\nb", *SMALL, *early, "../job.sbatch", "a\nb")
    assert (job.wait(), job.causes()) == (0, ["time limit", ""]), job.log


@pytest.mark.full
def test_a_recorded_script_that_is_queued_by_hand_gets_a_record_of_its_own(cluster):
    first = cluster.submit(*SMALL, "sh", "-c", "test ! -e fail").stdout.split()[-1]
    Path("fail").touch()
    second = sbatch(cluster, Path(status(cluster, first)["record"], "job.sbatch"))
    wait_for_all(cluster)
    assert [status(cluster, job)["exit_status"] for job in (first, second)] == [0, 1]


@pytest.mark.full
def test_an_id_that_comes_round_again_gets_a_new_record(new_cluster):
    with new_cluster("i", nodes=1) as cluster:
        script = render(cluster, "sh", "-c", "test ! -e fail")
        job = sbatch(cluster, script)
        wait_for_all(cluster)
        first = status(cluster, job)
    with new_cluster("i", nodes=1) as cluster:
        Path("fail").touch()
        assert sbatch(cluster, "--hold", script) == job
        assert status(cluster, job)["state"] == "PENDING"
        cluster.on("login", "scontrol", "release", job, check=True)
        wait_for_all(cluster)
        second = status(cluster, job)
        assert (first["state"], second["state"], second["exit_status"]) == ("COMPLETED", "FAILED", 1)
        assert status(cluster, Path(first["record"]).name) == first


@pytest.mark.full
def test_two_clusters_share_one_home(new_cluster):
    with new_cluster("a", nodes=1) as one, new_cluster("b", nodes=1) as other:
        job = one.hvdlaunch(*HELD, "-J", "one", "true", check=True).stdout.strip()
        refused = other.hvdlaunch("cancel", job)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "on another cluster" in refused.stderr
        assert not status(other, job)["finished"]
        assert other.hvdlaunch("prune", "--older-than", "0").stdout == "Deleted the records of 0 jobs\n"

        assert other.hvdlaunch(*HELD, "-J", "other", "true").stdout.strip() == job
        assert [status(each, job)["name"] for each in (one, other)] == ["one", "other"]
        one.hvdlaunch("cancel", job, check=True)
        assert [state_in_slurm(each, job) for each in (one, other)] == ["CANCELLED", "PENDING"]
