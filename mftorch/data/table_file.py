"""A table as people save it, read so that every cell means one thing or is named in an error."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mftorch.data import numerals
from mftorch.data.sheets import find_header, lacking_column, read_cells, trimmed
from mftorch.data.transitions import LARGEST, numbers
from mftorch.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

PARQUET = (".parquet", ".pq")
_SWITCHES = dict.fromkeys(("on", "true", "yes", "open", "active"), 1)
_SWITCHES |= dict.fromkeys(("off", "false", "no", "closed", "inactive"), 0)
_FLAGS = {"true": 1, "yes": 1, "t": 1, "y": 1, "false": 0, "no": 0, "f": 0, "n": 0}
_UNIT_ROWS = 3
_NUMBER_OR_DATE = r"(?:\W*\d[\d\W]*(?:[eE]\W?\d+)?|.*\d+\W\w+\W+\d.*)"


def column_key(name: str) -> str:
    """A column's name without the case, spaces and hyphens that spreadsheets vary."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


class TableFile:
    """The rows of a CSV file (plain or compressed), a workbook, a Parquet file or a DataFrame, without the empty ones.

    The header is the first row that holds all `required` names, as `column_key` spells them; `alias` can rename
    its cells first. The name "" stands for an unnamed first column. `frame` is indexed by the row number that a
    spreadsheet shows, and `unit_rows` has the numbers of the rows of units that were taken from its top. A cell that
    equals one of the `missing` markers has no value; the marker "" stands for an empty cell. `decimal` is "." or
    ",", and is otherwise told from the numbers themselves.
    """

    def __init__(
        self,
        source: "str | PathLike[str] | pd.DataFrame",
        required: Sequence[str],
        missing: Sequence[str | float] | None = None,
        decimal: str | None = None,
        alias: Callable[[str], str] = str,
        sheet: str | None = None,
        genuine: Sequence[float] = (),
    ):
        if decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
        self.required, self.decimal, self.alias, self.separator = list(dict.fromkeys(required)), decimal, alias, ","
        self.missing = [str(marker).strip().lower() for marker in missing or ()]
        self.may_miss, self.genuine = missing is not None, numbers(genuine, "genuine")
        self.path = Path(source) if isinstance(source, str | PathLike) else None
        self.name = str(self.path or "The table")
        with self._reading():
            if self.path is None or self.path.suffix.lower() in PARQUET:
                frame = self._typed(source)
            else:
                header = find_header(self.path, sheet, self.required, self._keys)
                frame, self.separator = read_cells(self.path, header), header.separator
        frame = frame.loc[:, [bool(name) or (place == 0 and "" in required) for place, name in enumerate(frame)]]
        self.names = list(frame.columns)
        if not set(required) <= set(self.names):
            raise InputError(f"{self.name} has no unnamed first column.")
        if repeated := {name for name in self.names if self.names.count(name) > 1}:
            raise InputError(f"{self.name} has more than one column named {sorted(repeated)}.")
        frame = frame[frame.notna().any(axis=1)]
        units = self._count_unit_rows(frame)
        self.unit_rows, self.frame = frame.index[:units].to_numpy(), frame.iloc[units:]
        if self.frame.empty:
            raise InputError(f"{self.name} has a header but no rows.")
        self._mark = cache(partial(numerals.decimal_mark, [x for _, x in self.frame.items() if x.dtype.kind == "O"]))

    def only(self, rows: np.ndarray) -> "TableFile":
        """The table where the (N,) `rows` are true."""
        part = copy(self)
        part.frame = self.frame if rows.all() else self.frame[rows]
        return part

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """(N, len(names)) finite numbers, and NaN in the cells that are declared missing. On is 1 and Off is 0."""
        return np.stack([self._numbers(name, f"a finite number below {LARGEST:g}", _SWITCHES) for name in names], 1)

    def measurements(self, name: str) -> np.ndarray:
        """(N,) the column's numbers, of which none may be a marker of missing values that was not declared."""
        values = self.numbers([name])[:, 0]
        if (suspect := numerals.sentinels(values) & ~np.isin(values, self.genuine)).any():
            found = ", ".join(f"{value:.10g}" for value in np.unique(values[suspect]))
            fix = f"Add missing=[{found}]" if self.may_miss else "Remove such rows"
            advice = f"but it looks like a marker of missing values. {fix}, or give genuine=[{found}] if it is real"
            self.require(~suspect, name, f"a measurement, {advice}")
        return values

    def flags(self, name: str) -> np.ndarray:
        expected = "0, 1, true or false"
        values = self._numbers(name, expected, _FLAGS)
        self.require(np.isin(values, (0, 1)) | np.isnan(values), name, expected)
        return values

    def text(self, name: str) -> "pd.Series":
        """The cells as text, with NA in those that are declared missing."""
        cells, absent = self.frame[name].astype("string[pyarrow]").str.strip(), self.absent(name)
        self.require(cells.notna().to_numpy() | absent, name, "a value")
        return cells.mask(absent)

    def absent(self, name: str) -> np.ndarray:
        """(N,) where a cell is spelled as one of the missing-value markers."""
        cells = self.frame[name]
        found = cells.isna().to_numpy() & ("" in self.missing)
        if cells.dtype.kind == "O" and any(self.missing):
            return found | cells.str.lower().isin(self.missing).to_numpy(bool)
        return found | (cells.isna().to_numpy() & ("nan" in self.missing and cells.dtype.kind == "f"))

    def require(self, valid: np.ndarray, name: str, expected: str, cells: "pd.Series | None" = None) -> None:
        """Name the first cell of the column that is not `valid`. `cells` are shown in place of the column's own."""
        if not valid.all():
            cells = (self.frame[name] if cells is None else cells)[~valid]
            found = "is empty" if cells.isna().iloc[0] else f"holds '{str(cells.iloc[0])[:60]}'"
            raise InputError(f"{self.name}, row {cells.index[0]}, column '{name}' {found}; expected {expected}.")

    def _numbers(self, name: str, expected: str, words: dict[str, int]) -> np.ndarray:
        cells, absent = self.frame[name], self.absent(name)
        if cells.dtype.kind in "iufb":
            values = cells.to_numpy(float, na_value=np.nan)
        else:
            cells = cells.astype("string[pyarrow]").mask(absent)
            values = self._parse(cells, name)
        absent |= np.isin(values, numerals.markers(self.missing))
        # Among other numbers, such as set points, Off need not mean 0.
        unread = np.isnan(values) & ~absent
        if cells.dtype.kind == "O" and unread.any() and np.isin(values[~unread & ~absent], (0, 1)).all():
            values = np.where(unread, cells.str.lower().map(words).to_numpy(float), values)
        expected += ", or a marker listed under missing" * self.may_miss
        if self.may_miss and "" not in self.missing and self.frame[name].isna().any():
            expected += ". List '' there for empty cells, or give carry if they mean no change"
        self.require((np.abs(values) < LARGEST) | absent, name, expected)
        return np.where(absent, np.nan, values)

    def _parse(self, cells: "pd.Series", name: str) -> np.ndarray:
        if self.separator == "," and self.decimal != "," and (values := numerals.plain(cells)) is not None:
            return values
        mark = self.decimal or self._mark()
        if self.decimal is None:
            doubtful = numerals.doubtful(cells, mark, self.separator)
            advice = "Save the numbers without thousands separators, or give decimal='.' or decimal=','"
            self.require(~doubtful, name, f"a number that can be read in one way only. {advice}")
        return numerals.parse(cells, mark or ".")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except InputError:
            raise
        except UnicodeError:
            raise InputError(f"{self.name} is not text in UTF-8, UTF-16 or Windows-1252.") from None
        except (OSError, ValueError, KeyError, TypeError, csv.Error, pa.ArrowException) as error:
            raise InputError(f"Cannot read {self.name}: {str(error)[:300]}") from None

    def _keys(self, cells: Sequence[Any]) -> list[str]:
        return [self.alias(column_key(str(cell))) for cell in cells]

    def _count_unit_rows(self, frame: "pd.DataFrame") -> int:
        """The rows at the top that hold no number or date in a required column, and few in the others."""
        top = frame.head(_UNIT_ROWS).astype("string[pyarrow]")
        data = top.apply(lambda cells: cells.str.fullmatch(_NUMBER_OR_DATE, na=False)).astype(bool)
        return int((~data[self.required].any(axis=1) & (data.mean(axis=1) < 0.25)).cumprod().sum())

    def _typed(self, source: Any) -> "pd.DataFrame":
        import pandas as pd

        frame = source if self.path is None else pd.read_parquet(self.path, use_threads=False)
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"A table must be a file or a pandas DataFrame, not {type(source).__name__}.")
        if "" in self.required and frame.index.names == [None] and not isinstance(frame.index, pd.RangeIndex):
            frame = frame.rename_axis("")
        frame = frame.reset_index(drop=all(name is None or name in frame for name in frame.index.names))
        frame.columns, frame.index = self._keys(frame.columns), frame.index + 1
        if not set(self.required) <= set(frame.columns):
            raise lacking_column(self.name, self.required, list(frame.columns))
        return frame.apply(_as_written)


def _as_written(cells: "pd.Series") -> "pd.Series":
    """A typed column as a CSV file of it would read. There a float32 -999.9 is -999.9, and not -999.9000244."""
    import pandas as pd
    import pyarrow as pa

    if cells.dtype.kind in "OU":
        return trimmed(cells)
    if cells.dtype.kind == "f" and getattr(cells.dtype, "itemsize", 8) < 8:
        shortest = pa.array(cells.to_numpy(np.float32, na_value=np.nan)).cast(pa.string())
        return pd.Series(shortest.cast(pa.float64()).to_numpy(), cells.index)
    return cells
