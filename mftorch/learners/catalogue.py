"""The built-in parts that a checkpoint may name. Nothing else is ever imported on a file's say."""

from pkgutil import resolve_name
from typing import Any

LEARNERS = {
    "cheap_only": "mftorch.learners.baselines:CheapOnly",
    "fine_tuned": "mftorch.learners.baselines:FineTuned",
    "fqi": "mftorch.learners.fqi:FQI",
    "iwfqi": "mftorch.learners.iwfqi:IWFQI",
    "mc": "mftorch.learners.mc:MC",
    "mcrl": "mftorch.learners.mcrl:MCRL",
    "mfmc": "mftorch.learners.mfmc:MFMC",
    "mfmcrl": "mftorch.learners.mfmcrl:MFMCRL",
    "paper_fqi": "mftorch.learners.paper_fqi:PaperFQI",
    "paper_iwfqi": "mftorch.learners.paper_iwfqi:PaperIWFQI",
    "pooled": "mftorch.learners.baselines:Pooled",
    "rbt": "mftorch.learners.rbt:RBT",
    "sdt": "mftorch.learners.sdt:SDT",
}
Q_FUNCTIONS = {
    "auto": "mftorch.models.network:Auto",
    "network": "mftorch.models.network:Network",
    "table": "mftorch.models.table:Table",
    "trees": "mftorch.models.trees:Trees",
}


def built_in(catalogue: dict[str, str], name: str | None) -> Any:
    """The class listed under `name`, or None."""
    return resolve_name(catalogue[name]) if name in catalogue else None
