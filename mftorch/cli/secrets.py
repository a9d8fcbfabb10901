"""Keeping the values of environment variables, which may be passwords, out of every file that a run writes."""

import os
import re
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mftorch.errors import InputError

_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
_OF_THIS_JOB = re.compile(r"\$\{(?:hydra|now|unique):[^${}]*\}")  # these cannot be resolved again later
_SHORTEST_SECRET = 4  # a shorter value would be found in any text


def resolved(node: DictConfig) -> Any:
    """The values themselves, for building a run and never for writing."""
    try:
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        unset = re.search(r"Environment variable '(\w+)' not found", str(error))
        cause = f"it reads the environment variable {unset[1]}, which is not set" if unset else error.msg
        raise InputError(f"Cannot resolve {error.full_key}: {str(cause).splitlines()[0]}.") from None


def storable(config: DictConfig) -> dict[str, Any]:
    """The resolved config, except that whatever depends on an environment variable remains an interpolation."""
    raw = OmegaConf.to_container(config)
    return _storable(raw, resolved(config), OmegaConf.create(_without_variables(raw)))


def masked(text: str, config: DictConfig) -> str:
    """`text`, such as an error's message, with a reference in place of each variable that the config reads."""
    values = {name: os.environ.get(name, "") for name in _VARIABLE.findall(OmegaConf.to_yaml(config))}
    for name in sorted(values, key=lambda name: -len(values[name])):
        if len(value := values[name]) >= _SHORTEST_SECRET:
            for spelling in (value, repr(value)[1:-1]):
                text = text.replace(spelling, f"${{oc.env:{name}}}")
    return text


def _without_variables(raw: Any) -> Any:
    if isinstance(raw, dict):
        return {key: _without_variables(value) for key, value in raw.items()}
    if isinstance(raw, list):
        return [_without_variables(value) for value in raw]
    return "???" if isinstance(raw, str) and "oc.env" in raw else raw


def _storable(raw: Any, values: Any, blind: DictConfig | ListConfig) -> Any:
    """A value is stored if `blind`, the config that knows no variables, arrives at it too."""

    def entry(key: Any) -> Any:
        if isinstance(raw[key], dict | list):
            return _storable(raw[key], values[key], blind[key])
        if not (isinstance(raw[key], str) and "${" in raw[key]):
            return raw[key]
        try:
            found = blind[key]
            found = OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found
            if found == values[key] and "${" not in str(found):
                return found
        except OmegaConfBaseException:
            pass
        return _OF_THIS_JOB.sub(lambda match: str(OmegaConf.create([match[0]])[0]), raw[key])

    return {key: entry(key) for key in raw} if isinstance(raw, dict) else [entry(key) for key in range(len(raw))]
