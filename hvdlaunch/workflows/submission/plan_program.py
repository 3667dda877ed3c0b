"""Making the Plan for a program, with what the login node can see."""

import os
import shutil
from collections.abc import Iterable, Sequence

import msgspec

from hvdlaunch.launchers.lines.carriers import command_start, is_line
from hvdlaunch.launchers.lines.faults import inner_launcher, started_too_often
from hvdlaunch.model.plan import Directive, Plan
from hvdlaunch.model.program import Program
from hvdlaunch.model.spec import JobSpec
from hvdlaunch.planning.environment import needs_shell
from hvdlaunch.planning.job_script import plan_program
from hvdlaunch.planning.program import describe
from hvdlaunch.util import own_install
from hvdlaunch.util.errors import InputError, nearest
from hvdlaunch.workflows.submission.cluster import node_shape
from hvdlaunch.workflows.submission.plan_line import fit_to_line, judged


def make_plan(
    spec: JobSpec, command: Sequence[str], *, plain: bool = False, more_directives: Iterable[Directive] = ()
) -> Plan:
    program = describe(command, spec.settings.python)
    carriers: Sequence[str] = ()
    if is_line(program.argv):
        start = 0 if plain else command_start(program.argv)
        # They go before `run`, whose settings can be read only once.
        carriers, command = program.argv[:start], program.argv[start:]
        spec, remarks = fit_to_line(spec, program.argv)
    else:
        remarks = check_program(spec, program)
    container = None
    if spec.settings.container.image:
        from hvdlaunch.planning.container_draft import likely_container
        from hvdlaunch.workflows.launch.container import wish_for

        container = likely_container(wish_for(spec, program, True, os.environ), spec.settings)
    plan = plan_program(
        spec,
        command,
        node=node_shape(spec.settings),
        user_env=os.environ,
        hvdlaunch=None if plain else [*carriers, *own_install.command()],
        more_directives=more_directives,
        container=container,
    )
    if plan.shape and (inner := inner_launcher(command)) and not is_line(program.argv):
        remarks += judged(started_too_often(inner, plan.shape.ranks, plan.shape.ranks_per_node), spec)
    return msgspec.structs.replace(plan, command=(*carriers, *command), remarks=(*remarks, *plan.remarks))


def check_program(spec: JobSpec, program: Program) -> list[str]:
    """Refuses a program that is plainly missing. Returns warnings where the job's set-up may yet bring it."""
    settings = spec.settings
    if not program.argv or program.argv[1:] == ("-m",):
        raise InputError("no program was given", "name one, as in: hvdlaunch submit train.py")
    name = program.script or program.argv[0]
    is_path = program.script is not None or "/" in name
    if settings.container.image:
        from hvdlaunch.workflows.launch.container import check_before_queueing

        return check_before_queueing(spec, program, os.environ)
    if settings.node_setup or (program.python and not program.script):
        return []
    if not is_path and (shutil.which(name) or (needs_shell(spec) and not os.path.exists(name))):
        return []
    if not is_path and os.path.isfile(name):
        problem, fix = f"{name} is not on PATH", f"write ./{name}"
    elif not is_path:
        problem, fix = f"there is no command {name} on PATH", "check the name, or --load what provides it"
    elif not os.path.exists(name):
        problem, fix = f"there is no file {name}", _similar_file(name) or "check the path"
    elif program.script and not os.access(name, os.R_OK):
        problem, fix = f"{name} cannot be read", f"chmod u+r {name}"
    elif not program.script and not (os.path.isfile(name) and os.access(name, os.X_OK)):
        problem, fix = (
            f"{name} is not an executable file",
            f"chmod +x {name}, or put its interpreter before it",
        )
    else:
        return []
    changes_folder = any("cd " in line or "pushd " in line for line in settings.setup) and not os.path.isabs(
        name
    )
    if changes_folder or (settings.check.mode != "fail" and (os.path.isabs(name) or not is_path)):
        return [f"warning: {problem} on this machine"]
    if os.path.isabs(name) or not is_path:
        fix += "; if only the compute nodes have it, add --check warn"
    raise InputError(problem, fix)


def _similar_file(name: str) -> str | None:
    folder, base = os.path.split(name)
    try:
        guess = nearest(base, os.listdir(folder or ".")[:2000])
    except OSError:
        return None
    return guess and f"did you mean {os.path.join(folder, guess)}?"
