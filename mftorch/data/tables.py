"""Files of transitions. In a table, a row is a step, with columns `x` and `next_x` for each part of the state."""

import re
import warnings
from collections.abc import Sequence
from glob import glob
from os import PathLike
from pathlib import Path

import numpy as np

from mftorch.data.archives import minari_data, read_archive, read_minari
from mftorch.data.journal import JOURNAL, read_journal
from mftorch.data.sheets import WORKBOOKS
from mftorch.data.table_file import PARQUET, TableFile
from mftorch.data.transitions import Transitions
from mftorch.errors import InputError, MftorchWarning

_IN_FOLDERS = (".csv", ".csv.gz", ".npz", *PARQUET, *WORKBOOKS)


def read_transitions(
    path: str | PathLike[str], decimal: str | None = None, sheet: str | None = None, genuine: Sequence[float] = ()
) -> Transitions:
    """Read a CSV, Excel or Parquet table, a NumPy archive (.npz), the folder of a Minari dataset, or a run's journal.

    A table has the columns `action`, `reward`, `terminated` and each state column's pair. `episode`, `step` and
    `truncated` are optional. An action of several numbers is `action_0`, `action_1`... `decimal` is the decimal
    mark of a CSV file whose numbers do not show it, `sheet` chooses among a workbook's tables, and `genuine` lists
    states such as -999 that are real although they look like markers of missing values.
    """
    path = Path(path).expanduser()
    if folder := minari_data(path):
        return read_minari(folder)
    if path.suffix == Path(JOURNAL).suffix or (path / JOURNAL).is_file():
        return read_journal(path)
    if not path.is_file():
        raise InputError(f"There is no file of transitions at {path}.")
    if path.suffix.lower() == ".npz":
        return read_archive(path)
    table = TableFile(path, ("action", "reward"), decimal=decimal, alias=_first_action, sheet=sheet, genuine=genuine)
    return _from_table(table, path)


def matching_files(path: Path) -> list[Path]:
    """The file or data set at `path`, those in the folder at `path`, or all that the pattern matches."""
    path = path.expanduser()
    if path.is_file() or minari_data(path) or (path / JOURNAL).is_file():
        return [path]
    if path.is_dir():
        matches = [file for file in path.iterdir() if file.name.lower().endswith(_IN_FOLDERS)]
    else:
        matches = list(map(Path, glob(str(path))))  # noqa: PTH207
    # Excel keeps such a file beside each workbook that is open.
    matches = [file for file in matches if not file.name.startswith("~$")]
    if not matches:
        raise InputError(f"There is no file of logs at {path}.")
    return sorted(matches)


def short_name(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _first_action(name: str) -> str:
    return "action" if name == "action_0" else name


def _from_table(table: TableFile, path: Path) -> Transitions:
    names = table.names
    states = tuple(name for name in names if f"next_{name}" in names)
    actions = ["action", *sorted((n for n in names if re.fullmatch(r"action_\d+", n)), key=lambda n: int(n[7:]))]
    for name in names:
        if name.startswith("next_") and name[5:] not in names:
            raise InputError(f"{path} has the column '{name}' but no column '{name[5:]}'.")
    if not states:
        raise InputError(
            f"{path} has no state columns. Each needs a partner, as 'x' has 'next_x'. "
            "For one row a point in time, use read_logs or env=logs."
        )
    if "terminated" not in names:
        raise InputError(f"{path} has no column 'terminated'. Use 1 where a task really ended and 0 elsewhere.")
    successors = [f"next_{name}" for name in states]
    known = {*states, *successors, *actions, "reward", "terminated", "truncated", "episode", "step"}
    if ignored := [name for name in names if name not in known]:
        warnings.warn(f"{path}: the columns {ignored} have no 'next_' partner and are not used.", MftorchWarning, 3)
    observations = np.stack([table.measurements(name) for name in (*states, *successors)], 1)
    if np.array_equal(observations, observations.round()):
        observations = observations.astype(np.int64)
    episode, order = None, np.arange(len(observations))
    if "episode" in names:
        labels = table.text("episode")
        numbered = labels.str.fullmatch(r"[0-9]{1,15}(\.0*)?").all()
        episode = (labels.astype(float) if numbered else labels).factorize(sort=True)[0]
        if "step" in names:
            order = np.lexsort([table.numbers(["step"])[:, 0], episode])
    taken = table.numbers(actions)[order]
    return Transitions(
        observations=observations[order, : len(states)],
        actions=taken[:, 0] if len(actions) == 1 else taken,
        rewards=table.numbers(["reward"])[order, 0],
        next_observations=observations[order, len(states) :],
        terminated=table.flags("terminated")[order],
        truncated=table.flags("truncated")[order] if "truncated" in names else None,
        episode=None if episode is None else episode[order],
        name=short_name(path),
        columns=states,
    )
