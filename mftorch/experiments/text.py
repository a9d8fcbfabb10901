"""Results as a person reads them."""

from collections.abc import Mapping


def listing(title: str, lines: Mapping[str, object]) -> str:
    """The title, and under it one named value a line."""
    width = max(map(len, lines), default=0) + 2
    rows = (f"  {name:<{width}}{text}".replace("\n", "\n" + " " * (width + 2)) for name, text in lines.items())
    return "\n".join([title, *rows])
