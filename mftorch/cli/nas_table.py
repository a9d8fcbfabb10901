"""`mftorch nas-table DOWNLOAD FOLDER`: the tables that the NAS task reads, from the official NATS-Bench download."""

import warnings
from argparse import ArgumentParser
from math import prod
from pathlib import Path

from mftorch.data.nas_table import MEASURES, SHAPE, official_rows, table_name, write_table
from mftorch.errors import InputError, MftorchWarning


def main(arguments: list[str]) -> None:
    parser = ArgumentParser(
        "mftorch nas-table",
        description="Build the NAS task's tables from the official NATS-Bench download.",
        epilog="The download's files are pickles, and reading a pickle can run code. Use the official download only.",
    )
    parser.add_argument("download", type=Path, help="the unpacked folder NATS-tss-v1_0-3ffb9-simple")
    parser.add_argument("folder", type=Path, help="where to write one table for each data set")
    parser.add_argument("--dataset", action="append", choices=list(MEASURES), help="only this one; may be repeated")
    options = parser.parse_args(arguments)

    import numpy as np
    from tqdm import tqdm

    datasets, total = options.dataset or list(MEASURES), prod(SHAPE)
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {options.folder}: {error.strerror}.") from None
    rows = dict(tqdm(official_rows(options.download, datasets), total=total, unit="architecture", delay=2))
    if not rows:
        raise InputError(f"{options.download} holds no architectures.")
    for dataset, accuracies in zip(datasets, np.stack(list(rows.values()), 1), strict=True):
        write_table(path := options.folder / table_name(dataset), list(rows), accuracies)
        print(f"{path}: {len(rows):,} architectures")
    if len(rows) < total:
        message = f"The download holds {len(rows):,} of the {total:,} architectures, and the NAS task needs them all."
        warnings.warn(message, MftorchWarning, 1)
