"""The learner of a run folder, rebuilt without running anything on the folder's say."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from mftorch import envs
from mftorch.cli.build import build_learner, names_code
from mftorch.cli.config import CONF, Line
from mftorch.cli.secrets import masked, resolved, storable
from mftorch.data.files import CHECKPOINT
from mftorch.errors import InputError, suggestion
from mftorch.experiments.folder import CONFIG, write_text
from mftorch.learners.base import Learner
from mftorch.learners.checkpoint import restore

_GROUPS = ("env", "learner", "q")
# Earlier run folders name these classes by their modules.
_INNER_NAME = re.compile(r"mftorch\.(?:learners|models)\.\w+\.(MCRL|MFMCRL|PaperFQI|PaperIWFQI|RBT|SDT|Table|Trees)")


def learner_of(folder: Path, arguments: list[str] | Line) -> tuple[Learner, DictConfig]:
    """`arguments` may change the saved config, and must name again any code in it that is not built in."""
    line = arguments if isinstance(arguments, Line) else Line.parse(arguments)[0]
    config = OmegaConf.create(saved_config(folder))
    named = _apply(line, config)
    trusted = _built_in_code()
    own = [(key, masked(value, config)) for key, value in _code(resolved(config), "") if value not in trusted]
    if unnamed := [f"{key}={value}" for key, value in own if not any(f"{key}.".startswith(f"{n}.") for n in named)]:
        typed = f"add {shlex.join(unnamed)}, or " if all(re.fullmatch(r"[\w.]+=\S+", text) for text in unnamed) else ""
        raise InputError(
            f"{folder / CONFIG} names code that is not part of mftorch, and a file's word is not enough to run it: "
            f"{', '.join(dict.fromkeys(value for _, value in own))}.\n"
            f"If it is yours, name it again: {typed}repeat the options that the run was started with."
        )
    learner = build_learner(config, str(Path.cwd()))
    if (folder / CHECKPOINT).exists():
        restore(learner, folder)
    return learner, config


def saved_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.exists():
        python = " A run that Python started is loaded and resumed from Python." * (folder / CHECKPOINT).exists()
        raise InputError(f"There is no {CONFIG} in {folder}, so it is not the folder of one run.{python}")
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if not isinstance(config, dict) or not all(isinstance(config.get(group), dict) for group in _GROUPS):
        raise InputError(f"{path} is not the config of a run.")
    for node in (config["learner"], config["q"]):
        if old := _INNER_NAME.fullmatch(str(node.get("_target_"))):
            node["_target_"] = f"mftorch.{old[1]}"
    return config


def save_config(config: DictConfig, folder: Path) -> None:
    write_text(folder / CONFIG, OmegaConf.to_yaml(storable(config)))


def _apply(line: Line, config: DictConfig) -> list[str]:
    """Change the config as the line says, and return the keys that it set."""
    named, overrides = [], line.parsed()
    groups = [o.key_or_group for o in overrides if o.key_or_group in (*_GROUPS, "experiment")]
    if groups or line.name != "config":
        composed = storable(line.compose())
        config.update({key: node for key, node in composed.items() if key not in config})  # for interpolations
        for group in _GROUPS if "experiment" in groups or line.name != "config" else groups:
            config[group] = composed[group]
            named.append(group)
    for override in overrides:
        key = override.key_or_group
        if key in groups or key.startswith("hydra") or override.is_delete():
            continue
        if not override.is_add() and not _has(config, key):
            raise InputError(f"The run has no option '{key}'. {suggestion(key, _keys(OmegaConf.to_container(config)))}")
        OmegaConf.update(config, key, override.value(), merge=False)
        named.append(key)
    return named


def _has(config: DictConfig, key: str) -> bool:
    """Without resolving it, since the variable that it reads may no longer be set."""
    parent, _, name = key.rpartition(".")
    if isinstance(node := OmegaConf.select(config, parent), DictConfig):
        return name in list(node)
    return OmegaConf.select(config, key, default=...) is not ...


def _keys(config: Any) -> list[str]:
    return [*config, *(f"{group}.{key}" for group, node in config.items() if isinstance(node, dict) for key in node)]


def _code(node: Any, key: str, option: str = "") -> Iterator[tuple[str, str]]:
    """The key and the value of everything below `node` that building it would import."""
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            inherited = isinstance(node, list) or (option == "sources" and name != "_target_")
            yield from _code(child, f"{key}.{name}".lstrip("."), option if inherited else str(name))
    elif names_code(option, node):
        yield key, node


def _built_in_code() -> set[str]:
    shipped = (re.findall(r"^_target_: (\S+)", path.read_text(), re.MULTILINE) for path in CONF.glob("*/*.yaml"))
    return {"mftorch.Rollout", *(f"mftorch.envs.{name}" for name in envs.__all__)}.union(*shipped)
