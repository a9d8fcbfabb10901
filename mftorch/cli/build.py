"""From a composed config to a learner."""

import re
import sys
from dataclasses import fields
from functools import partial
from pkgutil import resolve_name
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS, instantiate
from omegaconf import DictConfig

from mftorch.cli.secrets import masked, resolved
from mftorch.errors import InputError, MftorchError, suggestion
from mftorch.learners.base import Learner
from mftorch.learners.baselines import CheapOnly, ControllerOnly, FineTuned, Pooled
from mftorch.learners.mc import MC
from mftorch.settings import BaselineSettings
from mftorch.tasks.task import Task
from mftorch.transfer.source_samples import sources_of

# Options that hold code, which a config gives as an import path. A module is made later, when its inputs are known.
_MODULES = ("network", "covar_module", "mean_module")
_CODE = ("_target_", "state_map", "action_mask", *_MODULES, "dynamics", "controller", "safe")
BASELINES = {"cheap_only": CheapOnly, "pooled": Pooled, "fine_tuned": FineTuned}
METHODS = ("learner", "high_only", *BASELINES, "controller")


def build_learner(config: DictConfig, home: str) -> Learner:
    """`home` is the folder in which the command was typed; modules there can be imported."""
    if home not in sys.path:
        sys.path.insert(0, home)
    if (method := config.get("method", "learner")) not in METHODS:
        raise InputError(f"There is no method '{method}'. {suggestion(str(method), METHODS)}")
    task = _build(config.env, "env")
    if not isinstance(task, Task):
        raise InputError(f"env._target_ must make a mftorch.Task, not a {type(task).__name__}. See env=gym.")
    common = {"q": _build(config.q, "q"), "seed": config.seed, "device": config.device}
    if method == "controller":
        return ControllerOnly(task, **common)
    learner = _build(config.learner, "learner", task.without_cheap_data() if method == "high_only" else task, **common)
    learner.conceal = partial(masked, config=config)
    if method not in BASELINES:
        return learner
    names = {item.name for item in fields(BaselineSettings)} & vars(learner.settings).keys()
    shared = {name: getattr(learner.settings, name) for name in names if getattr(learner.settings, name) != "table"}
    simulator = isinstance(learner, MC) or not sources_of(task)
    return BASELINES[method](task, simulator=simulator, **common, **shared)


def names_code(option: str, value: Any) -> bool:
    """Whether building this value imports what it names. In a Gymnasium id, a colon follows a module."""
    if not isinstance(value, str):
        return False
    return (
        option in _CODE
        or _is_import_path(option, value)
        or (option in ("high", "low", "env", "sources") and ":" in value)
    )


def _build(node: DictConfig, group: str, *arguments: Any, **given: Any) -> Any:
    options: Any = resolved(node)
    if "_target_" not in options:
        raise InputError(f"The {group} config has no _target_.")
    target = _import(options.pop("_target_"), f"{group}._target_")
    options = {name: _value(value, name, group) for name, value in options.items() if value is not None}
    try:
        return target(*arguments, **options, **given)
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        raise InputError(f"In the {group} config: {error}") from None


def _value(value: Any, name: str, group: str) -> Any:
    if isinstance(value, list):
        return [_value(item, name, group) for item in value]
    if isinstance(value, str) and (name in _CODE or _is_import_path(name, value)):
        return _import(value, f"{group}.{name}")
    if isinstance(value, dict) and "_target_" not in value:
        return {key: _value(item, name, group) for key, item in value.items()}
    if not isinstance(value, dict):
        return value
    try:
        node = value | ({"_partial_": True} if name in _MODULES else {})
        return instantiate(node, _convert_="all", _execution_whitelist_=UNSAFE_DISABLE_EXECUTION_CHECKS)
    except InstantiationException as error:
        if isinstance(error.__cause__, MftorchError):
            raise error.__cause__ from None
        raise InputError(f"Cannot make {group}.{name} from {value['_target_']}: {error.__cause__!r}") from None


def _is_import_path(option: str, text: str) -> bool:
    """`plants.make_plant` is one, and the Gymnasium id `plants:Plant-v0` is not. A reward may be a column's
    name, so there only `costs:reward` is."""
    mark = {"high": ".", "low": ".", "reward": ":"}.get(option)
    return mark is not None and mark in text and all(part.isidentifier() for part in re.split("[.:]", text))


def _import(path: str, option: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {option}={path}: {error}") from None
