"""What becomes of --launcher-arg when another launcher has to start the job."""

from typing import NamedTuple

from hvdlaunch.model.route import Route
from hvdlaunch.model.settings.launch import LaunchSettings
from hvdlaunch.util import shell
from hvdlaunch.util.secrets import redact_words


class Fitted(NamedTuple):
    args: tuple[str, ...]
    variables: dict[str, str]  # what horovodrun would have set for its flags
    remarks: list[str]


def fit_args(settings: LaunchSettings, route: Route) -> Fitted:
    meant_for = {settings.launcher}
    if settings.launcher == "auto":
        meant_for = {"torchrun", "srun" if settings.controller == "gloo" else "mpirun"}
    if not settings.args or route.launcher in meant_for:
        return Fitted(settings.args, {}, [])
    dropped, variables = (
        _of_horovodrun(settings.args) if settings.launcher == "horovodrun" else (settings.args, {})
    )
    shown = shell.join(redact_words(dropped))
    remark = f"warning: dropped {shown}: it is not for {route.launcher}, which starts this job"
    return Fitted((), variables, [remark] if dropped else [])


def _of_horovodrun(args: tuple[str, ...]) -> tuple[tuple[str, ...], dict[str, str]]:
    from hvdlaunch.launchers.lines.horovodrun_options import KNOBS, OFF_SWITCHES
    from hvdlaunch.launchers.lines.horovodrun_settings import read_config, variables
    from hvdlaunch.launchers.lines.split import split_line

    line = split_line(["horovodrun", *args, "python"])
    left = [
        option
        for option in line.options()
        if option.name not in (*KNOBS, *OFF_SWITCHES, "config-file", "tcp")
    ]
    return tuple(word for option in left for word in option.words), variables(line, read_config(line))
