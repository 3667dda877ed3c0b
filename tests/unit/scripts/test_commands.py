"""`wrap`, `submit --dry-run` of a script, and the lines that `run` only passes on."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from hvdlaunch.scripts.directives import read_directives
from tests.support.wrapping import HEADER, program

SCRIPT = HEADER + "echo é\nsrun python train.py"


@pytest.fixture
def job():
    Path("job").write_text(SCRIPT)
    return Path("job")


def test_wrap_prints_the_script_and_lists_the_lines(cli, job):
    done = cli("wrap", job)
    assert (done.returncode, job.read_text()) == (0, SCRIPT)
    assert done.stdout.endswith('\necho é\n"$HVDLAUNCH_RUN" run -- srun python train.py')
    assert done.stderr == "job:4: wrapped: srun python train.py\n"


def test_in_place_keeps_mode_and_link_and_undo_restores(cli, job):
    job.chmod(0o750)
    Path("link").symlink_to(job)
    printed = cli("wrap", job).stdout
    assert cli("wrap", "--in-place", "link").stdout == ""
    assert (job.read_text(), job.stat().st_mode & 0o777, Path("link").is_symlink()) == (printed, 0o750, True)
    again = json.loads(cli("wrap", "--in-place", "--json", job).stdout)
    assert (again["changed"], again["launches"][0]["already"]) == (False, True)
    assert cli("wrap", "--undo", "--in-place", job).returncode == 0
    assert job.read_text() == SCRIPT


def test_in_place_keeps_hard_links_and_leaves_a_read_only_file(cli, job):
    os.link(job, "twin")
    assert cli("wrap", "--in-place", job).returncode == 0
    assert job.samefile("twin") and job.read_text() != SCRIPT
    saved = job.read_text()
    job.chmod(0o444)
    done = cli("wrap", "--undo", "--in-place", job)
    assert (done.returncode != 0, job.read_text()) == (True, saved)
    assert "read-only" in done.stderr


def test_the_diff_is_one_that_applies(cli, job):
    printed = cli("wrap", job).stdout
    subprocess.run(["git", "apply", "-p0"], input=cli("wrap", "--diff", job).stdout, text=True, check=True)
    assert job.read_text() == printed


def test_options_reach_run_with_paths_that_survive_a_cd(cli, job):
    Path("lab.yaml").write_text("extends: cpu\n")
    done = cli("wrap", "--profile", "lab.yaml", "--env", "A=b c", "--no-hierarchical-allreduce", job)
    options = f"--profile={Path.cwd()}/lab.yaml --no-hierarchical-allreduce '--env=A=b c'"
    assert f"run {options} -- srun" in done.stdout


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["-N", "4"], "is for sbatch"),
        (["--profile", "h100"], "h100"),
        (["--env", "HF_TOKEN=a"], "secret"),
        (["--setup", "export HF_TOKEN=hunter2"], "secret"),
    ],
)
def test_bad_options_change_nothing(cli, job, options, complaint):
    done = cli("wrap", "--in-place", *options, job)
    assert (done.returncode, job.read_text()) == (2, SCRIPT)
    assert complaint in done.stderr


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ("python train.py", 1, "nothing was wrapped"),
        ("ibrun python train.py", 1, "job:3: NOT wrapped: ibrun python train.py\n  ibrun is not a launcher"),
        ("srun mkdir a\npython train.py", 0, "only set-up steps"),
        ("srun apptainer exec -e a.sif python train.py", 0, "clears the environment"),
        ("horovodrun -np 2 --min-np 1 python train.py", 0, "elastic"),
        ("srun python train.py\r", 0, "job:3: lines end in CRLF, so sbatch will refuse"),
    ],
)
def test_wrap_says_what_is_left_unpinned(cli, body, status, said):
    Path("job").write_text(f"{HEADER}{body}\n")
    done = cli("wrap", "job")
    assert done.returncode == status
    assert said in done.stderr


def planned(cli, directives, *options):
    Path("job").write_text(f"#!/bin/sh\n#SBATCH {directives}\nsrun python train.py\n")
    done = cli("submit", "--dry-run", "--json", *options, "job")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_options_beat_the_script_which_beats_the_profile(cli):
    Path("lab.yaml").write_text("slurm: {partition: gpu, account: lab, time: 4:00:00, mem: 8G}\n")
    plan = planned(cli, "-t 5 -p own -n 3 --mem-per-cpu=1G", "--profile", "lab.yaml", "-p", "urgent")
    assert plan["directives"] == {
        "time": "5", "partition": "urgent", "ntasks": "3", "mem-per-cpu": "1G", "account": "lab",
        "job-name": "job",
    }  # fmt: skip
    assert read_directives(plan["script"]).get("account").value == "lab"


@pytest.mark.parametrize(
    ("directives", "added"),
    [
        ("-N 2", {"ntasks-per-node", "gres", "cpus-per-task", "mem", "exclusive"}),
        ("-N 2 --ntasks-per-node 4 -c 2", {"gres", "mem"}),
        ("-N 2 --gpus-per-node 4", set()),  # more tasks would change what its srun lines do
    ],
)
def test_the_profiles_node_fills_only_the_gaps(cli, directives, added):
    own = {each.name for each in read_directives(f"#SBATCH {directives}").found}
    assert (
        planned(cli, directives, "--profile", "h100-ndr")["directives"].keys() - own - {"job-name"} == added
    )


def test_a_secret_is_not_written_into_the_submitted_copy(cli):
    assert "hunter2" not in planned(cli, "-N 1", "--env", "HF_TOKEN=hunter2")["script"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HEADER + "python train.py", "no launch"),
        ("#!/bin/sh\nsbatch <<EOF\n#!/bin/sh\n#SBATCH -N 2\nsrun a\nEOF\n", "is not a job"),
    ],
)
def test_submit_refuses_what_it_cannot_pin(cli, text, said):
    Path("job").write_text(text)
    done = cli("submit", "job")
    assert done.returncode == 2
    assert said in done.stderr


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("srun -n 2 mkdir a", ""),
        ("mpirun --version", ""),
        ("horovodrun -np 2 --host-discovery-script ./hosts python train.py", "elastic"),
        ("srun python train.py", "outside an allocation"),
        ("env A=1 srun hostname", ""),
        ("other python train.py", ""),
    ],
)
def test_lines_that_are_passed_on_replace_run_and_get_nothing_added(cli, line, said):
    for name in ("srun", "mpirun", "horovodrun", "other"):
        program(Path.cwd() / "bin" / name, '#!/bin/sh\necho "$PPID$NCCL_SOCKET_IFNAME $*"; cat; exit 3')
    env = {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}"}
    done = cli("run", "--as-written", "--", *line.split(), env=env, input="input")
    arguments = line.removeprefix("env A=1 ").partition(" ")[2]
    assert (done.returncode, done.stdout) == (3, f"{os.getpid()} {arguments}\ninput")
    assert said in done.stderr if said else done.stderr == ""


def test_a_missing_command_has_the_shells_status(cli):
    assert cli("run", "--", "/gone/srun", "hostname").returncode == 127
