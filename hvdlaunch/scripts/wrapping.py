"""Putting the prefix before each launch. Every other byte stays."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from hvdlaunch.launchers.lines.names import LAUNCHER_WORD
from hvdlaunch.scripts.directives import end_of_directives, header_size
from hvdlaunch.scripts.launches import Launch, Survey, survey
from hvdlaunch.scripts.limits import MAX_SCRIPT_BYTES
from hvdlaunch.scripts.misses import Miss
from hvdlaunch.scripts.other_files import OtherFiles, survey_with_sourced
from hvdlaunch.scripts.prefix import earlier_options, prefix, unwrapped, without_preambles
from hvdlaunch.scripts.source import Source, foreign_language
from hvdlaunch.scripts.text import Text, as_bytes
from hvdlaunch.util.errors import HvdlaunchError

_OUR_VARIABLE = re.compile(r"\$\{?HVDLAUNCH_RUN")


@dataclass(frozen=True)
class Wrapping:
    before: Source
    after: Source
    survey: Survey  # of `before`

    @property
    def launches(self) -> Sequence[Launch]:
        return self.survey.launches

    @property
    def misses(self) -> Sequence[Miss]:
        return self.survey.misses


def wrap(
    source: Source,
    preamble: str,
    options: Sequence[str] = (),
    *,
    renew: bool = False,
    found: Survey | None = None,
) -> Wrapping:
    """What is wrapped already stays, unless there are new `options`, or `renew` asks for this preamble."""
    found = found or examine(source)
    is_new = any(not (launch.wrapped or launch.feeds_set_up) for launch in found.launches)
    base = unwrapped(source) if options else without_preambles(source)
    if not renew and not (found.launches and (is_new or options or base.chars == source.chars)):
        return Wrapping(source, source, found)
    base, launches = (
        (source, found.launches)
        if base == source
        else (base, survey(base.code, found.outer_functions).launches)
    )
    launches = [launch for launch in launches if not launch.feeds_set_up]
    after = _with_insertions(base, launches, preamble, options or earlier_options(base.chars), renew)
    fix = "put `hvdlaunch run --` before each launcher yourself"
    if len(after.chars) > MAX_SCRIPT_BYTES:
        raise source.code.budget.refusal(
            f"wrapped, it would pass the limit of {MAX_SCRIPT_BYTES // 1024} KiB"
        )
    if unwrapped(after).chars != unwrapped(source).chars:
        raise HvdlaunchError(f"{source.path}: not wrapped, since --undo would not restore it", fix)
    return Wrapping(source, after, found)


def examine(source: Source, exported_functions: Iterable[str] = ()) -> Survey:
    if language := foreign_language(source.code.chars):
        named = (number for number, line in enumerate(source.lines, 1) if _names_launcher(line))
        return Survey(misses=[Miss(number, "language", language) for number in named])
    found = survey_with_sourced(source, exported_functions)
    found.misses = sorted([*found.misses, *_in_other_files(source, found)])
    return found


def _names_launcher(line: str) -> bool:
    return bool(LAUNCHER_WORD.search(line.partition("#")[0])) and "hvdlaunch run" not in line


def _in_other_files(source: Source, found: Survey) -> Iterator[Miss]:
    """Launches in the files that the script sources or runs, where those can be read from here."""
    files = OtherFiles(source.path)
    first_launches = {}
    for name in dict.fromkeys(name for _, name in found.scripts):
        if other := files.read(name):
            bare = (each for each in other[1].launches if not (each.wrapped or each.feeds_set_up))
            if first := next(bare, None):
                first_launches[name] = as_bytes(f"{other[0]}:{first.line}")
    for line, name in dict.fromkeys(found.scripts):
        if name in first_launches:
            yield Miss(line, "file", first_launches[name])


def _with_insertions(
    source: Source, launches: Sequence[Launch], preamble: str, options: Sequence[str], renew: bool
) -> Source:
    prefixes = []
    homes: dict[Text, None] = {source.code: None} if renew else {}
    can_hold = functools.cache(_can_hold_preamble)
    for launch in launches:
        if not launch.wrapped:
            words = prefix(options, computed=launch.computed, nested=launch.nested)
            prefixes.append(launch.code.insertion(launch.start, as_bytes(words)))
        if not launch.wrapped or _OUR_VARIABLE.search(launch.code.chars, launch.start, launch.start + 20):
            homes[launch.job if launch.job and can_hold(launch.job) else source.code] = None
    block = as_bytes(preamble)
    if source.chars.partition("\n")[0].endswith("\r"):  # in a comment, a CR cannot spoil a keyword
        block = re.sub("(?m)^[^#].*", r"\g<0> #", block).replace("\n", "\r\n")
    insertions = [home.insertion(end_of_directives(home.chars), block) for home in homes] + prefixes
    pieces, end = [], 0
    for offset, addition in sorted(insertions, key=lambda insertion: insertion[0]):
        pieces += [source.chars[end:offset], addition]
        end = offset
    return Source(source.path, "".join(pieces) + source.chars[end:])


def _can_hold_preamble(job: Text) -> bool:
    """A line such as $EXTRA among the directives may become one, and a command above would switch it off."""
    return job.chars.startswith("#!") and not job.chars[header_size(job.chars) :].lstrip().startswith(
        ("$", "`")
    )
