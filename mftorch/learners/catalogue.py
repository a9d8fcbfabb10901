"""The built-in parts that a checkpoint may name. Nothing else is ever imported on a file's say."""

from pkgutil import resolve_name
from typing import Any

LEARNERS = {
    "fqi": "mftorch.learners.fqi:FQI",
    "iwfqi": "mftorch.learners.iwfqi:IWFQI",
    "mc": "mftorch.learners.mc:MC",
    "mfmc": "mftorch.learners.mfmc:MFMC",
}
Q_FUNCTIONS = {
    "network": "mftorch.models.network:Network",
}


def built_in(catalogue: dict[str, str], name: str | None) -> Any:
    """The class listed under `name`, or None."""
    return resolve_name(catalogue[name]) if name in catalogue else None
