"""A table as people save it, read so that every cell means one thing or is named in an error."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from io import TextIOWrapper
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mftorch.data import numerals
from mftorch.data.transitions import LARGEST
from mftorch.errors import InputError, suggestion

if TYPE_CHECKING:
    import pandas as pd

PARQUET = (".parquet", ".pq")
_HEADER_LINES = 100
_FLAGS = {"true": 1, "yes": 1, "t": 1, "y": 1, "false": 0, "no": 0, "f": 0, "n": 0}


def column_key(name: str) -> str:
    """A column's name without the case, spaces and hyphens that spreadsheets vary."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


class TableFile:
    """The rows of a CSV file (plain or compressed), a Parquet file or a DataFrame, without the empty ones.

    The header is the first row that holds all `required` names, as `column_key` spells them; `alias` can rename
    its cells first. `frame` is indexed by the row number that a spreadsheet shows. A cell that equals one of the
    `missing` markers has no value; the marker "" stands for an empty cell. `decimal` is "." or ",", and is
    otherwise told from the numbers themselves.
    """

    def __init__(
        self,
        source: "str | PathLike[str] | pd.DataFrame",
        required: Sequence[str],
        missing: Sequence[str | float] | None = None,
        decimal: str | None = None,
        alias: Callable[[str], str] = str,
    ):
        if decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
        self.required, self.decimal, self.alias, self.separator = required, decimal, alias, ","
        self.missing = [str(marker).strip().lower() for marker in missing or ()]
        self.may_miss = missing is not None
        self.path = Path(source) if isinstance(source, str | PathLike) else None
        self.name = str(self.path or "The table")
        with self._reading():
            if self.path is None or self.path.suffix.lower() in PARQUET:
                self.frame = self._typed(source)
            else:
                self.frame = self._text(self.path)
        self.names = list(self.frame.columns)
        if repeated := {name for name in self.names if self.names.count(name) > 1}:
            raise InputError(f"{self.name} has more than one column named {sorted(repeated)}.")
        self.frame = self.frame[self.frame.notna().any(axis=1)]
        if self.frame.empty:
            raise InputError(f"{self.name} has a header but no rows.")

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """(N, len(names)) finite numbers, and NaN in the cells that are declared missing."""
        return np.stack([self._numbers(name, f"a finite number below {LARGEST:g}") for name in names], 1)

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

    def require(self, valid: np.ndarray, name: str, expected: str) -> None:
        """Name the first cell of the column that is not `valid`."""
        if not valid.all():
            cells = self.frame[name][~valid]
            found = "is empty" if cells.isna().iloc[0] else f"holds '{str(cells.iloc[0])[:60]}'"
            raise InputError(f"{self.name}, row {cells.index[0]}, column '{name}' {found}; expected {expected}.")

    def _numbers(self, name: str, expected: str, words: dict[str, int] | None = None) -> np.ndarray:
        cells, absent = self.frame[name], self.absent(name)
        if cells.dtype.kind in "iufb":
            values = cells.to_numpy(float, na_value=np.nan)
        else:
            cells = cells.astype("string[pyarrow]").mask(absent)
            values = self._parse(cells, name)
            if words:
                values = np.where(np.isnan(values), cells.str.lower().map(words).to_numpy(float), values)
        absent |= np.isin(values, numerals.markers(self.missing))
        expected += ", or a marker listed under missing" * self.may_miss
        self.require((np.abs(values) < LARGEST) | absent, name, expected)
        return np.where(absent, np.nan, values)

    def _parse(self, cells: "pd.Series", name: str) -> np.ndarray:
        if self.separator == "," and self.decimal != "," and (values := numerals.plain(cells)) is not None:
            return values
        mark = self.decimal or self._mark
        if self.decimal is None:
            doubtful = numerals.doubtful(cells, mark, self.separator)
            advice = "Save the numbers without thousands separators, or give decimal='.' or decimal=','"
            self.require(~doubtful, name, f"a number that can be read in one way only. {advice}")
        return numerals.parse(cells, mark or ".")

    @cached_property
    def _mark(self) -> str | None:
        return numerals.decimal_mark([cells for _, cells in self.frame.items() if cells.dtype.kind == "O"])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except InputError:
            raise
        except UnicodeError:
            raise InputError(f"{self.name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
        except (OSError, ValueError, KeyError, TypeError, csv.Error, pa.ArrowException) as error:
            raise InputError(f"Cannot read {self.name}: {str(error)[:300]}") from None

    def _keys(self, cells: Sequence[Any]) -> list[str]:
        return [self.alias(column_key(str(cell))) for cell in cells]

    def _refuse(self, names: list[str]) -> InputError:
        lacking = [name for name in self.required if name not in names]
        if len(lacking) == len(self.required):
            return InputError(f"{self.name} has no header row with the columns {lacking}.")
        spare = set(names) - {*self.required, ""}
        advice = f" {suggestion(lacking[0], spare)}" if spare else ""
        return InputError(f"{self.name} has no column '{lacking[0]}'.{advice}")

    def _typed(self, source: Any) -> "pd.DataFrame":
        import pandas as pd

        frame = source if self.path is None else pd.read_parquet(self.path, use_threads=False)
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"A table must be a file or a pandas DataFrame, not {type(source).__name__}.")
        frame = frame.reset_index(drop=all(name is None or name in frame for name in frame.index.names))
        frame.columns, frame.index = self._keys(frame.columns), frame.index + 1
        if not set(self.required) <= set(frame.columns):
            raise self._refuse(list(frame.columns))
        return frame.apply(_as_written)

    def _text(self, path: Path) -> "pd.DataFrame":
        import pandas as pd
        import pyarrow as pa
        from pyarrow import csv as arrow

        with TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as file:
            lines = list(islice(file, _HEADER_LINES))
        start, header = self._header(lines)
        # Some programs end every row with a separator, and not all of them end the header with one.
        first = next((line for line in lines[start + 1 :] if line.strip(self.separator + " \n")), "")
        width = max(len(self._cells(first)), max(number for number, name in enumerate(header, 1) if name))
        header = (header + [""] * width)[:width]
        uneven: list[Any] = []

        def skip(row: Any) -> str:
            uneven.append(row)
            return "skip"

        numbers = [str(number) for number in range(width)]
        cells = arrow.read_csv(
            path,
            arrow.ReadOptions(use_threads=False, skip_rows=start + 1, column_names=numbers),
            arrow.ParseOptions(
                delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=skip
            ),
            arrow.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
        ).to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"), use_threads=False)
        for row in uneven:
            if row.text.strip(self.separator + ' \t"'):
                raise InputError(f"{path}, row {row.number}, has {row.actual_columns} cells; the table has {width}.")
        rows = np.arange(len(cells) + len(uneven)) + start + 2
        cells.index = np.setdiff1d(rows, [row.number for row in uneven], assume_unique=True)
        for _, column in cells.items():
            # A quote that is never closed takes the rows below it into its cell.
            swallowed = column[column.str.contains("\n", regex=False)].str.count(re.escape(self.separator)) >= width - 1
            if swallowed.any():
                raise InputError(f"{path}, row {swallowed.idxmax()}, opens a quote that runs on into other rows.")
        cells = cells.apply(_trimmed)
        named = np.array([bool(name) for name in header])
        # An unnamed column on the left is an index. Beyond the last name, a value shows that cells have shifted.
        if (spilled := cells.iloc[:, np.flatnonzero(named)[-1] + 1 :].notna().any(axis=1)).any():
            raise InputError(f"{path}, row {spilled.idxmax()}, has more cells than the header.")
        cells.columns = header
        return cells.loc[:, named]

    def _cells(self, line: str) -> list[str]:
        return next(csv.reader([line[:100_000]], delimiter=self.separator, skipinitialspace=True), [])

    def _header(self, lines: list[str]) -> tuple[int, list[str]]:
        nearest: list[str] = []
        for number, line in enumerate(lines):
            for self.separator in ",;\t|":
                names = self._keys(self._cells(line))
                if set(self.required) <= set(names):
                    return number, names
                nearest = max(nearest, names, key=lambda found: len(set(self.required) & set(found)))
        raise self._refuse(nearest)


def _as_written(cells: "pd.Series") -> "pd.Series":
    """A typed column as a CSV file of it would read. There a float32 -999.9 is -999.9, and not -999.9000244."""
    import pandas as pd
    import pyarrow as pa

    if cells.dtype.kind in "OU":
        return _trimmed(cells)
    if cells.dtype.kind == "f" and getattr(cells.dtype, "itemsize", 8) < 8:
        shortest = pa.array(cells.to_numpy(np.float32, na_value=np.nan)).cast(pa.string())
        return pd.Series(shortest.cast(pa.float64()).to_numpy(), cells.index)
    return cells


def _trimmed(cells: "pd.Series") -> "pd.Series":
    """Text without the spaces around it, and without the quotes that a space after the separator leaves on."""
    cells = cells.astype("string[pyarrow]").str.strip(' \t\u00a0"')
    return cells.mask(cells.fillna("") == "")
