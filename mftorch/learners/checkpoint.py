"""Checkpoints: tensors and plain values, read without executing anything that the file names."""

import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mftorch.data.files import CHECKPOINT, replacing, require_version
from mftorch.data.journal import JOURNAL, steps_after
from mftorch.data.samples import Samples
from mftorch.errors import InputError, MftorchError, MftorchWarning
from mftorch.learners.base import Learner
from mftorch.learners.catalogue import LEARNERS, Q_FUNCTIONS, built_in
from mftorch.models.gps.prior import KernelOption, MeanOption, Prior
from mftorch.models.q.q_function import QFunction
from mftorch.tasks.budget import Ledger
from mftorch.tasks.controller import Controller
from mftorch.tasks.encoding import require_same_observations
from mftorch.tasks.experience import Experience
from mftorch.tasks.guard import Guard
from mftorch.tasks.loop import Loop
from mftorch.tasks.spaces import describe, rebuild
from mftorch.tasks.task import Task

FORMAT = "mftorch checkpoint"
VERSION = 3
_COMPOSED = ("cheap_only", "fine_tuned", "fqi", "iwfqi", "mc", "mfmc", "pooled")


def save(learner: Learner, path: str | PathLike[str]) -> None:
    task, q, (settings, q_options) = learner.task, learner.q, learner.written_options()
    network, guard = getattr(q, "network", None), learner.domain.guard
    own_q = built_in(Q_FUNCTIONS, getattr(q, "name", None)) is not type(q)
    content = {
        "format": FORMAT,
        "version": VERSION,
        "learner": getattr(learner, "name", None),
        "class": type(learner).__qualname__,
        "settings": settings,
        "seed": learner.seed,
        "own_prior": learner.prior.own,
        "q": {
            "name": getattr(q, "name", None),
            "options": q_options,
            "own_class": type(q).__qualname__ if own_q else None,
            "own_network": None if network is None else getattr(network, "__qualname__", "a module of your own"),
        },
        "task": {
            "observation_space": describe(task.observations.space),
            "action_space": describe(task.actions.space),
            "action_levels": task.actions.levels,
            "actions_inferred": task.actions.inferred,
            "observation_names": [task.layout.names[column] for column in task.observations.places.argsort()],
            "periodic": {int(column): task.layout.periods[column] for column in np.flatnonzero(task.layout.periods)},
            "gamma": task.gamma,
            "cheap_data": learner.lacks_task or bool(task.sources or task.simulators or task.equations or task.loop),
            "masked": task.action_mask is not None,
            "controlled": bool(guard and guard.controlled) or bool(task.loop and task.loop.controlled),
            "loop": task.loop and task.loop.facts,
            "limited": bool(task.loop and task.loop.safe),
        },
        "values": None if learner.values is None else learner.values.state_dict(),
        "hopes": None if learner.behaviour_policy is None else learner.behaviour_policy.state_dict(),
        "guard": guard and guard.state_dict(),
        "usable": learner.domain.usable,
        "masks": task.masks.state_dict() if task.masks else None,
        "set_aside": learner.set_aside,
        "target": learner.experience.samples.arrays(),
        "changes": learner.changes,
        "ledger": asdict(learner.ledger),
        "history": learner.history,
        "state": learner.state_dict(),
    }
    with replacing(Path(path)) as file:
        torch.save(plain(content), file)


