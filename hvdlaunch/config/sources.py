"""Finding and reading the files that settings come from."""

import contextlib
import enum
import os
from pathlib import Path
from typing import Any, NamedTuple

from hvdlaunch.config import locations, tree, trust
from hvdlaunch.config.typed import KeyPath, Reader
from hvdlaunch.model.settings import PROFILE_VERSION, ConfigFile, ProfileFile
from hvdlaunch.util.errors import InputError, did_you_mean
from hvdlaunch.util.files import data_folder, read_text

MAX_EXTENDS = 16
MAX_FILE_BYTES = 2**20


class Level(enum.IntEnum):
    """Later wins."""

    BUILT_IN = 0
    SITE = 1
    USER = 2
    PROJECT = 3
    PATH = 4
    OPTION = 5


class Layer(NamedTuple):
    level: Level
    data: dict[str, Any]
    places: dict[KeyPath, str]
    path: Path | None = None


class Found(NamedTuple):
    level: Level
    path: Path


def config_layers(reader: Reader) -> list[Layer]:
    files = [
        (Level.SITE, _yaml_file(locations.site_folder() / "config")),
        (Level.USER, _yaml_file(locations.user_folder() / "config")),
        (Level.PROJECT, locations.project_file()),
    ]
    layers = [read_layer(Found(level, path), ConfigFile, reader) for level, path in files if path]
    # You chose the site's folder and any profile that you name, but a project's file is merely found.
    if (project := files[-1][1]) and (owner := trust.other_owner(project)):
        trust.require_accepted(project, owner, trust.commands_in(layers[-1].data, named_profiles()))
    return layers


def accept_project_file(path: Path) -> dict[str, Any]:
    """Returns the settings that it may now use."""
    reader = Reader()
    layer = read_layer(Found(Level.PROJECT, path), ConfigFile, reader)
    reader.raise_mistakes()
    if commands := trust.commands_in(layer.data, named_profiles()):
        trust.accept(path, commands)
    return commands


def site_help() -> str | None:
    """Read apart from the rest, since it is wanted most when something else is broken."""
    path = _yaml_file(locations.site_folder() / "config")
    with contextlib.suppress(InputError):
        site = read_layer(Found(Level.SITE, path), ConfigFile, Reader()).data.get("site") if path else None
        return (site or {}).get("help")
    return None


def named_profiles() -> dict[str, list[Found]]:
    """Each name's files, the one that wins first."""
    folders = {
        Level.USER: locations.user_folder() / "profiles",
        Level.SITE: locations.site_folder() / "profiles",
        Level.BUILT_IN: data_folder("profiles"),
    }
    profiles: dict[str, list[Found]] = {}
    for level, folder in folders.items():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for path in sorted(folder.iterdir()):
                if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith("."):
                    profiles.setdefault(path.stem.lower(), []).append(Found(level, path))
    return profiles


def profile_layers(name: str, place: str, beside: Path, reader: Reader) -> list[Layer]:
    """A profile and those that it extends, the base first."""
    known = named_profiles()
    chain: list[Layer] = []
    while True:
        found = _find(name, place, beside, known, chain)
        chain.append(layer := read_layer(found, ProfileFile, reader))
        if not layer.data.get("extends"):
            break
        name, place, beside = layer.data["extends"], layer.places[("extends",)], found.path.parent
        if len(chain) > MAX_EXTENDS:
            raise InputError(f"{place}: extends: more than the limit of {MAX_EXTENDS} levels", "merge some")
    ordered: list[Layer] = []
    for layer in reversed(chain):  # a profile always beats the one that it extends
        ordered.append(layer._replace(level=max(layer.level, ordered[-1].level)) if ordered else layer)
    return ordered


def _find(name: str, place: str, beside: Path, known: dict[str, list[Found]], chain: list[Layer]) -> Found:
    name = name.strip()
    key = "extends: " if chain else ""
    is_path = "/" in name or name.lower().endswith((".yaml", ".yml"))
    if not is_path and name.lower() in known:
        candidates = known[name.lower()]
    elif os.path.isfile(path := beside / os.path.expanduser(name)):
        candidates = [Found(chain[-1].level if chain else Level.PATH, path)]
    elif is_path:
        raise InputError(f"{place}: {key}there is no file {path}", "check the path")
    else:
        raise InputError(f"{place}: {key}there is no profile {name!r}", did_you_mean(name, known))
    # A site's h100-ndr may extend ours of the same name.
    taken = {layer.path.resolve() for layer in chain if layer.path}
    for candidate in candidates:
        if candidate.path.resolve() not in taken:
            return candidate
    circle = " -> ".join([*(layer.path.name for layer in chain if layer.path), name])
    raise InputError(f"{place}: extends: goes in a circle: {circle}", "extend a built-in profile instead")


def read_layer(found: Found, target: Any, reader: Reader) -> Layer:
    label = f"built-in {found.path.name}" if found.level is Level.BUILT_IN else str(found.path)
    text = read_text(found.path, MAX_FILE_BYTES)
    if target is ProfileFile and not text.strip():  # as a failed `profile detect > FILE` leaves it
        raise InputError(f"{label}: the profile is empty", "write it again")
    data = reader.read(tree.parse(text, label), target) or {}
    if data.get("version") not in (None, PROFILE_VERSION):
        raise InputError(
            f"{reader.places[('version',)]}: version: this hvdlaunch reads format {PROFILE_VERSION}, "
            f"not {data['version']}",
            f"use a newer hvdlaunch, or write version: {PROFILE_VERSION}",
        )
    if "site" in data and found.level is not Level.SITE:
        reader.complain(reader.places[("site",)], ("site",), "only the site's own files may set this")
    _anchor_paths(data, found.path.absolute().parent)
    return Layer(found.level, data, reader.places, found.path)


def _anchor_paths(data: dict[str, Any], folder: Path) -> None:
    """A relative path in a file starts at that file, wherever the command is typed."""
    for name in ("venv", "python", "conda"):
        if data.get(name) and (name == "venv" or "/" in data[name]):
            data[name] = os.path.normpath(folder / os.path.expanduser(data[name]))
    image = (data.get("container") or {}).get("image")
    if image and "://" not in image and (image.startswith(".") or os.path.isfile(folder / image)):
        data["container"]["image"] = os.path.normpath(folder / image)
    if (data.get("site") or {}).get("lock"):
        data["site"]["lock"] = str(folder / data["site"]["lock"])


def _yaml_file(stem: Path) -> Path | None:
    return next(
        (path for suffix in (".yaml", ".yml") if os.path.isfile(path := stem.with_suffix(suffix))), None
    )
