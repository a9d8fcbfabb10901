"""The options of the papers' own learners and Q-functions. Like settings.py, it imports nothing heavy."""

from mftorch.settings import Options

CONFIGS: dict[str, type[Options]] = {}
