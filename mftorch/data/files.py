"""Writing files so that a crash leaves the earlier version whole."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mftorch.errors import InputError, MftorchError

CHECKPOINT = "checkpoint.pt"  # its name in a run folder


def require_version(path: Path, found: object, known: int) -> None:
    if not (isinstance(found, int) and 1 <= found <= known):
        raise InputError(f"{path} has format version {found}; this mftorch reads up to {known}. Upgrade it.")


def sync_folder(folder: Path) -> None:
    """Put a folder's list of names on disk. Windows and some network file systems cannot, and need not."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        make_folder(path.parent)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        raise MftorchError(f"Cannot write {path}: {error.strerror or error}. Any earlier version is intact.") from None
    finally:
        with suppress(OSError):
            partial.unlink()
