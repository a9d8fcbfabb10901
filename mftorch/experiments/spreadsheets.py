"""CSV files in which users' text stays text."""

import csv
from collections.abc import Iterable
from io import StringIO
from pathlib import Path

from mftorch.experiments.folder import write_text


def as_text(cell: object) -> object:
    """A spreadsheet would run text such as =1+1 as a formula. A leading apostrophe marks it as text."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else cell


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Give numbers as numbers, and None for an empty cell."""
    text = StringIO()
    csv.writer(text).writerows(map(as_text, row) for row in rows)
    write_text(path, text.getvalue())
