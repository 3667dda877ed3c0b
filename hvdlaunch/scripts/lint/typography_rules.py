"""What a word processor, a PDF or a web page leaves in a line that was copied from it."""

import re
from collections.abc import Iterator, Sequence

from hvdlaunch.launchers.lines.faults import typographic_dash
from hvdlaunch.launchers.lines.names import is_python
from hvdlaunch.launchers.lines.split import split_text
from hvdlaunch.scripts.directives import header_lines
from hvdlaunch.scripts.lint.problem import Problem
from hvdlaunch.scripts.lint.script import Script
from hvdlaunch.scripts.streams import own_argv
from hvdlaunch.scripts.syntax import Word
from hvdlaunch.scripts.text import readable

# A script's characters are its bytes: these are UTF-8's, and where a word starts, Windows-1252's.
_DASH = r"(?:\xe2\x80[\x90-\x95]|\xe2\x88\x92|\xef\xb9[\x98\xa3]|\xef\xbc\x8d|(?<![^\s-])[\x96\x97])"
_QUOTE = r"(?:\xe2\x80[\x98\x99\x9c-\x9e]|[\x91-\x94])"
_KINDS = (
    (
        "typographic-dash",
        re.compile(rf"(?:-?{_DASH}{{1,2}}-?[A-Za-z]|--[A-Za-z][\w-]*{_DASH})", re.ASCII),
        "has a typographic dash, so it is not read as an option",
        "type it again with plain hyphens: one long dash may stand for two",
    ),
    (
        "typographic-quote",
        re.compile(rf"(?:[\w-]+=)?{_QUOTE}", re.ASCII),
        "has a typographic quote, which quotes nothing and becomes part of the value",
        "type it again with \" or '",
    ),
    (
        "no-break-space",
        re.compile(r"""[^'"]*?\xc2\xa0"""),
        "holds a no-break space, which does not separate words",
        "type the space again",
    ),
)


def in_header(script: Script) -> Iterator[Problem]:
    refused = {each.line for each in script.directives.mistakes}
    for number, line in header_lines(script.source.code.chars):
        is_shebang = number == 1 and line.startswith("#!")
        if (is_shebang or line.startswith("#SBATCH")) and not line.isascii():
            code = re.sub(r""""[^"]*"|'[^']*'|#.*""", "", line[1:])
            for word in re.split(r"[ \t]+", "#" + code):
                is_stray = number in refused and bool(re.match(_DASH, word))
                yield from _problems(word, number, sure=is_shebang or is_stray)


def in_commands(script: Script) -> Iterator[Problem]:
    if script.source.code.chars.isascii():
        return
    for launch in (*script.survey.launches, *script.survey.others):
        line = split_text([readable(word.pattern) for word in launch.words])
        fault = typographic_dash(line) if line else None
        for problem in _in_words(launch.words):
            is_fatal = fault and problem.message.startswith(fault.message.partition(" ")[0])
            yield problem._replace(sure=bool(is_fatal) and not launch.conditional)
    launched = {(id(each.code), each.words[-1].start) for each in script.survey.launches}
    for text in script.survey.texts:
        for command in text.commands:
            head = own_argv(command)[0]
            is_ours = is_python(head) or re.match(r"(srun|mpirun|mpiexec|horovodrun|torchrun)\xc2\xa0", head)
            if is_ours and (id(text.text), command.words[-1].start) not in launched:
                yield from _in_words(command.words)
        yield from _in_variables([word for each in text.assignments for word in each.words])


def _in_variables(values: Sequence[Word]) -> Iterator[Problem]:
    """A launch, or its options, kept in a variable."""
    for value in (each for each in values if not each.pattern.isascii()):
        words = value.pattern.split(" ")
        if split_text(words) or words[0].startswith("-") or _KINDS[0][1].match(words[0]):
            line = value.code.line_number(value.start)
            yield from (each for word in words for each in _problems(word, line) if each.rule == _KINDS[0][0])


def _in_words(words: Sequence[Word]) -> Iterator[Problem]:
    """What stands in real quotes is taken as meant."""
    for word in (each for each in words if not each.pattern.isascii()):
        yield from _problems(word.typed, word.code.line_number(word.start))


def _problems(word: str, line: int, sure: bool = False) -> Iterator[Problem]:
    for rule, pattern, message, fix in _KINDS:
        if pattern.match(word):
            yield Problem(line, rule, f"{readable(word[:60])} {message}", fix, sure)


RULES = (in_header, in_commands)
