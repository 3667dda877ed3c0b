"""A job's nodes as the hardware checks see them, each with what the job needs of it."""

from typing import Literal, NamedTuple

from hvdlaunch.checks.grouping import Case
from hvdlaunch.checks.subject import Subject
from hvdlaunch.model.facts import NodeFacts
from hvdlaunch.model.findings import Finding
from hvdlaunch.model.hardware import Gpu, Hardware
from hvdlaunch.model.settings import Settings
from hvdlaunch.planning.rails import job_gpus

# `likely` is a CUDA build that the program may not use; `unknown` is any program that we cannot see into.
GpuNeed = Literal["yes", "likely", "unknown", "no"]

REPORT_IT = "exclude the node, and report this to your site"


class Member(NamedTuple):
    name: str
    hardware: Hardware
    ranks: int
    gpus: tuple[Gpu, ...]
    gpu_need: GpuNeed
    nccl_conf: dict[str, str]

    @property
    def uses_gpus(self) -> bool:
        return bool(self.gpus) and self.gpu_need != "no"

    def case(self, finding: Finding, detail: str, *, fatal: bool = True) -> Case:
        """With `fatal` false a FAIL becomes a WARN: the fault is real, but this job may well get by."""
        if finding.level == "FAIL" and not fatal:
            finding = Finding(finding.check, "WARN", finding.message, finding.remedy, kind=finding.kind)
        return Case(finding, self.name, detail)


def members(subject: Subject) -> list[Member]:
    """Less the nodes whose probe broke, of which `hardware-probe` tells."""
    settings = subject.spec.settings
    ranks = dict(zip(subject.layout.hosts, subject.layout.slots, strict=True))
    return [
        Member(
            node.name,
            node.hardware,
            ranks.get(node.name, 0),
            job_gpus(settings, node.hardware),
            _gpu_need(settings, node),
            node.software.nccl_conf,
        )
        for node in subject.nodes
        if node.hardware.error is None
    ]


def _gpu_need(settings: Settings, node: NodeFacts) -> GpuNeed:
    if settings.node.gpus is not None:
        return "yes" if settings.node.gpus else "no"
    horovod, use = node.software.horovod, node.software.program.horovod
    if horovod is None or use == "no":
        return "unknown"
    if use == "needed":
        return "yes" if horovod.cuda else "no"
    return "likely" if horovod.cuda else "unknown"
