"""What happens when a job runs out of time or loses a node."""

from typing import Annotated, Literal

from hvdlaunch.model.settings.base import Amount, Natural, Section, key


class RecoverySettings(Section):
    retries: Annotated[Natural, key("How often the job may be requeued.")] = 0
    warning: Annotated[
        Amount,
        key(
            "How long before the time limit the ranks get SIGUSR1. Unless an option sets it, "
            "at most a quarter of the limit.",
            form="seconds",
        ),
    ] = 300
    zero_after_warning: Annotated[
        Literal["requeue", "done"],
        key("What status 0 means from a program that has handled the warning: saved, or finished."),
    ] = "requeue"
    controller_timeout: Annotated[
        Amount,
        key("How long a launch or a requeue waits for a Slurm controller that is down.", form="seconds"),
    ] = 3600
    count_preemptions: Annotated[bool, key("Whether a preemption uses up one of the retries.")] = True
