"""With no Slurm, the ranks of our own starter and of torchrun write straight to the supervisor."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.parity.twins import PROGRAMS
from tests.support.cluster import HVDLAUNCH, ROOT, wait_until
from tests.support.programs import program

GLOO = ("run", "--check", "off", "-np", "2", "--controller", "gloo")
LABELS = ("--set", "launch.label=true")


@pytest.mark.parametrize("labels", [(), LABELS], ids=["plain", "labelled"])
def test_a_child_that_outlives_the_launch_still_has_its_output(labels):
    child = "until [ -e go ]; do sleep 0.1; done; echo uploaded"
    source = f"import subprocess; subprocess.Popen(['sh', '-c', {child!r}])"
    with open("log", "w") as log:
        done = subprocess.run(
            [HVDLAUNCH, *GLOO, *labels, sys.executable, program(source)], stdout=log, timeout=60
        )
    Path("go").touch()
    assert done.returncode == 0
    wait_until(lambda: Path("log").read_text().count("uploaded\n") == 2)


def test_a_slow_reader_gets_every_labelled_byte():
    source = "for number in range(1500): print(f'line {number:04} ' + 'x' * 86)"
    argv, got = [HVDLAUNCH, *GLOO, *LABELS, sys.executable, program(source)], b""
    with subprocess.Popen(argv, stdout=subprocess.PIPE, bufsize=0) as run:
        while piece := run.stdout.read(40_000):
            got += piece
            time.sleep(0.8)
    lines = [f"{rank}: line {number:04} {'x' * 86}" for rank in (0, 1) for number in range(1500)]
    assert (run.returncode, sorted(got.decode().splitlines())) == (0, lines)


def test_a_rank_saves_although_the_other_has_failed(cli):
    source = f"""
        import sys; sys.path.append({str(PROGRAMS)!r})
        from rank import RANK, save
        sys.exit(7) if RANK else save(4)
    """
    done = cli(*GLOO, "--set", "launch.failure_grace=2.5", sys.executable, program(source))
    assert (done.returncode, Path("saved.0").exists()) == (7, True), done.stderr


def test_an_attempt_outlives_its_installation(tmp_path):
    """Our libraries go too. What the end of a failed, monitored job needs has been loaded by then."""
    installed, packages = tmp_path / "installed", Path(pytest.__file__).parents[1]
    shutil.copytree(ROOT / "hvdlaunch", installed / "hvdlaunch")
    for folder in ("templates", "profiles"):
        shutil.copytree(ROOT / folder, installed / "hvdlaunch" / folder)
    for entry in packages.iterdir():
        if "hvdlaunch" not in entry.name:
            (installed / entry.name).symlink_to(entry)
    source = """
        import os, pathlib, time
        pathlib.Path(f"ready.{os.environ['HVDLAUNCH_RANK']}").touch()
        while os.path.exists("installed"):
            time.sleep(0.05)
        time.sleep(4)
        raise MemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    """
    code = f"import sys; sys.path.append({str(installed)!r}); from hvdlaunch.__main__ import main; main()"
    options = ("--set", "monitor.interval=1", "--set", "hang.start=1", "--node-teardown", "touch down")
    argv = [sys.executable, "-I", "-S", "-c", code, *GLOO, *options, sys.executable, program(source)]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as run:
        wait_until(lambda: len(list(Path().glob("ready.*"))) == 2)
        installed.rename("removed")
        said = run.communicate(timeout=60)[1]
    assert run.returncode == 1 and "Cause (cuda-oom)" in said and Path("down").exists(), said
    assert "warning" not in said and "hvdlaunch: use of 1 node" in said, said
