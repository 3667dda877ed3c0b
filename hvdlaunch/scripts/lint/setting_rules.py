"""Rules about HOROVOD_* and NCCL_* variables."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from hvdlaunch.launchers.lines.horovodrun_options import KNOBS
from hvdlaunch.scripts.lint.known_variables import KNOWN
from hvdlaunch.scripts.lint.problem import Problem
from hvdlaunch.scripts.lint.script import Script
from hvdlaunch.scripts.text import readable
from hvdlaunch.scripts.variables import NAME

MAX_NAMES = 1000  # whose spelling is checked

_HCA = re.compile(r"(mlx[45]_|hfi1_|bnxt_re|qib|irdma|rocep)\w*(:\d)?")
_IP_INTERFACE = re.compile(r"(ib|eth|bond|hsn|eno|ens)\d+|enp\d\w+")
_SWITCH = re.compile(r"NCCL_\w+_(DISABLE|ENABLE)|HOROVOD_(DISABLE_|ENABLE_|BATCH_D2D|CCL_CACHE)\w*")
_SWITCHES = {f"HOROVOD_{knob.variable}" for knob in KNOBS.values() if knob.kind is bool}
_CHOICES = {
    "NCCL_DEBUG": ("VERSION", "WARN", "INFO", "TRACE", "ABORT", "NONE"),
    "HOROVOD_LOG_LEVEL": ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"),
    "HOROVOD_CONTROLLER": ("MPI", "GLOO"),
    "HOROVOD_CPU_OPERATIONS": ("MPI", "GLOO", "CCL"),
}
# The unit, the range that makes sense in it (besides 0), and an example.
_SCALES = {
    "HOROVOD_FUSION_THRESHOLD": ("bytes", 4097, 2**34, "67108864 for 64 MiB"),
    "HOROVOD_CYCLE_TIME": ("milliseconds", 0.011, 999, "5 for 5 ms"),
    "HOROVOD_STALL_CHECK_TIME_SECONDS": ("seconds", 1, 10**9, "600 for ten minutes"),
    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": ("seconds", 1, 10**9, "1800 for half an hour"),
    "HOROVOD_GLOO_TIMEOUT_SECONDS": ("seconds", 1, 10**9, "1800 for half an hour"),
    "NCCL_BUFFSIZE": ("bytes", 4096, 2**31, "4194304 for 4 MiB"),
    "NCCL_IB_TIMEOUT": ("powers of two of 4.096 microseconds", 1, 31, "22 for 17 seconds"),
}


def confused_devices(script: Script) -> Iterator[Problem]:
    for setting in script.settings:
        names = [] if (setting.value or "^").startswith("^") else str(setting.value).lstrip("=").split(",")
        is_ip = setting.name.endswith(("SOCKET_IFNAME", "tcp_if_include", "GLOO_IFACE"))
        if is_ip and names and all(map(_HCA.fullmatch, names)):
            message = f"{names[0]} is an RDMA device, and {setting.name} takes IP interfaces: none will match"
            fix = "name an interface from `ip address`, such as ib0, and put RDMA devices in NCCL_IB_HCA"
            yield Problem(setting.line, "hca-as-interface", readable(message), fix)
        if setting.name == "NCCL_IB_HCA" and names and all(map(_IP_INTERFACE.fullmatch, names)):
            message = (
                f"{names[0]} is an IP interface, and NCCL_IB_HCA takes RDMA devices: NCCL falls back to TCP"
            )
            fix = "name a device from /sys/class/infiniband, such as mlx5_0"
            yield Problem(setting.line, "interface-as-hca", readable(message), fix)


def ib_disabled(script: Script) -> Iterator[Problem]:
    if script.fabric not in ("infiniband", "roce") or script.allocation.nodes == 1:
        return
    off = (("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "socket"))
    culprits = [
        (s.line, f"{s.name}={s.value}") for s in script.settings if (s.name, str(s.value).lower()) in off
    ]
    culprits += [(step.number, "--tcp") for step in script.steps if step.line.has("tcp")]
    for line, culprit in culprits:
        message = (
            f"{culprit} makes NCCL use TCP, far slower than RDMA on the profile's {script.fabric} fabric"
        )
        yield Problem(line, "ib-disabled", message, "remove it; if RDMA fails, `hvdlaunch check` says why")


def misspelt_setting(script: Script) -> Iterator[Problem]:
    read = set(NAME.findall(script.live_text))
    names = dict.fromkeys(each.name for each in script.settings if each.exported and each.name not in read)
    guesses = {name: _meant(name[:80]) for name in islice(names, MAX_NAMES)}
    for setting in script.settings:
        if setting.exported and (guess := guesses.get(setting.name)):
            message = f"nothing reads {setting.name}, so it has no effect"
            yield Problem(setting.line, "misspelt-setting", message, f"did you mean {guess}?")


def _meant(name: str) -> str | None:
    """Plugins and scripts have variables of their own, so only a near miss counts."""
    first, _, rest = name.upper().partition("_")
    families = difflib.get_close_matches(first, KNOWN, n=1, cutoff=0.75)
    if not families or first in ("RCCL", "HCCL", "CCL", "ACCL", "BCCL", "MSCCL"):
        return None
    known = KNOWN[families[0]]
    matches = difflib.get_close_matches(rest, known, n=1, cutoff=0.86 if first in KNOWN else 1)
    meant = f"{families[0]}_{matches[0]}" if matches else name
    return meant if meant != name else None


def setting_value(script: Script) -> Iterator[Problem]:
    for setting in script.settings:
        if setting.value and (wrong := _wrong_value(setting.name, setting.value.strip())):
            message = readable(f"{setting.name}={setting.value}: {wrong[0]}")
            yield Problem(setting.line, "setting-value", message, wrong[1])


def _wrong_value(name: str, value: str) -> tuple[str, str] | None:
    if (name in _SWITCHES or _SWITCH.fullmatch(name)) and value.lower() in ("true", "yes", "on"):
        return "the value is read as a number, so this does not turn it on", "write 1"
    if name in _CHOICES and value.upper() not in _CHOICES[name]:
        return (
            "this is not one of its values, so it does not do what it says",
            f"choose from {', '.join(_CHOICES[name])}",
        )
    if name in _SCALES:
        unit, low, high, example = _SCALES[name]
        number = float(value) if re.fullmatch(r"[0-9]{1,30}(\.[0-9]*)?|\.[0-9]+", value) else None
        if number is None:
            return (
                f"the value is a plain number ({unit}), and nothing after the digits is read",
                f"write {example}",
            )
        if number and not low <= number <= high:
            return (
                f"the value is in {unit}, so this is far too {'small' if number < low else 'large'}",
                f"write {example}",
            )
    return None


def not_exported(script: Script) -> Iterator[Problem]:
    if re.search(r"set +(-\w*a|-o +allexport)", script.live_text):
        return
    mentions = Counter(match[0] for match in re.finditer(r"\b(NCCL|HOROVOD)_\w+", script.live_text))
    for setting in script.settings:
        family, _, rest = setting.name.partition("_")
        if setting.exported or rest not in KNOWN.get(family, ()):
            continue
        if mentions[setting.name] == 1:
            message = f"{setting.name} is set but not exported, so the ranks never see it"
            yield Problem(setting.line, "not-exported", message, "put `export` before it")


RULES = (confused_devices, ib_disabled, misspelt_setting, setting_value, not_exported)
