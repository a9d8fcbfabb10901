"""Fitted Q-iteration (Ernst et al., 2005) on the target's samples alone."""

from mftorch.learners.composed import Composed
from mftorch.settings import FQISettings


class FQI(Composed):
    """IW-FQI without sources, and so its baseline."""

    name = "fqi"
    Settings = FQISettings
    settings: FQISettings
    takes_prior = True
