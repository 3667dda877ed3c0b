"""Secrets on the real Slurm: the ranks get them, and no command that we start has one on its line."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.cluster.test_without_slurm import ssh as ssh
from tests.support.cluster import WITNESS
from tests.support.containers import StandIns
from tests.support.jobs import SMALL, TWO_NODES, on_path
from tests.support.software import write

REPORT = """
import os, sys
with open(f"got-{os.uname().nodename}", "w") as file:
    file.write(f"{os.environ['HF_TOKEN']} {sys.argv[1:]}")
"""
ANCESTORS = """
import psutil
for parent in psutil.Process().parents():
    if "run" in parent.cmdline():
        break
    print(*parent.cmdline(), file=open("lines", "a"))
"""
SECRET = ("--env", "HF_TOKEN=hush-1")


@pytest.fixture
def watched(tmp_path):
    """Variables under which these commands note their lines in `lines`, and then run."""
    for name in ("salloc", "sbatch", "srun", "mpirun", "ssh"):
        note = f'echo {name} "$@" >>{tmp_path}/lines\nexec {shutil.which(name)} "$@"'
        env = on_path(tmp_path / "bin", name, note)
    return env


def got():
    return [path.read_text() for path in sorted(Path().glob("got-*"))]


def records():
    paths = Path(os.environ["XDG_STATE_HOME"]).rglob("*")
    return "".join(path.read_text() for path in paths if path.is_file())


@pytest.mark.parametrize(
    "command",
    [
        ("lock",),
        pytest.param(("check",), marks=pytest.mark.full),
        pytest.param(("bench", "--ops", "allreduce", "--sizes", "4K"), marks=pytest.mark.full),
        pytest.param(("tune", "--budget", "15", "--try", "horovod.cycle_time_ms=2"), marks=pytest.mark.full),
    ],
)
def test_salloc_has_no_secret_on_its_line(cluster, watched, python, command):
    setup = ("--node-setup", 'echo "$HF_TOKEN" >got-$(hostname)')[: 2 * (command[0] in ("bench", "tune"))]
    seen = (
        "--setup",
        "export MYSQL_PWD=hush-2; tr '\\0' ' ' </proc/$$/cmdline >>lines; echo $MYSQL_PWD >set-up",
    )
    done = cluster.hvdlaunch(*command, *TWO_NODES, "--python", python, *SECRET, *seen, *setup, env=watched)
    assert Path("set-up").read_text() == "hush-2\n", done.stderr
    assert got() == ["hush-1\n"] * len(setup)
    lines = Path("lines").read_text()
    assert all(name in lines for name in ("salloc", "srun", "bash")) and "hush" not in lines + done.stderr


@pytest.mark.parametrize("export", ["NONE", pytest.param("ALL,MYSQL_PWD=hush-2", marks=pytest.mark.full)])
def test_a_program_gets_its_secrets_whatever_is_exported_or_set_up(cluster, watched, export):
    options = (*SMALL, *TWO_NODES, *SECRET, f"--sbatch=--export={export}", "--setup", "export HF_TOKEN=stale")
    done = cluster.submit(*options, write("report.py", REPORT), "--hf-token", "hush-3", env=watched)
    assert got() == ["hush-1 ['--hf-token', 'hush-3']"] * 2, done.log
    assert "running: " in done.log and "--hf-token REMOVED" in records()
    assert "hush" not in Path("lines").read_text() + done.log + records()


def test_a_script_gets_its_secrets(cluster, watched):
    text = "#!/bin/bash\n#SBATCH -N 2 --ntasks-per-node=1\nexport HF_TOKEN=hush-stale\n"
    script = write("job.sbatch", f'{text}srun {sys.executable} {write("report.py", REPORT)} "$@"\n')
    done = cluster.submit(*SECRET, script, "--hf-token", "hush-3", env=watched)
    assert got() == ["hush-1 ['--hf-token', 'hush-3']"] * 2, done.log
    assert "hush" not in Path("lines").read_text() + done.log + records()


@pytest.mark.full
@pytest.mark.parametrize(
    "line",
    [
        ("--launcher", "horovodrun", "--controller", "gloo", "-n", 2),
        ("--", "{bin}/horovodrun", "--gloo", "-np", 2, "{bin}/python"),
        ("--", "{bin}/horovodrun", "--mpi", "-np", 2, "{bin}/python"),
    ],
)
def test_only_the_program_has_its_secret_argument_on_its_line(cli, python, line):
    """Each rank lists the command lines from its parent's up to that of `run`, which was typed so."""
    words = (str(word).format(bin=python.parent) for word in line)
    script = write("report.py", REPORT + ANCESTORS)
    done = cli("run", "--python", python, *SECRET, *words, script, "--hf-token", "hush-3")
    assert got() == ["hush-1 ['--hf-token', 'hush-3']"], done.stderr
    lines = Path("lines").read_text()
    assert "shim.py" in lines
    assert "hush" not in lines + done.stderr


@pytest.mark.full
def test_a_plain_script_gets_its_secret_and_keeps_it_off_sruns_line(cluster, watched):
    staging = ("--node-setup", 'MYSQL_PWD=hush-2; echo "$HF_TOKEN $MYSQL_PWD" >got-$(hostname)')
    done = cluster.submit("--plain", *SMALL, *TWO_NODES, *SECRET, *staging, "true", env=watched)
    assert got() == ["hush-1 hush-2\n"] * 2, done.log
    assert "srun" in Path("lines").read_text() and "hush" not in Path("lines").read_text() + records()


@pytest.mark.full
def test_secrets_of_a_file_and_of_dockers_arguments_reach_the_container(cluster, stack, tmp_path):
    """Docker is a stand-in."""
    fake = StandIns(tmp_path / "bin", stack("openmpi"), "docker")
    write("hvdlaunch.yaml", "env: {WITNESS_TOKEN: hush-1}\ncontainer: {args: [-e, WITNESS_PWD=hush-2]}")
    options = ("-n1", "--profile=cpu", "--container=horovod/horovod", "--runtime=docker")
    done = cluster.submit(*options, WITNESS, "out", env=fake.env)
    assert done.returncode == 0, done.log
    env = json.loads(next(Path("out").glob("*.json")).read_text())["env"]
    assert (env["WITNESS_TOKEN"], env["WITNESS_PWD"]) == ("hush-1", "hush-2")
    assert "hush" not in (fake.folder / "calls").read_text() + done.log + records()


@pytest.mark.full
@pytest.mark.parametrize("how", [("--controller=mpi",), ("--controller=gloo", "--launcher=horovodrun")])
def test_ssh_has_no_secret_on_its_line(cluster, watched, ssh, python, how):
    options = ("--hosts=node1:1,node2:1", *ssh, "--python", python, *how, *SECRET)
    done = cluster.hvdlaunch("run", *options, write("report.py", REPORT), "--hf-token", "hush-3", env=watched)
    assert got() == ["hush-1 ['--hf-token', 'hush-3']"] * 2, done.stderr
    assert "ssh" in Path("lines").read_text() and "hush" not in Path("lines").read_text() + done.stderr
