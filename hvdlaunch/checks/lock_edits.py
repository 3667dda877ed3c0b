"""What a user has done to a lock by hand, which locking again must not undo."""

import re
from collections.abc import Iterator

import msgspec
import yaml

from hvdlaunch.checks.lock_drift import matches
from hvdlaunch.checks.lock_file import OUR_COMMENTS, Comments, Place, place_of
from hvdlaunch.config import tree
from hvdlaunch.model.lock import Lock

_TABLES = ("stack", "packages", "site", "communication")
_COMMENTED_OUT = re.compile(r"#+\s*\"?([\w.-]+)\"?:\s+(\"[^\"]*\"|'[^']*'|\S+)\s*(#.*)?")


def comments_in(text: str) -> Comments:
    """Each belongs to the entry on its line, else to the next."""
    places = dict(_places(tree.parse(text, "")))
    found = Comments({}, {})
    waiting: list[str] = []
    code = list(text)
    for token in yaml.scan(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(token, yaml.ScalarToken):  # a # in a value starts no comment
            start, end = token.start_mark.index, token.end_mark.index
            code[start:end] = text[start:end].replace("#", " ")
    for number, (line, bare) in enumerate(zip(text.split("\n"), "".join(code).split("\n"), strict=True), 1):
        comment = line[bare.index("#") :].rstrip() if "#" in bare else ""
        if number in places:
            found.above[places[number]], found.beside[places[number]], waiting = waiting, comment, []
        elif comment and not comment.startswith(OUR_COMMENTS):
            waiting.append(comment)
    found.above[()] = waiting
    return found


def with_edits(new: Lock, old: Lock, comments: Comments) -> Lock:
    """A pattern stays while it matches, and an entry that is commented out stays out."""
    remarks = (_COMMENTED_OUT.fullmatch(text) for texts in comments.above.values() for text in texts)
    floating = {match[1] for match in remarks if match}

    def table(section: str) -> dict[str, str]:
        before, out = getattr(old, section), {place_of(section, name)[1] for name in floating}
        return {
            name: before[name] if matches(before.get(name), value) else value
            for name, value in getattr(new, section).items()
            if name in before or name not in out
        }

    modules = (next((each for each in old.modules if matches(each, name)), name) for name in new.modules)
    tables = {section: table(section) for section in _TABLES}
    return msgspec.structs.replace(new, **tables, modules=tuple(dict.fromkeys(modules)))


def _places(document: tree.Node) -> Iterator[tuple[int, Place]]:
    def line(node: tree.Node) -> int:
        return int(node.place.rpartition(":")[2])

    for key, content in document.value if isinstance(document.value, tuple) else ():
        section = str(key.value).strip().lower()
        if isinstance(content.value, tuple):
            yield from ((line(name), place_of(section, str(name.value))) for name, _ in content.value)
        elif isinstance(content.value, list):
            yield from ((line(item), place_of(section, str(item.value))) for item in content.value)
        yield line(key), (section,)
