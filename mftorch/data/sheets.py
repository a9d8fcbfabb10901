"""The cells under the header of a text file or a workbook, as text."""

import csv
import re
from collections.abc import Callable, Sequence
from io import BytesIO, TextIOWrapper
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mftorch.errors import InputError, suggestion

if TYPE_CHECKING:
    import pandas as pd

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_HEADER_LINES = 1000


class Sheet(NamedTuple):
    data: bytes
    encoding: str


class Header(NamedTuple):
    sheet: Sheet
    line: int
    separator: str
    names: list[str]  # one for each cell of a row


def sheets(path: Path, wanted: str | None) -> dict[str, Sheet]:
    """A text file, or a workbook's sheets as CSV by their names."""
    import chardet
    import pandas as pd
    import pyarrow as pa
    from python_calamine import CalamineError

    if path.suffix.lower() not in WORKBOOKS:
        with pa.input_stream(path) as file:
            data = file.read()
        encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
        if encoding is None:
            raise InputError(f"{path} is not text. A workbook's name must end in one of {', '.join(WORKBOOKS)}.")
        return {"": Sheet(data, encoding)}
    try:
        found = pd.read_excel(
            path,
            None if wanted is None else [str(wanted)],
            header=None,
            na_filter=False,
            dtype=object,
            engine="calamine",
        )
    except CalamineError as error:
        raise InputError(f"Cannot read the workbook {path}: {error}") from None
    return {name: Sheet(cells.to_csv(header=False, index=False).encode(), "utf-8") for name, cells in found.items()}


def find_header(
    path: Path, wanted: str | None, required: Sequence[str], keys: Callable[[Sequence[str]], list[str]]
) -> Header:
    """The first row whose `keys` hold all `required` names, under whichever separator shows them."""
    found, nearest = {}, list[str]()
    for title, sheet in sheets(path, wanted).items():
        lines = list(islice(TextIOWrapper(BytesIO(sheet.data), sheet.encoding), _HEADER_LINES))
        for (number, line), separator in product(enumerate(lines), ",;\t|"):
            names = keys(_split(line, separator))
            if set(required) <= set(names):
                # Some programs end every row with a separator, and not all of them end the header with one.
                first = next((line for line in lines[number + 1 :] if line.strip(separator + " \n")), "")
                named = max((place for place, name in enumerate(names, 1) if name), default=1)
                width = max(len(_split(first, separator)), named)
                found[title] = Header(sheet, number, separator, (names + [""] * width)[:width])
                break
            nearest = max(nearest, names, key=lambda cells: len(set(required) & set(cells) - {""}))
    if len(found) > 1:
        raise InputError(f"In {path}, the sheets {list(found)} all have the columns. Name one with sheet=.")
    if not found:
        raise lacking_column(str(path), required, nearest)
    return found.popitem()[1]


def lacking_column(table: str, required: Sequence[str], names: Sequence[str]) -> InputError:
    lacking = [name for name in required if name not in names]
    if len(lacking) == len(required):
        return InputError(f"{table} has no header row with the columns {lacking}.")
    spare = set(names) - {*required, ""}
    advice = f" {suggestion(lacking[0], spare)}" if spare else ""
    if names[0] == "":
        advice += " Its first column has no name; give '' to use it."
    return InputError(f"{table} has no column '{lacking[0]}'.{advice}")


def read_cells(path: Path, header: Header) -> "pd.DataFrame":
    """The rows below the header, indexed by the row number that a spreadsheet shows. Empty cells are NA."""
    import pandas as pd
    import pyarrow as pa
    from pyarrow import csv as arrow

    sheet, start, separator, names = header
    width = len(names)
    uneven: list[Any] = []

    def skip(row: Any) -> str:
        uneven.append(row)
        return "skip"

    numbers = [str(number) for number in range(width)]
    cells = arrow.read_csv(
        pa.BufferReader(sheet.data),
        arrow.ReadOptions(use_threads=False, skip_rows=start + 1, column_names=numbers, encoding=sheet.encoding),
        arrow.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=skip
        ),
        arrow.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
    ).to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"), use_threads=False)
    for row in uneven:
        if row.text.strip(separator + ' \t"'):
            raise InputError(f"{path}, row {row.number}, has {row.actual_columns} cells; the table has {width}.")
    rows = np.arange(len(cells) + len(uneven)) + start + 2
    cells.index = np.setdiff1d(rows, [row.number for row in uneven], assume_unique=True)
    for _, column in cells.items():
        # A quote that is never closed takes the rows below it into its cell.
        swallowed = column[column.str.contains("\n", regex=False)].str.count(re.escape(separator)) >= width - 1
        if swallowed.any():
            raise InputError(f"{path}, row {swallowed.idxmax()}, opens a quote that runs on into other rows.")
    cells = cells.apply(trimmed)
    # Beyond the last name, a value shows that cells have shifted.
    last = max((place for place, name in enumerate(names) if name), default=0)
    if (spilled := cells.iloc[:, last + 1 :].notna().any(axis=1)).any():
        raise InputError(f"{path}, row {spilled.idxmax()}, has more cells than the header.")
    return cells.set_axis(names, axis=1)


def trimmed(cells: "pd.Series") -> "pd.Series":
    """Text without the spaces around it, and without the quotes that a space after the separator leaves on."""
    cells = cells.astype("string[pyarrow]").str.strip(' \t\u00a0"')
    return cells.mask(cells.fillna("") == "")


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
