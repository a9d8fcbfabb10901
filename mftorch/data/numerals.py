"""Numbers written with a decimal point or a decimal comma, with or without thousands separators."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_SIGN = "[-+\u2212]?"
_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
_SPACES = " '\u00a0\u202f\u2019"
_NINES = [float("9" * count + tail) for count in range(2, 10) for tail in ("", ".9", ".99", ".999")]
# What loggers and agencies write for no reading. A plain 99 is too often a real percentage.
_SENTINELS = [*(-n for n in _NINES), *(n for n in _NINES if n > 100), -999.25, -6999, -7999, 7999, -8888]
_SENTINELS += [-(2**15), 1 - 2**15, 2**15 - 1, 2**16 - 1, -(2**31), 2**31 - 1, 2**32 - 1]
_OTHER = {".": ",", ",": "."}


def plain(cells: "pd.Series") -> np.ndarray | None:
    """The numbers, if each cell is empty or written as a program would write it."""
    try:
        return cells.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
    except ValueError:
        return None


def parse(cells: "pd.Series", mark: str) -> np.ndarray:
    """The numbers whose decimal mark is `mark`, and NaN for other cells."""
    cells = cells.where(_matches(cells, _number(mark)))
    for character in (_OTHER[mark], *_SPACES):
        cells = cells.str.replace(character, "", regex=False)
    values = plain(cells.str.replace(mark, ".", regex=False).str.replace("\u2212", "-", regex=False))
    assert values is not None
    return values


def decimal_mark(columns: Sequence["pd.Series"]) -> str | None:
    """The mark that most numbers of those with only one reading have, or None if there are no such numbers."""
    votes = dict.fromkeys(_OTHER, 0)
    for cells in columns:
        cells = cells.iloc[:: max(1, len(cells) // 50_000)]
        fits = {mark: _matches(cells, _number(mark)) for mark in _OTHER}
        for mark, other in _OTHER.items():
            votes[mark] += int((fits[mark] & ~fits[other]).sum())
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def doubtful(cells: "pd.Series", mark: str | None, separator: str) -> np.ndarray:
    """(N,) the cells such as 1,234 that could be a thousand times larger or smaller than they are read."""
    if mark is None:
        return _matches(cells, _either("," if separator == "," else ".,"))
    grouped = _matches(cells, _either(_OTHER[mark]))
    if not grouped.any():
        return grouped
    # Among fractions, such a cell may have been typed with the wrong mark, unless its column does group digits.
    fractions = cells.str.contains(mark, regex=False, na=False).to_numpy(bool)
    groups = cells.str.contains(_OTHER[mark], regex=False, na=False).to_numpy(bool)
    return grouped & fractions.any() & ~(groups & ~grouped).any()


def markers(missing: Sequence[str]) -> list[float]:
    """The missing-value markers that are numbers, so that -999 also stands for -999.0."""
    found = []
    for marker in missing:
        with suppress(ValueError):
            found.append(float(marker))
    return found


def sentinels(values: np.ndarray) -> np.ndarray:
    """(N,) the usual markers of missing values, where they lie a factor of two beyond all other values."""
    usual = np.isin(values, _SENTINELS)
    others = values[~usual & ~np.isnan(values)]
    if not len(others):
        return usual & (values < 0)
    low, high = others.min(), others.max()
    return usual & ((values < min(low / 2, low * 2)) | (values > max(high / 2, high * 2)))


def _number(mark: str) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{_OTHER[mark]}{_SPACES}][0-9]{{3}})+)"
    return f"{_SIGN}(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}"


def _either(marks: str) -> str:
    return f"{_SIGN}[1-9][0-9]{{0,2}}[{marks}][0-9]{{3}}"


def _matches(cells: "pd.Series", pattern: str) -> np.ndarray:
    return cells.str.fullmatch(pattern, na=False).to_numpy(bool)
