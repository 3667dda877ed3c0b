"""What a rule reports."""

from typing import Literal, NamedTuple

Level = Literal["error", "warning"]

# The names are stable: comments and other people's tools refer to them.
RULES: dict[str, Level] = {
    "crlf": "error",
    "bom": "error",
    "no-shebang": "error",
    "broken-continuation": "error",
    "typographic-dash": "error",
    "typographic-quote": "warning",
    "no-break-space": "error",
    "other-scheduler": "warning",
    "late-directive": "warning",
    "ignored-directive": "warning",
    "bad-directive": "error",
    "unexpanded-directive": "warning",
    "missing-srun": "error",
    "repeated-launcher": "error",
    "early-rank": "error",
    "no-rendezvous": "error",
    "np-mismatch": "warning",
    "ranks-vs-gpus": "warning",
    "gpus-per-task": "warning",
    "too-many-threads": "warning",
    "hca-as-interface": "error",
    "interface-as-hca": "error",
    "ib-disabled": "warning",
    "no-interface": "warning",
    "needs-ssh": "warning",
    "misspelt-setting": "warning",
    "setting-value": "warning",
    "not-exported": "warning",
    "openmpi5-flag": "warning",
    "mca-conflict": "error",
    "unknown-rule": "warning",
    "not-checked": "warning",
}


class Problem(NamedTuple):
    line: int
    rule: str
    message: str  # what is wrong, and why it matters
    fix: str
    sure: bool = False  # the job cannot work, wherever it runs and whichever branch it takes
