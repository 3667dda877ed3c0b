"""What the files of Open MPI, NCCL and UCX set, under the names of the variables that would override them.

Each function gives path -> settings, with the strongest file first. They follow each library's own
search: ompi_info would take longer than the whole probe.
"""

import os

from hvdlaunch.payload.elf import Elf, Loader
from hvdlaunch.payload.lookup import read

SYSTEM_NCCL_CONF = "/etc/nccl.conf"
OVERRIDE_FILE = "openmpi-mca-params-override.conf"  # the one file that beats variables

_MCA = "OMPI_MCA_"
_SITE_FILE = "openmpi-mca-params.conf"


def for_ranks(loader: Loader) -> "dict[str, dict[str, str]]":
    """`loader` has loaded the program's MPI, if it has one."""
    env = dict(os.environ)
    return {**open_mpi(loader.named("libopen-pal.so"), env), **nccl(env), **ucx(loader, env)}


def nccl(env: "dict[str, str]") -> "dict[str, dict[str, str]]":
    paths = [env.get("NCCL_CONF_FILE") or _home(env) + "/.nccl.conf", SYSTEM_NCCL_CONF]
    return _assignments(paths, "NCCL_")


def ucx(loader: Loader, env: "dict[str, str]") -> "dict[str, dict[str, str]]":
    library = loader.find("libucs.so.0")
    etc = [_prefix(library) + folder for folder in ("/etc/ucx", "/etc")] if library else []
    folders = [os.getcwd(), env.get("UCX_CONFIG_DIR"), _home(env), *etc, "/etc/ucx"]
    return _assignments([folder + "/ucx.conf" for folder in folders if folder], "UCX_")


def open_mpi(runtime: "Elf | None", env: "dict[str, str]") -> "dict[str, dict[str, str]]":
    """`runtime` is the installation's libopen-pal. With none, only the user's files are known."""
    etc = _etc(runtime, env) if runtime else None
    listed = env.get(_MCA + "mca_base_param_files") or env.get(_MCA + "mca_param_files")
    if listed == "none":
        return {}
    usual = [_home(env) + "/.openmpi/mca-params.conf"] + ([f"{etc}/{_SITE_FILE}"] if etc else [])
    paths = ([f"{etc}/{OVERRIDE_FILE}"] if etc else []) + (listed.split(",") if listed else usual)
    return _parameters(paths, _MCA)


def prrte(runtime: "Elf | None", env: "dict[str, str]") -> "dict[str, dict[str, str]]":
    """Those of Open MPI 5's daemons. `runtime` is libprrte."""
    folders = [env.get("PRTE_SYSCONFDIR", "")]
    if runtime:
        folders += [*_built_in_etc(runtime), _prefix(runtime) + "/etc"]
    site = [folder + "/prte-mca-params.conf" for folder in folders if folder]
    first = [path for path in site if os.path.exists(path)][:1]
    return _parameters([_home(env) + "/.prte/mca-params.conf", *first], "PRTE_MCA_")


def tune_files(env: "dict[str, str]") -> "dict[str, dict[str, str]]":
    """What mpirun's --tune and -am name. They beat the parameter files."""
    names = ",".join(env.get(f"{_MCA}mca_base_{kind}_file_prefix", "") for kind in ("envar", "param"))
    search = ":".join(env.get(f"{_MCA}mca_base_param_file_path{end}", "") for end in ("_force", ""))
    folders = [*filter(None, search.split(":")), ""]
    paths = [
        os.path.join(folder, name)
        for name in names.replace(":", ",").split(",")
        if name
        for folder in folders
    ]
    return _parameters(paths, _MCA)


def parameters(text: str, prefix: str) -> "dict[str, str]":
    """Any of Open MPI's files may hold `name = value` lines and `--mca name value` options."""
    found = {}
    in_comment = False
    for line in text.split("\n"):
        if in_comment or line.lstrip().startswith("/*"):
            in_comment, line = "*/" not in line, line.partition("*/")[2]
        words = line.split()
        if words and words[0].startswith("-"):
            for flag, name, value in zip(words, words[1:], words[2:]):
                if flag in ("-mca", "--mca"):
                    found[prefix + name] = value.strip("'\"")
            continue
        name, equals, value = line.partition("=")
        if equals and name.strip().replace("_", "").isalnum():
            found[prefix + name.strip()] = value.strip()
    return found


def _parameters(paths: "list[str]", prefix: str) -> "dict[str, dict[str, str]]":
    found = {path: parameters(read(path), prefix) for path in paths}
    return {path: settings for path, settings in found.items() if settings}


def _assignments(paths: "list[str]", prefix: str) -> "dict[str, dict[str, str]]":
    found: "dict[str, dict[str, str]]" = {}
    for path in paths:
        for line in read(path).splitlines():
            name, equals, value = line.partition("=")
            if equals and name.startswith(prefix):
                found.setdefault(path, {}).setdefault(name.strip(), value.strip())
    return found


def _etc(runtime: Elf, env: "dict[str, str]") -> str:
    if env.get("OPAL_SYSCONFDIR"):
        return env["OPAL_SYSCONFDIR"]
    folders = [*_built_in_etc(runtime), (env.get("OPAL_PREFIX") or _prefix(runtime)) + "/etc"]
    return next((folder for folder in folders if os.path.exists(f"{folder}/{_SITE_FILE}")), folders[-1])


def _built_in_etc(library: Elf) -> "list[str]":
    """Distributions configure a folder outside the prefix, such as /etc/openmpi."""
    constants = library.section(".rodata")
    found = []
    at = constants.find(b"/etc")
    while at >= 0:
        start, end = constants.rfind(b"\0", 0, at) + 1, constants.find(b"\0", at)
        if constants[start : start + 1] == b"/":
            found.append(os.fsdecode(constants[start:end]))
        at = constants.find(b"/etc", at + 1)
    return found


def _prefix(library: Elf) -> str:
    return os.path.dirname(os.path.dirname(os.path.realpath(library.path)))


def _home(env: "dict[str, str]") -> str:
    return env.get("HOME") or os.path.expanduser("~")
