"""Here-documents' bodies. The grammar finds where they start, but misjudges their ends."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from hvdlaunch.scripts.text import Text, unquoted

_REST_OF_LINE = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|(?<=\s)#[^\n]*|[^\n])*\n?""", re.DOTALL)
_DELIMITER = re.compile(r"""(?:\\.|"[^"\n]*"|'[^'\n]*'|[^\s;&|<>()])+""")
_IN_BODY = re.compile(r"\\.|`(?:\\.|[^`\\])*`|\$\(", re.DOTALL)
_IN_SUBSTITUTION = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|[()]""", re.DOTALL)


@dataclass(frozen=True)
class Heredoc:
    body: range
    literal: bool  # its delimiter is quoted, so nothing in it is expanded
    strips_tabs: bool

    @classmethod
    def at(cls, chars: str, start: int) -> "Heredoc":
        """`start` is where the delimiter stands, after the << operator."""
        delimiter = _DELIMITER.match(chars, start)
        rest = _REST_OF_LINE.match(chars, delimiter.end()) if delimiter else None
        if delimiter is None or rest is None or not rest[0].endswith("\n"):
            return cls(range(len(chars), len(chars)), literal=True, strips_tabs=False)
        word = re.sub(r"['\"\\]", "", delimiter[0])
        strips_tabs = chars[max(start - 80, 0) : start].rstrip().endswith("<<-")
        indent = r"\t*" * strips_tabs
        end = re.compile(rf"^{indent}{re.escape(word)}(?:$|(?=[)`]))", re.MULTILINE).search(chars, rest.end())
        return cls(range(rest.end(), end.start() if end else len(chars)), word != delimiter[0], strips_tabs)

    def text(self, code: Text) -> Text:
        """What the command reads, with the expansions still in it."""
        text = unquoted(code, self.body, dict(self._substitutions(code.chars)), "" if self.literal else "<<")
        return text.without(r"(?m)^\t+") if self.strips_tabs else text

    def substituted(self, code: Text) -> Iterator[Text]:
        """The code that the script's own shell runs to fill the text in."""
        for start, end in self._substitutions(code.chars):
            inside = range(start + (1 if code.chars[start] == "`" else 2), end - 1)
            yield unquoted(code, inside, {}, "")

    def _substitutions(self, chars: str) -> Iterator[tuple[int, int]]:
        index = self.body.start
        while not self.literal and (match := _IN_BODY.search(chars, index, self.body.stop)):
            index = self._closing(chars, match.end()) if match[0] == "$(" else match.end()
            if not match[0].startswith("\\"):
                yield match.start(), index

    def _closing(self, chars: str, index: int) -> int:
        depth = 1
        for match in _IN_SUBSTITUTION.finditer(chars, index, self.body.stop):
            depth += (match[0] == "(") - (match[0] == ")")
            if not depth:
                return match.end()
        return self.body.stop
