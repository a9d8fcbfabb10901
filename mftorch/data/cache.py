"""Arrays that the runs of a sweep compute once and share."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from mftorch.data.files import replacing

type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Cache:
    """With no folder, nothing is kept. `scope` is part of every key, and names what the keys cannot."""

    folder: Path | None = None
    scope: str = ""

    def get(self, compute: Callable[[], Arrays], *key: object) -> Arrays:
        """What `compute` returns. Of the processes that ask for one key, one computes and the rest wait."""
        if self.folder is None:
            return compute()
        digest = hashlib.sha256(self.scope.encode())
        for part in key:
            digest.update(
                repr(part.shape).encode() + part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode()
            )
        path = self.folder / f"{digest.hexdigest()[:32]}.npz"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                arrays = compute()
                with replacing(path) as file:
                    np.savez(file, allow_pickle=False, **arrays)
                return arrays
        with np.load(path) as stored:
            return dict(stored)


NO_CACHE = Cache()
