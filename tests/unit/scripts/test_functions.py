"""A shell function that has a launcher's name is still called."""

import os
import subprocess
from pathlib import Path

import pytest

from hvdlaunch import api
from tests.support.cluster import HVDLAUNCH
from tests.support.wrapping import HEADER, program, run_script, wrapped

BODY = '{ command srun --site "$@"; }'


@pytest.mark.parametrize("line", [". ./site.sh", "source outer.sh", 'F=site.sh; . "$SLURM_SUBMIT_DIR/$F"'])
def test_a_function_from_a_sourced_file_is_called(line):
    Path("site.sh").write_text(f"srun() {BODY}\n")
    Path("outer.sh").write_text(". ./site.sh\n")
    result = wrapped(f"{HEADER}{line}\nsrun a\nmpirun b\n")
    assert (4, "function") in [(miss.line, miss.reason) for miss in result.misses]
    done = run_script(result.after.data, SLURM_SUBMIT_DIR=".")
    assert done.calls == ["bare|srun||--site|a|", "pinned|mpirun||b|"]


def test_a_function_of_a_file_that_is_only_run_changes_nothing():
    Path("site.sh").write_text(f"srun() {BODY}\n")
    assert run_script(wrapped(f"{HEADER}bash site.sh\nsrun a\n").after.data).calls == ["pinned|srun||a|"]


def test_submit_queues_a_script_whose_only_launcher_is_an_exported_function(monkeypatch):
    monkeypatch.setenv("BASH_FUNC_srun%%", f"() {BODY}")
    Path("job").write_text(f"{HEADER}srun mpirun a\n")
    plan = api.plan(["job"])
    assert plan.script.endswith("\nsrun mpirun a\n")
    assert "srun is a shell function" in "\n".join(plan.remarks)


@pytest.mark.parametrize(
    ("body", "line", "expected"),
    [
        (BODY, "@ srun python 'a b'", "--site|python|a b|"),
        (BODY, "timeout 60 @ srun hostname", "hostname|"),
        (BODY, "exec @ srun hostname", "hostname|"),
        (BODY, "@ env A=1 srun hostname", "hostname|"),
        ('{ command @ srun -l "$@"; }', "srun hostname", "-l|hostname|"),
    ],
)
def test_run_calls_an_exported_function_where_the_shell_would(body, line, expected):
    folder = program(Path.cwd() / "bin" / "srun", "#!/bin/sh\nprintf '%s|' \"$@\"; exit 3\n").parent
    code = f"srun() {body}\nexport -f srun\n{line}\n".replace("@ ", f"{HVDLAUNCH} run -- ")
    env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", code], env=env, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.returncode) == (expected, 3), done.stderr
    assert ("is a shell function" in done.stderr) == ("--site" in expected)
