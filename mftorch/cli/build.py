"""From a composed config to a learner."""

import sys
from pkgutil import resolve_name
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from mftorch.errors import InputError, MftorchError
from mftorch.learners.base import Learner

# Options that hold code, which a config gives as an import path
_CODE = ("state_map", "action_mask", "network")


def build_learner(config: DictConfig, home: str) -> Learner:
    """`home` is the folder in which the command was typed; modules there can be imported."""
    if home not in sys.path:
        sys.path.insert(0, home)
    task = _build(config.env, "env")
    return _build(config.learner, "learner", task, q=_build(config.q, "q"), seed=config.seed, device=config.device)


def _build(node: DictConfig, group: str, *arguments: Any, **given: Any) -> Any:
    options: Any = OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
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
    if isinstance(value, str) and (name in _CODE or (name in ("high", "low") and _is_import_path(value))):
        return _import(value, f"{group}.{name}")
    if isinstance(value, dict) and "_target_" not in value:
        return {key: _value(item, name, group) for key, item in value.items()}
    if not isinstance(value, dict):
        return value
    try:
        # A network is made later, when the number of its inputs is known.
        return instantiate(value | ({"_partial_": True} if name == "network" else {}), _convert_="all")
    except InstantiationException as error:
        if isinstance(error.__cause__, MftorchError):
            raise error.__cause__ from None
        raise InputError(f"Cannot make {group}.{name} from {value['_target_']}: {error.__cause__!r}") from None


def _is_import_path(text: str) -> bool:
    """`plants.make_plant` is one; the Gymnasium ids `CartPole-v1` and `plants:Plant-v0` are not."""
    return "." in text and all(part.isidentifier() for part in text.split("."))


def _import(path: str, option: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {option}={path}: {error}") from None
