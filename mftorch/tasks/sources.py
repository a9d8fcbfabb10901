"""The ways to give a source of cheap samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from mftorch.data.tables import matching_files, read_transitions
from mftorch.data.transitions import Transitions
from mftorch.errors import InputError, suggestion
from mftorch.settings import checked
from mftorch.tasks.system import EnvLike

POLICIES = ("explore", "random", "learned")


@dataclass(frozen=True)
class Rollout:
    """An environment to draw source samples from.

    `explore` covers the reachable states with `steps` steps; where the state cannot be set, it learns
    as it plays. `random` and `learned` play `episodes` episodes, or else `steps` steps, with uniform actions or
    with a policy learned on this environment. `seed` is the source's own, so a sweep shares its samples.
    """

    env: EnvLike
    steps: int = 10_000
    episodes: int | None = None
    policy: str = "explore"
    seed: int = 0
    name: str | None = None
    whole: bool = field(default=False, repr=False)  # it was given as a bare environment, which may be played in

    def __post_init__(self) -> None:
        checked("steps", self.steps, int, 1)
        checked("seed", self.seed, int, 0)
        if self.policy not in POLICIES:
            raise InputError(f"There is no rollout policy '{self.policy}'. {suggestion(str(self.policy), POLICIES)}")
        if self.episodes is not None and checked("episodes", self.episodes, int, 1) and self.policy == "explore":
            raise InputError("A rollout of whole episodes needs policy='random' or policy='learned'.")


type SourceLike = Transitions | Rollout | PathLike[str] | EnvLike
type Sources = SourceLike | Sequence[SourceLike] | Mapping[str, SourceLike]


def named_sources(sources: Sources | None) -> dict[str, Transitions | Rollout]:
    """Each source under a name of its own. Files are read, and a pattern stands for all that it matches."""
    pairs: list[tuple[Any, Any]]
    if isinstance(sources, Mapping):
        pairs = list(sources.items())
    else:
        pairs = [(None, source) for source in (sources if isinstance(sources, list | tuple) else [sources])]
    found: dict[str, Transitions | Rollout] = {}
    for key, given in pairs:
        for source in [] if given is None else _expand(given, len(found)):
            stem = name = str(key or source.name or f"source_{len(found) + 1}")
            copies = 1
            while name in found or name == "target":
                copies += 1
                name = f"{stem}_{copies}"
            found[name] = source
    return found


def _expand(source: Any, position: int) -> list[Any]:
    if isinstance(source, Transitions | Rollout):
        return [source]
    if isinstance(source, PathLike) or (isinstance(source, str) and _is_path(source)):
        return [read_transitions(path) for path in matching_files(Path(source))]
    return [replace(Rollout(source, seed=position, whole=True), name=source if isinstance(source, str) else None)]


def _is_path(text: str) -> bool:
    """Whether `text` names files, and not a Gymnasium id such as `CartPole-v1` or `package.module:Plant-v0`."""
    return Path(text).exists() or "*" in text or (bool(Path(text).suffix) and ":" not in Path(text).name)
