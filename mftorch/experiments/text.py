"""Results as a person reads them."""

from collections.abc import Mapping

from mftorch.estimators.intervals import Interval


def listing(title: str, lines: Mapping[str, object]) -> str:
    """The title, and under it one named value a line."""
    width = max(map(len, lines), default=0) + 2
    rows = (f"  {name:<{width}}{text}".replace("\n", "\n" + " " * (width + 2)) for name, text in lines.items())
    return "\n".join([title, *rows])


def correlation_text(interval: tuple[float, float, float]) -> str:
    """An interval from -1 to 1 holds no information, and its estimate is no measurement."""
    return (
        "not measured: the episodes are too few, or their scores do not vary"
        if tuple(interval[1:]) == (-1, 1)
        else str(interval)
    )


def relation(lead: Interval) -> str:
    """How the one that has this lead compares with the other."""
    return "better than" if lead.low > 0 else "worse than" if lead.high < 0 else "not told apart from"


def counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'s' * (count != 1)}"
