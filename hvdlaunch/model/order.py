"""What the supervisor tells the agents about one launch, and how a launch ended."""

from hvdlaunch.model.data import Data
from hvdlaunch.model.route import Route
from hvdlaunch.model.settings import Settings


class Order(Data):
    name: str  # of the launch, and of the socket at which its shims report
    settings: Settings
    route: Route
    hosts: tuple[str, ...]
    interface: str
    argv: tuple[str, ...] = ()  # empty when the program is on the launcher's line
    cpus_per_rank: int | None = None
    rdma: bool = False
    defaults: dict[str, str] = {}  # for ranks that do not have them already
    forced: dict[str, str | None] = {}  # None removes
    kept: tuple[str, ...] = ()  # the user decides these, so no node may pin them
    explicit: tuple[str, ...] = ()  # the profile keys that options set
    label: bool = False  # each line of output gets its rank
    masked: dict[str, str] = {}  # a word on the launcher's line -> the secret argument that it stands for


class Meeting(Data):
    """Where the ranks find each other: on the first node."""

    address: str
    port: int
    token: str = ""


class Work(Data):
    """What a rank and its children have done so far. Only the changes mean anything."""

    alive: bool  # the rank itself
    files: int
    cpu_seconds: float
    waits: bool = False  # in a call of Horovod, which keeps a core busy


class Failure(Data):
    rank: int
    node: str
    status: int
    secondary: bool = False  # it only followed another rank down
    error: str = ""  # the exception's type


class Outcome(Data):
    status: int
    failure: Failure | None = None  # the rank that went first, where that is known
    stopped: str = ""  # why we ended the launch, if we did
    signals: tuple[int, ...] = ()  # those that reached the supervisor
    started: bool = True  # every rank got as far as its program
