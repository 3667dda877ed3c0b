"""Asks the training interpreter what its ranks would find."""

import ast
import os
import re
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from hvdlaunch.model.facts import ProbeRequest
from hvdlaunch.model.program import Program
from hvdlaunch.model.software import ProgramFacts, Software
from hvdlaunch.node.software_child import ask
from hvdlaunch.node.software_mpi import Launchers
from hvdlaunch.payload.lookup import which
from hvdlaunch.payload.package_probe import MARKER
from hvdlaunch.payload.program_probe import command_facts
from hvdlaunch.util.own_install import payload_text
from hvdlaunch.util.secrets import is_secret

# Each comes after those that it imports.
_PAYLOADS = ("lookup", "elf", "conf_files", "mpi_probe", "horovod_probe", "program_probe", "package_probe")
_FIRST_PYTHON = 'exec "$(command -v python3 || command -v python || echo python3)" "$@"'

# While our own imports run, the standard library stands first: a user's struct.py must not answer them.
_BOOTSTRAP = """\
import sys
if sys.version_info < (3, 6):
    sys.exit("this is Python %d.%d; the probe needs 3.6 or later" % sys.version_info[:2])
path = [entry for entry in sys.path if entry]
request = {request}
request["home"] = b"" if path == sys.path else b"yes"
sys.path[:] = path
import os
sys.path.sort(key=lambda entry: not entry.startswith(os.path.dirname(os.__file__)))
sys.modules["hvdlaunch"] = type(sys)("hvdlaunch")
package = sys.modules["hvdlaunch.payload"] = type(sys)("hvdlaunch.payload")
for name, text in {payloads}:
    module = sys.modules["hvdlaunch.payload." + name] = type(sys)(name)
    setattr(package, name, module)
    exec(compile(text, name, "exec"), vars(module))
sys.path[:] = path
module.main(request)
"""


def probe(request: ProbeRequest, env: Mapping[str, str]) -> Software:
    """Never raises: what goes wrong is in `error`."""
    try:
        return _probe(request, env, time.monotonic() + request.timeout)
    except Exception as error:
        return Software(error=f"the probe failed: {error!r}")


def _probe(request: ProbeRequest, env: Mapping[str, str], deadline: float) -> Software:
    launchers = Launchers(env, deadline)
    software = _ask_interpreter(request, env, deadline)
    mpi, program = software.mpi, software.program
    if mpi:
        mpi = launchers.complete_for_container(mpi) if request.enter else launchers.complete(mpi)
    path_mpi = launchers.on_path(request.mpirun)
    linked = mpi or software.mpi4py_mpi
    mpirun_conf, prrte = launchers.daemons(
        linked if linked and not (request.enter or request.mpirun) else path_mpi
    )
    # Behind a wrapper, the ranks probably have the MPI that is on PATH.
    conf = software.conf if mpi or request.enter else mpirun_conf | software.conf
    if software.error and not request.enter and (command := _command(request.program)):
        program = msgspec.convert(command_facts(command, env.get("PATH", os.defpath)), ProgramFacts)
    return msgspec.structs.replace(
        software,
        mpi=mpi,
        path_mpi=path_mpi,
        mpi4py_mpi=software.mpi4py_mpi and launchers.complete(software.mpi4py_mpi),
        program=program,
        horovodrun=software.horovodrun or which(["horovodrun"], env.get("PATH", os.defpath)),
        nccl_conf=_public(software.nccl_conf),
        conf={path: _public(settings) for path, settings in conf.items()},
        mpirun_conf={path: _public(settings) for path, settings in mpirun_conf.items()},
        prrte=prrte,
        modules=tuple(filter(None, env.get("LOADEDMODULES", "").split(":"))),
    )


def _public(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in settings.items() if not is_secret(name, value)}


def _ask_interpreter(request: ProbeRequest, env: Mapping[str, str], deadline: float) -> Software:
    name = request.python or request.program.python
    if request.enter:
        python, start = name, [*request.enter, *([name] if name else ["sh", "-c", _FIRST_PYTHON, "sh"])]
    elif python := which(_either_python(name), env.get("PATH", os.defpath)):
        start = [python]
    else:
        reason = "no such executable file" if name and "/" in name else "not found on PATH"
        return Software(error=f"{name or 'python3'}: {reason}")
    answer = ask([*start, *_path_flags(request.program), "-"], env, deadline, _text(request.program))
    _, marker, rest = answer.output.rpartition(MARKER)
    if not marker:
        return Software(python=python, error=answer.failure or "it printed no answer")
    facts = _as_utf8(ast.literal_eval(rest.partition("\n")[0]))
    # What the user named may be a script that sets the real interpreter up, so the ranks need it too.
    if python and os.path.isabs(python):
        facts["python"] = python
    return msgspec.convert(facts, Software)


def _either_python(name: str | None) -> list[str]:
    """Many systems have only python3, which then stands in for a bare `python`."""
    return [name] if name and name != "python" else ["python", "python3"]


def _command(program: Program) -> str:
    return program.argv[0] if program.argv and not program.python else ""


def _text(program: Program) -> str:
    request = {"script": program.script, "module": program.module, "command": _command(program)}
    return _BOOTSTRAP.format(
        request=ascii({name: os.fsencode(value or "") for name, value in request.items()}),
        payloads=ascii([(name, payload_text(name)) for name in _PAYLOADS]),
    )


def _path_flags(program: Program) -> list[str]:
    """Those of the program's interpreter options that change sys.path."""
    flags = []
    words = iter(program.argv[1:] if program.python else ())
    for word in words:
        if not (match := re.fullmatch(r"-([bBdEiIOPqRsSuvx]*)(?:([cmWX])(.*))?", word, re.DOTALL)):
            break
        flags += [f"-{letter}" for letter in match[1] if letter in "EIPsS"]
        if match[2] in ("c", "m"):
            break
        if match[2] and not match[3]:
            next(words, None)
    return flags


def _as_utf8(value: Any) -> Any:
    """Python 3.6 in the C locale spells each byte of a non-ASCII name as a surrogate."""
    if isinstance(value, str):
        return value.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
    if isinstance(value, dict):
        return {_as_utf8(key): _as_utf8(item) for key, item in value.items()}
    return [_as_utf8(item) for item in value] if isinstance(value, list) else value
