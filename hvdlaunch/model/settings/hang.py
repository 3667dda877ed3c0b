"""When a job counts as hung."""

from typing import Annotated

from hvdlaunch.model.settings.base import Amount, Section, key


class HangSettings(Section):
    timeout: Annotated[
        Amount | None,
        key("End a job that shows no work, new output or finished collective for this long.", form="seconds"),
    ] = None
    stall: Annotated[
        Amount,
        key(
            "End a job whose ranks wait in a Horovod collective, with no progress for this long. 0: never.",
            form="seconds",
        ),
    ] = 1800
    start: Annotated[
        Amount,
        key(
            "End a job whose ranks wait in hvd.init(), with no progress for this long. 0: never.",
            form="seconds",
        ),
    ] = 600

    @property
    def shortest(self) -> float | None:
        """The first limit that can run out, if any can."""
        return min(filter(None, (self.timeout, self.stall, self.start)), default=None)

    @property
    def period(self) -> float:
        """Seconds between two looks at the ranks."""
        return min(max((self.shortest or 0) / 10, 0.2), 30)
