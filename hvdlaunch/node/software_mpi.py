"""Finds this host's MPI launchers, and tells which installation each belongs to."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from hvdlaunch.model.settings.launch import Flavour
from hvdlaunch.model.software import Mpi
from hvdlaunch.node.software_child import ask
from hvdlaunch.payload import conf_files, mpi_probe
from hvdlaunch.payload.elf import Elf, Loader, open_elf
from hvdlaunch.payload.lookup import is_executable, which

# Debian gives each MPI's launcher a suffix, and links the plain name to any one of them.
_OPEN_MPI_NAMES = ("mpirun", "mpirun.openmpi", "mpiexec")
_HYDRA_NAMES = ("mpirun", "mpiexec.mpich", "mpiexec.hydra", "mpiexec")
_OPEN_MPI_LIBRARIES = ("libmpi.so.40", "libmpi.so")
_HYDRA_LIBRARIES = ("libmpich.so.12", "libmpi.so.12", "libmpi.so")
_LIBRARY_FOLDERS = ("lib", "lib64", "lib/release", f"lib/{os.uname().machine}-linux-gnu")
_BANNERS: dict[Flavour, str] = {
    "intel": r"Intel\(R\) MPI Library.*?Version (\d[\d.]*)",
    "openmpi": r"(?:Open MPI|OpenRTE|Spectrum MPI)\)? v?(\d[\d.]*)",
    "mpich": r"HYDRA build details:\s+Version:\s+(\S+)",
}


class Launcher(NamedTuple):
    path: str
    flavour: Flavour  # MVAPICH's is MPICH's own
    version: str = ""
    runtime: str | None = None  # the libopen-pal that it loads, which marks an Open MPI installation


class Launchers:
    def __init__(self, env: Mapping[str, str], deadline: float) -> None:
        self._env = env
        self._deadline = deadline
        self._known: dict[str, Launcher | None] = {}

    def on_path(self, name: str | None) -> Mpi | None:
        path = which([name] if name else ["mpirun", "mpiexec"], self._env.get("PATH", os.defpath))
        launcher = self._identify(path) if path else None
        if not launcher:
            return None
        for library in _libraries_beside(launcher):
            loader = self._loader(library)
            loader.load(library)
            mpi = msgspec.convert(mpi_probe.describe(library, loader), Mpi)
            if _same_family(mpi.flavour, launcher.flavour):
                return self._paired(mpi, launcher)
        return self._paired(Mpi(launcher.flavour), launcher)

    def complete(self, mpi: Mpi) -> Mpi:
        """Adds the launcher of the library's own installation."""
        runtime = self._runtime(mpi.library or "")
        folders = [prefix + "/bin" for prefix in mpi_probe.prefixes(mpi.library or "/")]
        for launcher in self._in(folders, mpi.flavour):
            if mpi.flavour != "openmpi" or self._belongs(launcher, mpi, runtime):
                return self._paired(mpi, launcher)
        for launcher in self._in(self._path(), mpi.flavour):  # a split installation, or a site's wrapper
            if self._belongs(launcher, mpi, runtime):
                return self._paired(mpi, launcher)
        return mpi

    def daemons(self, mpi: Mpi | None) -> tuple[dict[str, dict[str, str]], str | None]:
        """What files set for this Open MPI's mpirun, and the version of its PRRTE if it has one."""
        if not mpi or mpi.flavour != "openmpi":
            return {}, None
        env, runtime = dict(self._env), self._runtime(mpi.library or "")
        files = conf_files.open_mpi(open_elf(runtime or ""), env)
        if not runtime or mpi.version.partition(".")[0] in ("", "1", "2", "3", "4"):
            return files, None
        beside = os.path.dirname(runtime)
        prrte = Loader(f"{beside}:{env.get('LD_LIBRARY_PATH', beside)}").find("libprrte.so.3")
        return files | conf_files.prrte(prrte, env), mpi_probe.file_version(prrte) or None

    def _belongs(self, launcher: Launcher, mpi: Mpi, runtime: str | None) -> bool:
        if launcher.runtime:
            return launcher.runtime == runtime
        return mpi.version in ("", self._version(launcher))

    def complete_for_container(self, mpi: Mpi) -> Mpi:
        """The library is the image's, so the best on offer is a launcher of the same kind."""
        launcher = next(self._in(self._path(), mpi.flavour), None)
        return msgspec.structs.replace(mpi, mpirun=_as_installed(launcher.path)) if launcher else mpi

    def _path(self) -> list[str]:
        return list(filter(os.path.isabs, self._env.get("PATH", os.defpath).split(":")))

    def _in(self, folders: list[str], flavour: Flavour) -> Iterator[Launcher]:
        for folder in folders:
            for name in _OPEN_MPI_NAMES if flavour == "openmpi" else _HYDRA_NAMES:
                launcher = self._identify(os.path.join(folder, name))
                if launcher and _same_family(launcher.flavour, flavour):
                    yield launcher

    def _paired(self, mpi: Mpi, launcher: Launcher) -> Mpi:
        return msgspec.structs.replace(
            mpi, mpirun=_as_installed(launcher.path), version=mpi.version or self._version(launcher)
        )

    def _version(self, launcher: Launcher) -> str:
        return launcher.version or (self._by_banner(launcher.path) or launcher).version

    def _identify(self, path: str) -> Launcher | None:
        if path not in self._known:
            self._known[path] = self._look_at(path) if is_executable(path) else None
        return self._known[path]

    def _look_at(self, path: str) -> Launcher | None:
        program = open_elf(os.path.realpath(path))
        if not program:
            return self._by_banner(path)
        loader = self._loader(program)
        if loader.load(program):
            return self._by_banner(path)  # only running it proves that it cannot run
        folders = ":".join([os.path.dirname(program.path), *self._path()])
        # Open MPI 5's mpirun only hands over to a prterun that may be anywhere, so that one is run.
        if (runtime := loader.named("libopen-pal.so")) and loader.named("libopen-rte.so"):
            launcher = Launcher(path, "openmpi", runtime=os.path.realpath(runtime.path))
            return launcher if which(["orted"], folders) else None
        constants = program.section(".rodata")
        if b"HYDRA build details" in constants and b"Intel(R) MPI Library" not in constants:
            return Launcher(path, "mpich") if which(["hydra_pmi_proxy"], folders) else None
        return self._by_banner(path)

    def _by_banner(self, path: str) -> Launcher | None:
        answer = ask([path, "--version"], self._env, self._deadline)
        for flavour, pattern in _BANNERS.items():
            if not answer.failure and (match := re.search(pattern, answer.output)):
                return Launcher(path, flavour, match[1])
        return None

    def _loader(self, program: Elf) -> Loader:
        return Loader(self._env.get("LD_LIBRARY_PATH", ""), program)

    def _runtime(self, path: str) -> str | None:
        library = open_elf(path)
        name = next((name for name in library.needed if "libopen-pal" in name), None) if library else None
        runtime = self._loader(library).find(name, library) if library and name else None
        return os.path.realpath(runtime.path) if runtime else None


def _as_installed(path: str) -> str:
    """Open MPI takes its prefix from the path that it is called by, so /bin or a link misleads it."""
    folder, name = os.path.split(path)
    beside_target = os.path.join(os.path.dirname(os.path.realpath(path)), name)
    if os.path.realpath(beside_target) == os.path.realpath(path):
        return beside_target
    return os.path.join(os.path.realpath(folder), name)


def _same_family(one: Flavour, other: Flavour) -> bool:
    return one == other or {one, other} == {"mpich", "mvapich"}


def _libraries_beside(launcher: Launcher) -> Iterator[Elf]:
    prefix = mpi_probe.prefixes(launcher.path)[0]
    folders = [os.path.dirname(launcher.runtime)] if launcher.runtime else []
    names = _OPEN_MPI_LIBRARIES if launcher.flavour == "openmpi" else _HYDRA_LIBRARIES
    for folder in folders + [os.path.join(prefix, folder) for folder in _LIBRARY_FOLDERS]:
        yield from filter(None, (open_elf(os.path.join(folder, name)) for name in names))
