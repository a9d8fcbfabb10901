"""The journal: every expensive step, on disk before the next one begins. docs/formats.md gives the layout."""

import json
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mftorch.data.files import replacing, require_version
from mftorch.data.samples import Samples
from mftorch.data.transitions import Transitions
from mftorch.errors import InputError, MftorchError

JOURNAL = "steps.journal"  # its name in a run folder
VERSION = 2
_MAGIC = b"mftorch journal "


class Journal:
    """Appends to the journal at `path`, which is started if there is none.

    `columns` names the state's columns. `actions` lists the environment's own values, or holds the bounds and the
    shape of continuous ones. `first_step` is the number of steps that came before a new journal's first.
    """

    def __init__(self, path: Path, columns: tuple[str, ...], actions: Any, first_step: int):
        if not path.exists():
            facts = {"version": VERSION, "columns": columns, "actions": actions, "first_step": first_step}
            text = json.dumps(facts).encode()
            with replacing(path) as file:
                file.write(b"%s%08x %s\n" % (_MAGIC, zlib.crc32(text), text))
        self.path = path
        header, records, self._end = _read(path)
        if len(header["columns"]) != len(columns) or header["actions"] != actions:
            raise InputError(f"{path} was written for other states or actions than this task's.")
        self.steps = header["first_step"] + int(_stepped(records).sum())
        self._record = np.zeros(1, records.dtype)
        self._file = path.open("r+b", buffering=0)

    def append(self, step: Any, first: bool, seconds: float) -> None:
        """`first` marks the start of an episode."""
        outcome = (step.reward, step.next_state, step.terminated)
        self._write((step.state, step.action, *outcome, first, seconds, step.behaviour))
        self.steps += 1

    def append_failure(self, stepped: bool, seconds: float) -> None:
        """A step that gave no usable result or, unless `stepped`, a reset that gave none."""
        self._write((0, 0, np.nan, 0, not stepped, False, seconds, 0))
        self.steps += stepped

    def _write(self, fields: tuple[Any, ...]) -> None:
        """A torn record at the end of the file is overwritten."""
        self._record[0] = (*fields, 0)
        self._record["checksum"] = zlib.crc32(self._record.tobytes()[:-4])
        try:
            self._file.seek(self._end)
            unwritten = self._record.tobytes()
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise MftorchError(f"Cannot write {self.path}: {error.strerror}. The earlier steps are intact.") from None
        self._end += self._record.nbytes

    def close(self) -> None:
        self._file.close()


class Entry(NamedTuple):
    """What the ledger needs of a record."""

    good: bool
    stepped: bool
    first: bool
    seconds: float


def steps_after(path: Path, done: int) -> tuple[Samples, list[Entry]]:
    """The samples among the records that follow the first `done` steps of the run, and all those records."""
    header, records, _ = _read(path)
    if header["first_step"] > done:
        raise InputError(f"{path} starts at step {header['first_step']:,}, after the checkpoint's {done:,}.")
    stepped = _stepped(records)
    records = records[header["first_step"] + stepped.cumsum() - stepped >= done]
    columns = (np.isfinite(records["reward"]), _stepped(records), records["first"], records["seconds"])
    return _samples(records), list(map(Entry, *(column.tolist() for column in columns), strict=True))


def read_journal(path: Path) -> Transitions:
    """The steps in a journal, or in a run folder's."""
    name, path = (path.name, path / JOURNAL) if path.is_dir() else (path.stem, path)
    header, records, _ = _read(path)
    samples, actions = _samples(records), header["actions"]
    listed = isinstance(actions, list)
    return Transitions(
        samples.states,
        np.array(actions)[samples.actions] if listed else samples.actions.reshape(-1, *actions["shape"]),
        samples.rewards,
        samples.next_states,
        samples.terminated,
        truncated=samples.last & (samples.terminated == 0),
        episode=samples.episode,
        action_probabilities=samples.behaviour if listed else None,
        name=name,
        columns=tuple(header["columns"]),
        by_sorted_keys=header["version"] == 1,
    )


def _stepped(records: np.ndarray) -> np.ndarray:
    return np.isfinite(records["reward"]) | ~records["terminated"]


def _samples(records: np.ndarray) -> Samples:
    records = records[np.isfinite(records["reward"])]
    states, actions, rewards, next_states, behaviour = (
        records[name].copy() for name in ("state", "action", "reward", "next_state", "behaviour")
    )
    last = np.append(records["first"][1:], True)[: len(records)]
    return Samples(states, actions, rewards, next_states, records["terminated"].astype(float), last, behaviour)


def _read(path: Path) -> tuple[dict[str, Any], np.ndarray, int]:
    """The header, the whole records, and the position after them."""
    try:
        line, _, body = path.read_bytes().partition(b"\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    checksum, _, text = line.removeprefix(_MAGIC).partition(b" ")
    if not line.startswith(_MAGIC) or checksum != b"%08x" % zlib.crc32(text):
        raise InputError(f"{path} is not an mftorch journal, or its header is damaged.")
    header = json.loads(text)
    require_version(path, header["version"], VERSION)
    state = ("<f8", (len(header["columns"]),))
    parts = len(header["actions"]["low"]) if isinstance(header["actions"], dict) else 0
    layout = np.dtype(
        [
            ("state", *state),
            ("action", "<f8", (parts,)) if parts else ("action", "<i8"),
            ("reward", "<f8"),
            ("next_state", *state),
            ("terminated", "?"),
            ("first", "?"),
            ("seconds", "<f8"),
            ("behaviour", "<f8", (2 * parts or len(header["actions"]),)),
            ("checksum", "<u4"),
        ]
    )
    size = layout.itemsize
    records = np.frombuffer(body, layout, len(body) // size)
    for index, expected in enumerate(records["checksum"].tolist()):
        if zlib.crc32(body[index * size : (index + 1) * size - 4]) != expected:
            if (index + 1) * size < len(body):
                raise InputError(f"{path} is damaged at step {header['first_step'] + index + 1:,}, before its end.")
            records = records[:index]
    return header, records, len(line) + 1 + records.nbytes
