"""One version's private Python environment."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from hvdlaunch.site.source import Source, hide_credentials
from hvdlaunch.util.errors import HvdlaunchError, InputError

OLDEST_PYTHON = (3, 10)
STEP_TIMEOUT = 1800
LINES_SHOWN = 12

# Users' shells have none of the admin's modules, so what we install must start without them.
BARE_ENV = {"PATH": os.defpath, "LC_ALL": "C"}

_DESCRIBE_PYTHON = """
import json, os, sys
base = sys.executable
if sys.prefix != getattr(sys, "base_prefix", sys.prefix):
    base = os.path.join(sys.base_prefix, "bin", "python%d.%d" % sys.version_info[:2])
print(json.dumps([os.path.realpath(base), sys.version_info[:2]]))
"""
_LIST_PACKAGES = """
import importlib.metadata, json
print(json.dumps({each.name: each.version for each in importlib.metadata.distributions()}))
"""
# These would send pip's files somewhere else, or leave some out.
_PIP_OVERRIDES = {"PIP_USER": "0", "PIP_NO_DEPS": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
_PIP_PLACES = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON")


def run_step(
    argv: list[str | Path], failure: str, fix: str, env: dict[str, str] = BARE_ENV, stdin: str = ""
) -> str:
    try:
        done = subprocess.run(
            argv, env=env, input=stdin, capture_output=True, text=True,
            errors="replace", timeout=STEP_TIMEOUT,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HvdlaunchError(f"{failure}: {hide_credentials(str(error))}", fix) from None
    if done.returncode:
        said = hide_credentials(done.stderr.strip() or done.stdout.strip()).splitlines()[-LINES_SHOWN:]
        raise HvdlaunchError("\n    ".join([failure, *said]), fix)
    return done.stdout


def base_python(name: str) -> Path:
    """The interpreter behind `name`. A virtual environment, which someone will delete, is seen through."""
    fix = "give --python a Python {}.{} or later that runs with no module loaded".format(*OLDEST_PYTHON)
    found = shutil.which(os.path.expanduser(name))
    if not found:
        raise InputError(f"--python {name}: no such program", fix)
    try:
        answer = run_step(
            [found, "-E", "-c", _DESCRIBE_PYTHON], f"{name} does not run", fix, dict(os.environ)
        )
        base, version = json.loads(answer)
        run_step([base, "-c", "import zlib"], f"{base} does not start in an empty environment", fix)
    except HvdlaunchError as error:
        raise InputError(error.message, fix) from None
    except (ValueError, TypeError):
        raise InputError(f"--python {name} is not a Python", fix) from None
    if tuple(version) < OLDEST_PYTHON:
        raise InputError("--python {} is Python {}.{}".format(name, *version), fix)
    return Path(base)


def interpreter(version_folder: Path) -> Path:
    return version_folder / "libexec" / "bin" / "python"


def create(folder: Path, python: Path, source: Source, wheels: Path | None, plots: bool) -> dict[str, str]:
    """Fills `folder`, which can be renamed afterwards, and returns the versions of its packages."""
    run_step(
        [python, "-I", "-m", "venv", folder / "libexec"],
        f"{python} could not make a virtual environment",
        "install its venv module (Debian: python3-venv), or choose another --python",
    )
    pip: list[str | Path] = [interpreter(folder), "-I", "-m", "pip", "--no-input", "--quiet"]
    env = {name: value for name, value in os.environ.items() if name not in _PIP_PLACES} | _PIP_OVERRIDES
    env = {name: value for name, value in env.items() if not name.startswith("PYTHON")}
    # As a variable, not as an option, so that it replaces any other place that pip was told of.
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels.absolute().as_uri()} if wheels else {}
    install, fix = [*pip, "install", "--compile"], _pip_fix(wheels, python)
    # Not `hvdlaunch[plot] @ URL`, which the pip of older Pythons refuses for git+file URLs.
    # The URL may hold a password, and a command line is public.
    run_step([*install, "--requirement=/dev/stdin"], "pip failed", fix, env | offline, source.url)
    if "hvdlaunch" not in _packages(folder):
        raise InputError(f"--from {source.shown} is some other package", "name a copy of hvdlaunch")
    if plots:
        run_step([*install, "hvdlaunch[plot]"], "pip failed", fix, env | offline)
    run_step([*pip, "uninstall", "--yes", "pip", "setuptools"], "pip failed", "", env)
    _drop_scripts(folder)
    return _packages(folder)


def _packages(folder: Path) -> dict[str, str]:
    listed = run_step([interpreter(folder), "-I", "-c", _LIST_PACKAGES], "the environment does not start", "")
    return dict(sorted(json.loads(listed).items()))


def _pip_fix(wheels: Path | None, python: Path) -> str:
    if wheels:
        return f"on a like machine with a network, refill the folder: {python} -m pip wheel -w FOLDER CLONE"
    return "check --from and pip's index; with no network, use --wheels"


def _drop_scripts(folder: Path) -> None:
    """They name the staging folder, and pip's note of the source may hold a password."""
    for path in interpreter(folder).parent.iterdir():
        if path.is_file() and not path.is_symlink() and path.name != "py-spy":  # a binary, for stacks
            path.unlink()
    for path in folder.glob("libexec/lib/*/site-packages/*.dist-info/direct_url.json"):
        path.unlink()
