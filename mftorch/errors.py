"""The errors and warnings that mftorch raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class MftorchError(Exception):
    """A fault whose message tells the user the cause. The command line shows it without a traceback."""


class InputError(MftorchError, ValueError):
    """An option, environment, file or array that cannot be used."""


class NumericalError(MftorchError, ArithmeticError):
    """A model could not be fitted. The learner keeps its samples and its previous policy."""


class MftorchWarning(UserWarning):
    """Something that the user should know, and that does not stop the run."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them."""
    known = sorted(choices)
    close = get_close_matches(word, known, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(known)}."
