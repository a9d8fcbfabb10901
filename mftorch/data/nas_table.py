"""Tables of NAS-Bench-201 (Dong and Yang, 2020): one row an architecture, with its accuracy after some epochs."""

import csv
import gzip
import re
from collections.abc import Iterator, Sequence
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np

from mftorch.data.files import replacing
from mftorch.data.table_file import TableFile
from mftorch.errors import InputError

OPERATIONS = ("skip_connect", "none", "nor_conv_3x3", "nor_conv_1x1", "avg_pool_3x3")
SHAPE = (len(OPERATIONS),) * 6
EPOCHS = (10, 25, 50, 100, 150, 200)
# The accuracy that the official interface reports for each data set
MEASURES = {
    "ImageNet16-120": "valtest-accuracy",
    "cifar100": "valtest-accuracy",
    "cifar10": "test-accuracy",
    "cifar10-valid": "valid-accuracy",
}
_CELL = "|{}~0|+|{}~0|{}~1|+|{}~0|{}~1|{}~2|"
_WRITTEN_ORDER = [0, 1, 3, 2, 4, 5]  # the paper's edges 2 and 3 are swapped against the official string


def table_name(dataset: str) -> str:
    return f"nb201_{dataset}.csv.gz"


def architecture(edges: Sequence[int]) -> str:
    """The official string for six operation numbers in the paper's order."""
    return _CELL.format(*(OPERATIONS[edges[edge]] for edge in _WRITTEN_ORDER))


def read_accuracies(path: Path, epochs: Sequence[int]) -> np.ndarray:
    """(len(epochs), 5, 5, 5, 5, 5, 5) accuracies in percent, by the operation on each edge in the paper's order."""
    places, values = read_rows(path, epochs)
    if len(lacking := np.setdiff1d(np.arange(np.prod(SHAPE)), places)):
        example = architecture(np.array(np.unravel_index(lacking[0], SHAPE)).tolist())
        raise InputError(f"{path} lacks {len(lacking):,} of the 15,625 architectures, such as {example}.")
    return values[places.argsort()].T.reshape(-1, *SHAPE)


def read_rows(path: Path, epochs: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """(N,) each row's place among all architectures, and its (N, len(epochs)) accuracies."""
    columns = [f"val_acc_{epoch}" for epoch in epochs]
    table = TableFile(path, ["arch", *columns])
    pattern = re.escape(_CELL).replace(r"\{\}", f"({'|'.join(OPERATIONS)})")
    found = [re.fullmatch(pattern, text.lower()) for text in table.text("arch").tolist()]
    table.require(np.array(list(map(bool, found))), "arch", f"an architecture such as {architecture([2, 4] * 3)}")
    edges = np.array([[OPERATIONS.index(name) for name in match.groups()] for match in found if match])
    places = np.ravel_multi_index(edges[:, _WRITTEN_ORDER].T, SHAPE)
    first = np.isin(np.arange(len(places)), np.unique(places, return_index=True)[1])
    table.require(first, "arch", "each architecture once")
    values = table.numbers(columns)
    for name, column in zip(columns, values.T, strict=True):
        table.require((column >= 0) & (column <= 100), name, "an accuracy from 0 to 100")
    return places, values


def official_rows(download: Path, datasets: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Each architecture in the unpacked NATS-Bench download, and its (datasets, EPOCHS) means over the seeds."""
    try:
        from nats_bench import create
    except ImportError:
        raise InputError("Reading the download needs nats_bench: pip install '.[nats]' in mftorch's folder.") from None
    if not (download / "meta.pickle.pbz2").is_file():
        raise InputError(f"{download} is not the unpacked folder NATS-tss-v1_0-3ffb9-simple: it has no meta file.")
    place = "its meta file"
    try:
        bench: Any = create(str(download), "tss", fast_mode=True, verbose=False)
        for file in sorted(download.glob("[0-9]*.pickle.pbz2")):
            place, index = file.name, int(file.name.split(".")[0])
            # The interface's defaults are the 12-epoch schedule and a random seed, which give other numbers.
            values = [
                [bench.get_more_info(index, name, epoch - 1, "200", False)[MEASURES[name]] for epoch in EPOCHS]
                for name in datasets
            ]
            bench.arch2infos_dict.pop(index)  # it would keep all 15,625 in memory
            yield bench.arch(index), np.array(values)
    except Exception as error:
        raise InputError(f"Cannot read {place} in {download}; it may be damaged: {error!r}") from None


def write_table(path: Path, architectures: Sequence[str], accuracies: np.ndarray) -> None:
    text = StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["arch", *(f"val_acc_{epoch}" for epoch in EPOCHS)])
    table.writerows([name, *row] for name, row in zip(architectures, accuracies.round(4).tolist(), strict=True))
    with replacing(path) as file:
        file.write(gzip.compress(text.getvalue().encode(), mtime=0))
