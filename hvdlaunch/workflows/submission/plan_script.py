"""`hvdlaunch submit job.sbatch`: the Plan for a wrapped copy. The file itself is left alone."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from hvdlaunch.launchers.lines.carriers import exported_functions
from hvdlaunch.model.plan import Directive, Plan
from hvdlaunch.model.spec import JobSpec
from hvdlaunch.planning.directives import directive_line, explicit_arguments
from hvdlaunch.planning.job_script import without_secrets
from hvdlaunch.planning.shape import check_scale
from hvdlaunch.scripts.directives import Directive as ScriptDirective
from hvdlaunch.scripts.directives import Directives, read_directives, whole_number
from hvdlaunch.scripts.lint.script import Script
from hvdlaunch.scripts.prefix import earlier_options, pinned_preamble
from hvdlaunch.scripts.schedulers import other_scheduler, translated_directives
from hvdlaunch.scripts.source import Source, interpreter
from hvdlaunch.scripts.wrapping import examine, wrap
from hvdlaunch.util.errors import InputError
from hvdlaunch.util.shell import quote
from hvdlaunch.workflows.submission.script_directives import added_directives, in_words
from hvdlaunch.workflows.submission.script_findings import judged
from hvdlaunch.workflows.wrap import report

MAX_PLAN_BYTES = 100_000  # the kernel allows one variable 128 KiB

_ASKS_SLURM = re.compile(r"(?i:scontrol)\S{0,3}\s.{0,40}\bjob|squeue\s.{0,200}%o")


def script_profile(path: Path, given: str | None) -> str | None:
    """As its prefixes spell it, since they take the job's settings only if those are of their profile."""
    options = earlier_options(Source.read_mended(path)[0].chars) if os.path.isfile(path) else []
    own = next((word.partition("=")[2] for word in options if word.startswith("--profile=")), None)
    if own and given and own.lower() not in (given.lower(), os.path.abspath(given).lower()):
        raise InputError(
            f"{path} was wrapped with --profile {own}, and cannot be submitted with {given}",
            f"drop --profile, or: hvdlaunch wrap --in-place --profile {quote(given)} {quote(str(path))}",
        )
    return own or given


def plan_script(
    path: Path, args: Sequence[str], spec: JobSpec, more_directives: Iterable[Directive] = ()
) -> Plan:
    source, mends = Source.read_mended(path)
    own = _own_directives(source)
    added = added_directives(spec, own, path.name, more_directives)
    spec, secrets = without_secrets(spec)
    found = examine(source, exported_functions(os.environ))
    # The job is judged as it will be queued, with what options and the profile add.
    queued = [*own.found, *(ScriptDirective(each.name, each.value or "", 1) for each in added)]
    script = Script(source, spec.settings.network.fabric, found, replace(own, found=queued))
    findings = judged(script, refuses=spec.settings.check.mode == "fail")
    own_path = os.path.join(os.getcwd(), path) if _asks_for_own_path(script) else None
    preamble = pinned_preamble(_as_variable(spec), own_path, is_bash=interpreter(source.chars) == "bash")
    wrapping = wrap(source, preamble, renew=True, found=found)
    remarks = [*report(wrapping), *findings]
    if not wrapping.launches and not any(miss.reason == "function" for miss in found.misses):
        problem = "\n".join([f"{path} was not submitted: it has no launch that can be pinned", *remarks])
        raise InputError(problem, "or queue it as it is with sbatch")
    if not own.found and wrapping.launches and all(launch.job for launch in wrapping.launches):
        problem = f"{path} is not a job: it submits the one at line {wrapping.launches[0].line}"
        raise InputError(problem, f"`hvdlaunch wrap --in-place {path}`, then run it as you did")
    # Options go on sbatch's command line, which beats the script's lines. The profile only fills gaps.
    arguments = explicit_arguments(spec, added)
    filled = [directive_line(each) for each in added if each.argument not in arguments]
    first, _, rest = os.fsdecode(wrapping.after.data).partition("\n")
    theirs = [Directive(each.name, _decoded(each.value) or None) for each in own.found]
    directives = {each.name: each for each in (*theirs, *added)}
    nodes = whole_number(directives["nodes"].value) if "nodes" in directives else None
    remarks += [f"{path}: in the copy that is submitted, {' and '.join(mends)}"] * bool(mends)
    return Plan(
        "script",
        spec,
        (str(path), *args),
        "\n".join([first, *filled, rest]),
        in_words(directives),
        directives=tuple(directives.values()),
        sbatch_args=arguments,
        script_args=tuple(args),
        remarks=(*remarks, *check_scale(spec, nodes or 1)),
        secrets=secrets,
    )


def _own_directives(source: Source) -> Directives:
    own = read_directives(source.chars)
    if foreign := other_scheduler(source.chars):
        own.found += translated_directives(source.chars, foreign.scheduler)  # sbatch reads them last
    return own


def _asks_for_own_path(script: Script) -> bool:
    """Whether it, or a script that it names, may look for the job's Command."""
    names = [name for _, name in script.survey.scripts]
    names += [word for step in script.steps for word in step.line.program[:3] if word.endswith(".sh")]
    others = filter(None, map(script.files.read, dict.fromkeys(names)))
    texts = (script.live_text, *(found.texts[0].text.chars for _, found in others))
    return any(_ASKS_SLURM.search(text) for text in texts)


def _decoded(chars: str) -> str:
    return os.fsdecode(chars.encode("latin-1"))


def _as_variable(spec: JobSpec) -> str:
    text = json.dumps(msgspec.to_builtins(spec), separators=(",", ":"))
    if len(text) > MAX_PLAN_BYTES:
        problem = (
            f"the settings and the lock take {len(text):,} bytes, and a job script carries {MAX_PLAN_BYTES:,}"
        )
        raise InputError(problem, "shorten the profile's env, or the lock")
    return text
