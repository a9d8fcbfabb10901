"""Transition tables in CSV: one row a step, with columns `x` and `next_x` for each part of the state."""

import csv
import re
import warnings
from io import StringIO
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mftorch.data.transitions import LARGEST, Transitions
from mftorch.errors import InputError, MftorchWarning

if TYPE_CHECKING:
    import pandas as pd

_HEADER_LINES = 50
_FLAGS = {"true": 1, "yes": 1, "t": 1, "y": 1, "false": 0, "no": 0, "f": 0, "n": 0}
_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


def column_key(name: str) -> str:
    """A column's name without the case, spaces and hyphens that spreadsheets vary."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_transitions(path: str | PathLike[str]) -> Transitions:
    """Read a table with the columns `action`, `reward`, `terminated` and each state column's pair.

    `episode`, `step` and `truncated` are optional. An action of several numbers is `action_0`, `action_1`...
    """
    table = _Table(Path(path))
    names = table.names
    states = tuple(name for name in names if f"next_{name}" in names)
    actions = ["action"] if "action" in names else sorted(filter(_is_action, names), key=lambda n: int(n[7:]))
    for name in names:
        if name.startswith("next_") and name[5:] not in names:
            raise InputError(f"{path} has the column '{name}' but no column '{name[5:]}'.")
    if not states:
        raise InputError(f"{path} has no state columns. Each needs a partner, as 'x' has 'next_x'.")
    if "terminated" not in names:
        raise InputError(f"{path} has no column 'terminated'. Use 1 where a task really ended and 0 elsewhere.")
    successors = [f"next_{name}" for name in states]
    known = {*states, *successors, *actions, "reward", "terminated", "truncated", "episode", "step"}
    if ignored := [name for name in names if name not in known]:
        warnings.warn(f"{path}: the columns {ignored} have no 'next_' partner and are not used.", MftorchWarning, 2)
    observations = table.numbers([*states, *successors])
    if np.array_equal(observations, observations.round()):
        observations = observations.astype(np.int64)
    taken = table.numbers(actions)
    return Transitions(
        observations=observations[:, : len(states)],
        actions=taken[:, 0] if actions == ["action"] else taken,
        rewards=table.numbers(["reward"])[:, 0],
        next_observations=observations[:, len(states) :],
        terminated=table.flags("terminated"),
        truncated=table.flags("truncated") if "truncated" in names else None,
        episode=table.frame["episode"].factorize()[0] if "episode" in names else None,
        name=Path(path).stem,
        columns=states,
    )


def _is_action(name: str) -> bool:
    return re.fullmatch(r"action_\d+", name) is not None


class _Table:
    """The cells below the header. The frame's index is the line number in the file."""

    def __init__(self, path: Path):
        import pandas as pd

        self.path = path
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
        start, self.separator, header = self._header(text)
        self.names = [name for name in header if name]
        if repeated := {name for name in self.names if self.names.count(name) > 1}:
            raise InputError(f"{path} has more than one column named {sorted(repeated)}.")
        try:
            # The spare column shows rows with too many cells, which would otherwise shift or lose values.
            frame = pd.read_csv(
                StringIO(text.split("\n", start + 1)[-1] if text.count("\n") > start else ""),
                sep=self.separator,
                names=range(len(header) + 1),
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
            )
        except ValueError as error:
            raise InputError(
                f"{path} is not a table with the header's {len(header)} columns: {error}".strip()
            ) from None
        if not isinstance(frame.index, pd.RangeIndex) or frame[len(header)].notna().any():
            line = start + 2 + int(frame[len(header)].notna().to_numpy().argmax())
            raise InputError(f"{path}, row {line}, has more cells than the header's {len(header)}.")
        frame.index += start + 2
        frame.columns = [*header, ""]
        self.frame = frame[self.names].dropna(how="all")
        if self.frame.empty:
            raise InputError(f"{path} has a header but no rows.")

    def _header(self, text: str) -> tuple[int, str, list[str]]:
        for number, line in enumerate(text.split("\n", _HEADER_LINES)[:_HEADER_LINES]):
            for separator in ",;\t|":
                cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
                names = [column_key(cell) for cell in cells]
                if "reward" in names and ("action" in names or any(map(_is_action, names))):
                    return number, separator, names
        raise InputError(f"{self.path} has no header row with the columns 'action' and 'reward'.")

    def numbers(self, names: list[str]) -> np.ndarray:
        columns = [self._numbers(name) for name in names]
        for name, values in zip(names, columns, strict=True):
            self._require(np.abs(values) < LARGEST, name, f"a finite number below {LARGEST:g}")
        return np.stack(columns, 1)

    def flags(self, name: str) -> np.ndarray:
        values = self._numbers(name, _FLAGS)
        self._require(np.isin(values, (0, 1)), name, "0, 1, true or false")
        return values

    def _numbers(self, name: str, words: dict[str, int] | None = None) -> np.ndarray:
        import pandas as pd

        column = self.frame[name]
        if column.dtype.kind in "iufb":
            return column.to_numpy(float)
        text = column.astype(str).str.strip().str.lower().str.replace("\u2212", "-")
        if (commas := text.str.contains(",", na=False)).any():
            self._require_decimal_commas(commas, name)
            text = text.str.replace(",", ".")
        return pd.to_numeric(text.map(words or {}).fillna(pd.to_numeric(text, errors="coerce"))).to_numpy(float)

    def _require_decimal_commas(self, commas: "pd.Series", name: str) -> None:
        """A comma is a decimal mark if some number can be read in no other way, and none has a point."""
        cells = self.frame.drop(columns="episode", errors="ignore")
        text = [cells[other].dropna().astype(str).str.strip() for other in cells if cells[other].dtype.kind == "O"]
        certain = any(
            (c.str.fullmatch(r"\W?\d+,\d+(?:[eE]\W?\d+)?") & ~c.str.fullmatch(_THOUSANDS)).any() for c in text
        )
        points = any(c.str.fullmatch(r"\W?[\d,]*\.\d+").any() for c in text)
        points |= bool((cells.select_dtypes("float") % 1 > 0).any(axis=None))
        if points or not certain:
            self._require(~commas.to_numpy(), name, "one decimal mark throughout and no thousands separators")

    def _require(self, valid: np.ndarray, name: str, expected: str) -> None:
        if not valid.all():
            cells = self.frame[name][~valid]
            found = "is empty" if cells.isna().iloc[0] else f"holds '{cells.iloc[0]}'"
            raise InputError(f"{self.path}, row {cells.index[0]}, column '{name}' {found}; expected {expected}.")
