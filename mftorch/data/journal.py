"""The journal: every expensive step, on disk before the next one begins. docs/formats.md gives the layout."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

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

    `columns` names the state's columns, `actions` lists the environment's own values, and `first_step` is the
    number of steps that came before a new journal's first.
    """

    def __init__(self, path: Path, columns: tuple[str, ...], actions: np.ndarray, first_step: int):
        if not path.exists():
            facts = {"version": VERSION, "columns": columns, "actions": actions.tolist(), "first_step": first_step}
            text = json.dumps(facts).encode()
            with replacing(path) as file:
                file.write(b"%s%08x %s\n" % (_MAGIC, zlib.crc32(text), text))
        self.path = path
        header, records, self._end = _read(path)
        if len(header["columns"]) != len(columns) or not np.array_equal(header["actions"], actions):
            raise InputError(f"{path} was written for other states or actions than this task's.")
        self.steps = header["first_step"] + len(records)
        self._record = np.zeros(1, records.dtype)
        self._file = path.open("r+b", buffering=0)

    def append(self, step: Any, first: bool, seconds: float) -> None:
        """`first` marks the start of an episode. A torn record at the end of the file is overwritten."""
        fields = (
            step.state,
            step.action,
            step.reward,
            step.next_state,
            step.terminated,
            first,
            seconds,
            step.behaviour,
        )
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
        self.steps += 1

    def close(self) -> None:
        self._file.close()


def steps_after(path: Path, done: int) -> tuple[Samples, np.ndarray]:
    """The journal's steps that follow the first `done` of the run, and the seconds that each took."""
    header, records, _ = _read(path)
    if header["first_step"] > done:
        raise InputError(f"{path} starts at step {header['first_step']:,}, after the checkpoint's {done:,}.")
    records = records[done - header["first_step"] :]
    return _samples(records), records["seconds"].copy()


def read_journal(path: Path) -> Transitions:
    """The steps in a journal, or in a run folder's."""
    name, path = (path.name, path / JOURNAL) if path.is_dir() else (path.stem, path)
    header, records, _ = _read(path)
    samples = _samples(records)
    return Transitions(
        samples.states,
        np.array(header["actions"])[samples.actions],
        samples.rewards,
        samples.next_states,
        samples.terminated,
        truncated=samples.last & (samples.terminated == 0),
        episode=samples.episode,
        action_probabilities=samples.behaviour,
        name=name,
        columns=tuple(header["columns"]),
        by_sorted_keys=header["version"] == 1,
    )


def _samples(records: np.ndarray) -> Samples:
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
    layout = np.dtype(
        [
            ("state", *state),
            ("action", "<i8"),
            ("reward", "<f8"),
            ("next_state", *state),
            ("terminated", "?"),
            ("first", "?"),
            ("seconds", "<f8"),
            ("behaviour", "<f8", (len(header["actions"]),)),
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
