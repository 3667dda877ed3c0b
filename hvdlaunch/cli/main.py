"""Picks the subcommand, and turns errors into messages and exit statuses."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType

import hvdlaunch
from hvdlaunch.cli.parser import Parser
from hvdlaunch.util.console import say
from hvdlaunch.util.errors import HvdlaunchError, InputError, LaunchError, did_you_mean

COMMANDS = {
    "submit": "queue a program, or a job script that you already have",
    "run": "run in the foreground: in an allocation, over ssh or on this machine",
    "wrap": "put the run prefix before each launch of a job script",
    "lint": "report the mistakes in job scripts",
    "check": "run the preflight alone",
    "lock": "record the software stack, so that drift stops a job",
    "profile": "list, show or detect hardware profiles",
    "status": "show recent jobs, or one job",
    "logs": "show a job's output",
    "cancel": "end a job",
    "prune": "delete the records of old jobs",
    "diagnose": "find the root cause in a job's log",
    "timeline": "explain where a Horovod timeline's time went",
    "bench": "measure collectives and scaling",
    "tune": "search Horovod's settings and write a profile",
    "site": "install and check a shared installation",
}


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"hvdlaunch.cli.commands.{name}")


def build_parser(commands: Sequence[str] = tuple(COMMANDS)) -> argparse.ArgumentParser:
    """The whole tree, for help and the reference. Only `commands` get their options."""
    parser = Parser(prog="hvdlaunch", description=hvdlaunch.__doc__)
    parser.add_argument("--version", action="version", version=f"hvdlaunch {hvdlaunch.__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in commands:
            _module(name).configure(subparser)
    return parser


def _execute(argv: Sequence[str]) -> int:
    if not argv or argv[0].startswith("-"):
        build_parser(()).parse_args(argv[:1] or ["--help"])
    name = argv[0]
    if name not in COMMANDS:
        raise InputError(f"there is no command {name!r}", did_you_mean(name, COMMANDS))
    # One command's module alone, since each import costs time on a shared file system.
    parser = Parser(prog=f"hvdlaunch {name}", description=COMMANDS[name])
    _module(name).configure(parser)
    args = parser.parse_args(argv[1:], argparse.Namespace(subcommand=name, argv=list(argv)))
    try:
        status: int = _module(name).execute(args)
    except LaunchError as error:
        if name != "run" and not (name == "submit" and args.wait):
            error.status = 1  # 125 is only for where the job's own status could be taken for ours
        raise
    sys.stdout.flush()
    return status


def _help_line() -> str:
    from hvdlaunch.config.sources import site_help

    line = site_help()
    return f"\n  help: {line}" if line else ""


def _explained(error: OSError) -> Exception:
    try:
        os.getcwd()
    except OSError:
        return HvdlaunchError(
            "the working directory has been deleted", 'cd to another; if it was made anew, cd "$PWD"'
        )
    return error


def main(argv: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        return _execute(argv)
    except HvdlaunchError as error:
        say(f"hvdlaunch: error: {error}{_help_line()}")
        return error.status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again as it exits
        return 141
    except OSError as error:
        say(f"hvdlaunch: error: {_explained(error)}")
        return 1
