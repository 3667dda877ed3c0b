"""Secrets that a launcher would put on command lines go to the ranks through the agents instead."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hvdlaunch.launchers.base import Line
from hvdlaunch.model.order import Order
from hvdlaunch.util.secrets import is_secret, redact_words


def carrying_secrets(order: Order, program: Sequence[str], env: Mapping[str, str]) -> Order:
    """A user's own line holds the program's arguments, so each secret one gets a word to stand for it."""
    pairs = enumerate(zip(program, redact_words(program, env), strict=True))
    masked = {f"{order.name}.{n}": word for n, (word, public) in pairs if word != public and not order.argv}
    return replace(order, masked=masked, defaults=_spelled_out(order, env) | order.defaults)


def without_secrets(line: Line, order: Order, program: Sequence[str], env: Mapping[str, str]) -> Line:
    if not any(order.name in word for word in line.commands[0]):  # no shim, which would restore them
        return line
    masks = {word: mask for mask, word in order.masked.items()}
    arguments, commands = tuple(program[1:]), []
    for words in line.commands:
        for start in range(len(words)) if masks else ():
            if words[start : (end := start + len(arguments))] == arguments:
                words = (*words[:start], *(masks.get(word, word) for word in arguments), *words[end:])
        commands.append(words)
    return Line(tuple(commands), line.env | dict.fromkeys(_spelled_out(order, env)))


def _spelled_out(order: Order, env: Mapping[str, str]) -> dict[str, str]:
    """With Gloo, horovodrun writes its whole environment into the line of each sh and ssh."""
    if (order.route.launcher, order.route.controller) != ("horovodrun", "gloo"):
        return {}
    names = (name for name in env if not name.startswith("BASH_FUNC_"))
    return {name: env[name] for name in names if is_secret(name, env[name])}
