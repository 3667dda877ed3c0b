"""Secrets among the arguments for a launcher, a container or sbatch. They become entries of `env`."""

import re
from collections.abc import Sequence
from typing import Any

from hvdlaunch.util.secrets import from_export, secret_assignments

_SETS_VARIABLES = ("-x", "-e", "--env", "--export")  # NAME=VALUE, or a list of those
_HYDRAS = ("-genv", "-env")  # the same, or NAME VALUE


def move_to_env(settings: dict[str, Any], origins: dict[str, str]) -> None:
    """There they reach the ranks without being on any command line."""
    moved: dict[str, dict[str, str]] = {}
    for section in ("launch", "container"):
        if args := settings.get(section, {}).get("args"):
            settings[section]["args"], moved[f"{section}.args"] = _from_arguments(args)
    directives = settings.get("slurm", {}).get("directives", {})
    if directives.get("export"):
        directives["export"], moved["slurm.directives.export"] = from_export(directives["export"])
    for key, secrets in moved.items():
        for name, value in secrets.items():
            settings.setdefault("env", {})[name] = value
            origins[f"env.{name}"] = origins.get(key, key)


def _from_arguments(args: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    left, kept = list(args), []
    secrets: dict[str, str] = {}
    while left:
        flag, equals, text = left[0].partition("=")
        size = 1 if equals else 2
        if flag not in (*_SETS_VARIABLES, *_HYDRAS) or len(left) < size:
            kept.append(left.pop(0))
            continue
        text = text if equals else left[1]
        if flag in _HYDRAS and "=" not in text and len(left) > size:
            text, size = f"{text}={left[size]}", size + 1
        if flag == "--export":
            rest, found = from_export(text)
        else:
            items = re.split(r",(?=\w+=)", text) if flag == "--env" else [text]
            found = secret_assignments(items)
            rest = ",".join(item for item in items if item.partition("=")[0] not in found)
        kept += [f"{flag}={rest}"] * bool(rest) if found else left[:size]
        secrets |= found
        del left[:size]
    return kept, secrets
