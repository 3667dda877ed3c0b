"""Reading the settings that a job script carries."""

import json
import os
from pathlib import Path

import msgspec

from hvdlaunch.model.spec import GIVEN_PREFIX, SPEC_VERSION, JobSpec
from hvdlaunch.util.errors import LaunchError
from hvdlaunch.util.files import read_bytes


def carried_spec(path: str | None) -> JobSpec | None:
    """From `--plan FILE`, else from HVDLAUNCH_PLAN; None outside a submitted job."""
    if path == "/dev/fd/3":  # a here-document, which the ranks must not inherit
        with open(3, "rb") as file:
            text = file.read()
    elif path:
        text = read_bytes(Path(path))
    elif not (text := os.environb.get(b"HVDLAUNCH_PLAN", b"")):
        return None
    try:
        spec = msgspec.convert(json.loads(text), JobSpec)
    except (ValueError, msgspec.ValidationError) as error:
        raise LaunchError(
            f"the settings in this job script are damaged: {error}", "submit the job again"
        ) from None
    if spec.version > SPEC_VERSION:
        raise LaunchError(
            f"this job script has format {spec.version}, from a newer hvdlaunch", "use that version"
        )
    return spec if spec.prepared else _with_secrets(spec)


def _with_secrets(spec: JobSpec) -> JobSpec:
    names = (key.removeprefix("env.") for key in spec.explicit if key.startswith("env."))
    given = {name: os.environ[GIVEN_PREFIX + name] for name in names if GIVEN_PREFIX + name in os.environ}
    settings = msgspec.structs.replace(spec.settings, env=given | spec.settings.env)
    return msgspec.structs.replace(spec, settings=settings)