def load(
    path: str | PathLike[str],
    task: Task | None = None,
    *,
    device: str = "cpu",
    learner: Callable[..., Learner] | None = None,
    q: QFunction | None = None,
    network: Callable[[int], nn.Module] | None = None,
    action_mask: Callable[[Any], Any] | None = None,
    controller: Callable[[Any], Any] | None = None,
    covar_module: KernelOption = None,
    mean_module: MeanOption = None,
) -> Learner:
    """The learner saved at `path`, a checkpoint or a run folder. A folder's journal adds any later steps.

    Alone it can predict. With its `task` it can go on learning. Code is never stored, so name your own
    again: a `network`, a `q`, an `action_mask` or a `controller` that the policy follows (or the task that has them),
    and, to go on learning, a `learner` subclass, a `covar_module` or a `mean_module`.
    """
    with _opened(Path(path)) as content:
        kind = built_in(LEARNERS, content["learner"]) or _Policy
        settings = content["settings"]
        if learner is None:
            if task is not None and kind.__qualname__ != content["class"]:
                raise InputError(f"To go on learning, name its class again: learner={content['class']}.")
            settings = {item.name: settings[item.name] for item in fields(kind.Settings) if item.name in settings}
        prior = Prior(covar_module, mean_module)
        if task is not None:
            _require_prior(content, prior)
        settings = settings | {name: getattr(prior, name) for name in prior.own}
        given = task or _saved_task(content["task"], action_mask, controller)
        loaded = (learner or kind)(given, q=q or _q(content["q"], network), device=device, **settings)
        loaded.lacks_task = task is None and content["task"]["cheap_data"]
        _restore(loaded, content, Path(path))
        return loaded


def restore(learner: Learner, path: Path) -> None:
    """Put what is saved at `path` into a learner that was built as the saved one was."""
    with _opened(path) as content:
        _require_prior(content, learner.prior)
        _restore(learner, content, path)


