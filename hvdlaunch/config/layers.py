"""Merging the layers into one set of settings."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hvdlaunch.config.overrides import override_layer
from hvdlaunch.config.secret_arguments import move_to_env
from hvdlaunch.config.sources import Layer, Level, config_layers, profile_layers
from hvdlaunch.config.typed import KeyPath, Reader
from hvdlaunch.model.override import Override as Override
from hvdlaunch.model.settings import Settings
from hvdlaunch.model.spec import SPEC_VERSION, JobSpec
from hvdlaunch.util.errors import InputError

_ABOUT_THE_FILE = ("version", "extends", "profile", "partitions")
_APPENDED = (("modules",), ("setup",))
_KEEP_NULLS = (("slurm", "directives"), ("env",))  # there, null also removes what we would add


class Resolved(NamedTuple):
    profile: str
    settings: Settings
    origins: dict[str, str]  # dotted key -> `file:line` or the option
    explicit: tuple[str, ...]  # the keys that options set
    path: Path | None = None  # the profile's file
    files: tuple[str, ...] = ()  # all that were read but the built-in ones, the weakest first

    def spec(self) -> JobSpec:
        return JobSpec(SPEC_VERSION, self.profile, self.settings, self.explicit)


def resolve(profile: str | None = None, overrides: Iterable[Override] = ()) -> Resolved:
    reader = Reader()
    configs = config_layers(reader)
    options = [override_layer(override, reader) for override in overrides]
    name, place, beside = (profile, "--profile", Path()) if profile else _default_profile(configs, options)
    try:
        chain = profile_layers(name, place, beside, reader)
    except InputError as error:
        if not reader.mistakes:
            raise
        reader.mistakes.append("; ".join(filter(None, (error.message, error.fix))))
        chain = []
    reader.raise_mistakes()

    merged: dict[str, Any] = {}
    origins: dict[str, str] = {}
    # The sort is stable, so a profile beats the config.yaml beside it.
    layers = sorted([*configs, *chain, *options], key=lambda layer: layer.level)
    for layer in layers:
        _merge(merged, {k: v for k, v in layer.data.items() if k not in _ABOUT_THE_FILE}, layer, (), origins)
    move_to_env(merged, origins)
    by_options = {place for layer in options for place in layer.places.values()}
    explicit = tuple(key for key, origin in origins.items() if origin in by_options)
    files = tuple(str(layer.path) for layer in layers if layer.path and layer.level is not Level.BUILT_IN)
    return Resolved(name, msgspec.convert(merged, Settings), origins, explicit, chain[-1].path, files)


def overridden(spec: JobSpec, overrides: Iterable[Override]) -> JobSpec:
    """A job's settings with more options on top."""
    reader = Reader()
    layers = [override_layer(override, reader) for override in overrides]
    reader.raise_mistakes()
    merged = msgspec.json.decode(msgspec.json.encode(spec.settings))
    origins: dict[str, str] = {}
    for layer in layers:
        _merge(merged, layer.data, layer, (), origins)
    move_to_env(merged, origins)
    explicit = tuple(dict.fromkeys([*spec.explicit, *origins]))
    return msgspec.structs.replace(spec, settings=msgspec.convert(merged, Settings), explicit=explicit)


def _default_profile(configs: list[Layer], options: list[Layer]) -> tuple[str, str, Path]:
    """Its name, where that was written, and the folder that a path starts from."""
    if name := os.environ.get("HVDLAUNCH_PROFILE", "").strip():
        return name, "HVDLAUNCH_PROFILE", Path()
    partition = os.environ.get("SLURM_JOB_PARTITION")
    for layer in (*configs, *options):
        partition = (layer.data.get("slurm") or {}).get("partition") or partition
    for layer in reversed(configs):
        folder = layer.path.parent if layer.path else Path()
        if partition and (name := (layer.data.get("partitions") or {}).get(partition, "")):
            return name, layer.places[("partitions", partition)], folder
        for key in ("profile", "extends"):
            if layer.data.get(key):
                return layer.data[key], layer.places[(key,)], folder
    return "auto", "the default", Path()


def _merge(
    into: dict[str, Any], data: dict[str, Any], layer: Layer, path: KeyPath, origins: dict[str, str]
) -> None:
    for name, value in data.items():
        here = (*path, name)
        key, place = ".".join(here), layer.places[here]
        if isinstance(value, dict):
            _merge(into.setdefault(name, {}), value, layer, here, origins)
        elif value is None and path not in _KEEP_NULLS:
            into.pop(name, None)
            for gone in [each for each in origins if each == key or each.startswith(f"{key}.")]:
                del origins[gone]
        elif here in _APPENDED and name in into:
            into[name] = [*into[name], *value]
            origins[key] = f"{origins[key]}, {place}" if key in origins else place
        else:
            into[name], origins[key] = value, place
