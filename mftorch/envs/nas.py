"""Neural architecture search on NAS-Bench-201, as Khairy and Balaprakash (2023) posed it."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from mftorch.data.nas_table import MEASURES, OPERATIONS, read_accuracies, table_name
from mftorch.envs.synthetic import PROTOCOL
from mftorch.envs.tasks import _task
from mftorch.errors import InputError
from mftorch.settings import checked, require_choice
from mftorch.tasks.table_env import TableEnv, TableMap
from mftorch.tasks.task import Task

_START, _END = (2, 4, 2, 4, 2, 4), 6
_HOW = (
    "Download NATS-tss-v1_0-3ffb9-simple.tar by the link at https://github.com/D-X-Y/NATS-Bench, unpack it, and run "
    "`mftorch nas-table NATS-tss-v1_0-3ffb9-simple FOLDER`. Then give env.data=FOLDER, or --data FOLDER to reproduce."
)


def nas_task(
    data: str | PathLike[str] | None = None,
    dataset: str = "ImageNet16-120",
    case: str = "i",
    low_epochs: int = 10,
    **changes: Any,
) -> Task:
    """An action sets the operation of the edge pointed at, and earns the new architecture's accuracy.

    `data` is a table, or the folder that holds the one for `dataset`. The simulator pays the accuracy after
    `low_epochs` of the 200 epochs. In `case` ii it also fixes edge 0 to `none`, and does not show that edge.
    """
    require_choice("dataset", dataset, tuple(MEASURES))
    require_choice("case", case, ("i", "ii"))
    if data is None:
        raise InputError(f"The NAS task needs a table of NAS-Bench-201, which mftorch does not include. {_HOW}")
    path = Path(data).expanduser()
    if not (path := path / table_name(dataset) if path.is_dir() else path).is_file():
        raise InputError(f"There is no NAS table at {path}. {_HOW}")
    early, final = read_accuracies(path, (checked("low_epochs", low_epochs, int, 1, 199), 200))
    high, low = _search(final), _search(early if case == "i" else early[OPERATIONS.index("none")])
    state_map = None if case == "i" else TableMap(high, low, np.arange(high.labels.count) % low.labels.count)
    return _task(changes, high=high, low=low, state_map=state_map, **PROTOCOL)


def _search(accuracies: np.ndarray) -> TableEnv:
    """The search over the last `accuracies.ndim` edges. A state is their operations and the pointer."""
    count, pointers, fixed = len(OPERATIONS), np.arange(_END + 1), _END - accuracies.ndim
    cell, pointer, action = np.ogrid[: accuracies.size, : len(pointers), :count]
    stride = np.where((pointer >= fixed) & (pointer < _END), count ** (_END - 1 - pointer).clip(min=0), 0)
    edited = (cell + (action - cell // stride.clip(min=1) % count) * stride).reshape(-1, 1)
    successors = (edited * len(pointers) + pointers[fixed:]).astype(np.int32)
    rows, width = successors.shape
    transitions = csr_array(
        (np.full(successors.size, 1 / width), successors.ravel(), np.arange(rows + 1) * width), (rows, rows // count)
    )
    starts = np.zeros((*accuracies.shape, len(pointers)))
    starts[_START[fixed:]][fixed:_END] = 1 / (_END - fixed)
    terminal = np.tile(pointers == _END, accuracies.size)
    env = TableEnv(transitions, accuracies.take(edited).reshape(-1, count), starts.ravel(), terminal, starts.shape)
    env.metadata = env.metadata | {"observation_names": (*(f"edge_{n}" for n in range(fixed, _END)), "pointer")}
    return env