@contextmanager
def _opened(path: Path) -> Iterator[dict[str, Any]]:
    file = path / CHECKPOINT if path.is_dir() else path
    content = read(file)
    try:
        yield _upgraded(content)
    except InputError as error:
        raise InputError(f"Cannot load {file}. {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
        raise InputError(f"{file} is not a whole mftorch checkpoint: {error!r}") from error


def _upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """Before version 3 a learner saved no choice of solver: it counted, or else it ran fitted Q-iteration."""
    if (
        content["version"] >= 3
        or content["learner"] not in _COMPOSED
        or not isinstance(state := content["state"], dict)
    ):
        return content
    counted = "surveys" in state
    choice = ["table" if counted else "fitted", content["settings"].get("low_steps", 20_000), False, 0.0]
    policy = state.get("low_values") if content["learner"] == "mfmc" else content["values"]
    kept = policy is not None and not policy.keys() & {"counted", "mapped"}
    return content | {"state": state | {"choice": choice, "solver": {"policy": policy if kept else None}}}


def read(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"its part {damaged} fails its checksum")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except pickle.UnpicklingError:
        raise InputError(f"{path} was refused: it holds Python objects, and loading those could run code.") from None
    except Exception as error:
        raise InputError(f"{path} is incomplete, damaged or not a checkpoint: {error}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InputError(f"{path} is not an mftorch checkpoint.")
    require_version(path, content.get("version"), VERSION)
    return content


class _Policy(Learner):
    """Stands in for a learner class that is not built in, so that its policy still loads."""

    takes_continuous_actions = takes_loops = True

    def update(self, rng: np.random.Generator) -> Any:
        raise InputError("To go on learning, name the learner's class: load(path, task, learner=...).")


def _saved_task(
    facts: dict[str, Any],
    action_mask: Callable[[Any], Any] | None = None,
    controller: Callable[[Any], Any] | None = None,
) -> Task:
    spaces: dict[str, Any] = {name: rebuild(facts[name]) for name in ("observation_space", "action_space")}
    kept = {name: facts[name] for name in ("action_levels", "observation_names", "gamma")}
    task = Task(**spaces, **kept, action_mask=action_mask)
    task.actions.inferred = facts.get("actions_inferred", False)
    task.layout.periods[list(facts["periodic"])] = list(facts["periodic"].values())
    loop = facts.get("loop")
    if controller is not None and (not loop or loop["controlled"]):
        task.controller = Controller(controller, task.observations, task.actions)
    if loop:
        task.loop = Loop(task, None, loop["history"], loop["max_action_change"])
    return task


def _require_same_task(facts: dict[str, Any], task: Task) -> None:
    saved = _saved_task(facts)
    require_same_observations(saved.observations, task.observations, "It")
    if saved.actions.facts != task.actions.facts:
        raise InputError(f"Its actions are {saved.actions}, but the task's are {task.actions}.")
    if not np.array_equal(saved.layout.periods, task.layout.periods):
        if not np.array_equal(saved.layout.periods[task.observations.places], task.layout.periods):
            raise InputError(f"Its periodic columns are {facts['periodic']}, and the task's differ.")
        # Versions 1 and 2 laid the periods of a Dict over its sorted keys, and the policy was fitted so.
        task.layout.periods[:] = saved.layout.periods
        warnings.warn("This run has its periods on other Dict keys than the task. It keeps them.", MftorchWarning, 2)
    if facts["masked"] and task.action_mask is None:
        raise InputError("Its policy obeys an action mask. Pass action_mask=, or the task that has it.")
    if facts.get("controlled") and task.controller is None:
        raise InputError(
            "Its policy follows a controller where evidence is lacking, and needs it. Pass controller=, or its task."
        )


def _require_prior(content: dict[str, Any], prior: Prior) -> None:
    if missing := [f"{name}=" for name in content.get("own_prior", []) if name not in prior.own]:
        raise InputError(f"Its Gaussian processes are your own. To go on learning, pass {' and '.join(missing)} again.")


def _q(facts: dict[str, Any], network: Callable[[int], nn.Module] | None) -> QFunction:
    if facts["own_class"]:
        raise InputError(f"Its Q-function is a {facts['own_class']}. Pass one again as q=.")
    if facts["own_network"] and network is None:
        raise InputError(f"Its network is {facts['own_network']}. Pass that again as network=.")
    return built_in(Q_FUNCTIONS, facts["name"])(**facts["options"], **({} if network is None else {"network": network}))


def _restore(learner: Learner, content: dict[str, Any], path: Path) -> None:
    task, learner.seed = learner.task, content["seed"]
    _require_same_task(content["task"], task)
    if content["task"].get("limited") and not (learner.lacks_task or (task.loop and task.loop.safe)):
        raise InputError("It was learned within limits, and the task has none. Give safe= again.")
    if content["task"].get("loop") != (task.loop and task.loop.facts):
        message = "controller, history or max_action_change has changed, so the policy is learned anew from the steps."
        warnings.warn(message, MftorchWarning, 2)
        content = content | {"values": None, "hopes": None, "state": {}, "guard": None}
    if content["values"] is not None:
        learner.values = learner.restore_values(content["values"])
    if content.get("hopes") is not None:
        learner.behaviour_policy = learner.restore_values(content["hopes"])
    learner.domain.usable = content["usable"].numpy() | (task.high is not None)
    learner.domain.guard = content.get("guard") and Guard.restore(content["guard"], task)
    if content.get("masks") is not None and task.masks is not None:
        task.masks.load_state_dict(content["masks"])
    learner.experience = Experience(len(task.layout), task.actions)
    learner.experience.extend(Samples.from_tensors(content["target"]))
    learner.experience.changes = content.get("changes", [])
    learner.ledger, learner.history = Ledger(**content["ledger"]), content["history"]
    learner.set_aside = content.get("set_aside", [])
    learner.load_state_dict(content["state"])
    if path.is_dir() and (path / JOURNAL).exists():
        samples, entries = steps_after(path / JOURNAL, learner.ledger.high_steps)
        learner.experience.extend(samples)
        for good, stepped, first, seconds in entries:
            learner.ledger.count(first, seconds) if good else learner.ledger.count_failure(stepped, seconds)


def plain(value: Any) -> Any:
    """`value` in the types that can be read back safely."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().clone()
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise MftorchError(f"A checkpoint cannot hold a {type(value).__name__}. Use tensors, arrays and plain values.")
