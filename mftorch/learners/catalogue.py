"""The built-in parts that a checkpoint may name. Nothing else is ever imported on a file's say."""

from pkgutil import resolve_name
from typing import Any

LEARNERS = {
    "cheap_only": "mftorch.learners.baselines:CheapOnly",
    "fine_tuned": "mftorch.learners.baselines:FineTuned",
    "fqi": "mftorch:FQI",
    "iwfqi": "mftorch:IWFQI",
    "mc": "mftorch:MC",
    "mcrl": "mftorch:MCRL",
    "mfmc": "mftorch:MFMC",
    "mfmcrl": "mftorch:MFMCRL",
    "paper_fqi": "mftorch:PaperFQI",
    "paper_iwfqi": "mftorch:PaperIWFQI",
    "pooled": "mftorch.learners.baselines:Pooled",
    "rbt": "mftorch:RBT",
    "sdt": "mftorch:SDT",
}
Q_FUNCTIONS = {
    "auto": "mftorch:Auto",
    "network": "mftorch:Network",
    "table": "mftorch:Table",
    "trees": "mftorch:Trees",
}


def built_in(catalogue: dict[str, str], name: str | None) -> Any:
    """The class listed under `name`, or None."""
    return resolve_name(catalogue[name]) if name in catalogue else None
