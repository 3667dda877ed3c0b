"""Where configuration lives."""

import os
from pathlib import Path

from hvdlaunch.util.files import find_upwards


def site_folder() -> Path:
    return Path(os.environ.get("HVDLAUNCH_SITE") or "/etc/hvdlaunch")


def user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "hvdlaunch"


def project_file() -> Path | None:
    return find_upwards("hvdlaunch.yaml")
