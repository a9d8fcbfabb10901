"""A run's folder: its files, and who may write them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mftorch.data.files import CHECKPOINT, make_folder, replacing, require_version, sync_folder
from mftorch.errors import InputError, MftorchError

VERSION = 1
CONFIG, DETAILS, FAILURE = "config.yaml", "details.npz", "failure.txt"
EVALUATIONS, OPERATION = "evaluations.json", "operation.npz"
METRICS, PLAN, SUMMARY, SWEEP = "metrics.csv", "run.json", "summary.json", "sweep.json"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Sole right to write the folder. The system takes it back when a process dies."""
    lock = FileLock(folder.resolve() / ".lock", timeout=0, is_singleton=True)
    try:
        make_folder(folder.resolve())
        sync_folder(folder.resolve().parent)  # Hydra may have made it
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing the run in {folder}.") from None
    except OSError as error:
        raise MftorchError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def refuse_used(folder: Path) -> None:
    if (folder / CHECKPOINT).exists() or any(folder.glob("*.journal")):
        raise InputError(f"{folder} already holds a run. Choose another folder, or go on with: mftorch resume {folder}")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"version": VERSION} | content, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content["version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error!r}") from None
    require_version(path, version, VERSION)
    return content
