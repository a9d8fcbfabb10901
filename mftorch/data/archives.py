"""Transitions in NumPy archives and Minari datasets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mftorch.data.table_file import column_key
from mftorch.data.transitions import Transitions, numbers
from mftorch.errors import InputError

_REQUIRED = ("observations", "actions", "rewards", "next_observations", "terminated")
# Other libraries' names for the same arrays. `dones` is not among them: it may or may not include time limits.
_SYNONYMS = {"terminals": "terminated", "terminations": "terminated", "timeouts": "truncated"}
_SYNONYMS |= {"truncations": "truncated", "obs": "observations", "next_obs": "next_observations"}


def read_archive(path: Path) -> Transitions:
    """A .npz file whose arrays are named as the fields of Transitions."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = {_SYNONYMS.get(column_key(name), column_key(name)): np.asarray(archive[name]) for name in archive}
    except Exception as error:  # a damaged archive fails in zip, zlib or NumPy, each with errors of its own
        raise InputError(f"Cannot read {path} as a NumPy archive of plain arrays: {error}") from None
    if lacking := [name for name in _REQUIRED if name not in arrays]:
        raise InputError(f"{path} lacks the arrays {lacking}; it has {sorted(arrays)}.")
    fields: dict[str, Any] = {n: arrays.get(n) for n in (*_REQUIRED, "truncated", "episode", "action_probabilities")}
    return _checked(path, fields, path.stem)


def minari_data(path: Path) -> Path | None:
    """The data folder of the Minari dataset at `path`, if that is one."""
    return next((folder for folder in (path / "data", path) if (folder / "metadata.json").is_file()), None)


def read_minari(folder: Path) -> Transitions:
    try:
        from minari import MinariDataset
        from minari.dataset.minari_storage import MinariStorage
    except ImportError:
        raise InputError(f"{folder} needs Minari: pip install '.[minari]' in mftorch's folder") from None
    try:
        facts = MinariStorage.read_raw_metadata(folder)
        declared = {"observation_space", "action_space"} <= facts.keys()
        dataset = MinariDataset(folder if declared else _storage_of_arrays(folder, facts["data_format"]))
        episodes = list(dataset.iterate_episodes())
    except Exception as error:
        raise InputError(f"Cannot read the Minari dataset {folder}: {error!r}") from None
    if not episodes:
        raise InputError(f"The Minari dataset {folder} has no episodes.")
    observations = [episode.observations for episode in episodes]
    fields = {
        "observations": _joined(observations, slice(-1)),
        "next_observations": _joined(observations, slice(1, None)),
        "actions": _joined([episode.actions for episode in episodes]),
        "rewards": _joined([episode.rewards for episode in episodes]),
        "terminated": _joined([episode.terminations for episode in episodes]),
        "truncated": _joined([episode.truncations for episode in episodes]),
        "episode": np.repeat(np.arange(len(episodes)), [len(episode) for episode in episodes]),
    }
    if declared:
        fields |= {"observation_space": dataset.observation_space, "action_space": dataset.action_space}
    return _checked(folder, fields, dataset.id.rpartition("/")[2])


def _storage_of_arrays(folder: Path, form: str) -> Any:
    """Where the spaces are not stored, Minari would import and run the environment that the dataset names."""
    from gymnasium.spaces import Box
    from minari.dataset._storages import get_minari_storage

    return get_minari_storage(form)(folder, Box(-np.inf, np.inf, (1,)), Box(-np.inf, np.inf, (1,)))


def _joined(parts: list[Any], rows: slice = slice(None)) -> Any:
    if isinstance(parts[0], Mapping):
        return {key: _joined([part[key] for part in parts], rows) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(_joined(list(column), rows) for column in zip(*parts, strict=True))
    return np.concatenate([part[rows] for part in parts])


def _checked(path: Path, fields: dict[str, Any], name: str) -> Transitions:
    try:
        for field in ("observations", "next_observations", "actions"):
            if isinstance(fields[field], np.ndarray):
                numbers(fields[field], field)
        return Transitions(**fields, name=name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
