"""Finding the configs, and filling them with the defaults of the Python API."""

import sys
import uuid
from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from mftorch import paper_settings, settings
from mftorch.cli.messages import plain_messages
from mftorch.errors import InputError, suggestion

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

# Null leaves each of these to the task.
_BUILT_IN = ("sources", "low", "target", "gamma", "horizon")
_TASK = (
    "high",
    *_BUILT_IN,
    "state_map",
    "action_levels",
    "action_mask",
    "periodic",
    "observation_names",
    "score",
)


def launch(job: Callable[[DictConfig], Any], arguments: list[str]) -> None:
    """Let Hydra compose the command-line `arguments` and call `job` with each config."""
    _register()
    folders = ArgumentParser(add_help=False, allow_abbrev=False)
    folders.add_argument("--config-dir", "-cd", type=Path)
    if own := folders.parse_known_args(arguments)[0].config_dir:
        _refuse_shadowed(own)

    def checked_job(config: DictConfig) -> Any:
        with plain_messages():
            _refuse_unknown(config)
            return job(config)

    original, sys.argv = sys.argv, ["mftorch", *arguments]
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(checked_job)()
    finally:
        sys.argv = original


def _register() -> None:
    options = {name: asdict(kind()) for name, kind in (settings.CONFIGS | paper_settings.CONFIGS).items()}
    for name, node in (options | {"built_in": dict.fromkeys(_BUILT_IN), "task": dict.fromkeys(_TASK)}).items():
        ConfigStore.instance().store(name, node, group="hydra/options")
    # Runs started in the same second must not share a folder.
    unique = uuid.uuid4().hex[:6]
    OmegaConf.register_new_resolver("unique", lambda: unique, replace=True)


def _refuse_shadowed(folder: Path) -> None:
    """Hydra would silently prefer the built-in config of the same name."""
    for path in sorted(folder.glob("*/*.yaml")) + sorted(folder.glob("*.yaml")):
        if (twin := CONF / path.relative_to(folder)).exists() and not twin.samefile(path):
            raise InputError(f"{path} has the name of a built-in config and would be ignored. Rename it.")


def _refuse_unknown(config: DictConfig) -> None:
    """Hydra accepts any key from a user's file or after a plus sign. A key of the user's own at the top is
    fine, for interpolation, unless it looks like a misspelling."""
    known: Any = OmegaConf.load(CONF / "config.yaml")
    top = [*known, "env", "learner", "q"]
    for key in map(str, config):
        if key not in top and get_close_matches(key, top, cutoff=0.75):
            raise InputError(f"There is no option '{key}'. {suggestion(key, top)}")
        if key != "hydra" and isinstance(known.get(key), DictConfig):
            if not isinstance(config[key], DictConfig):
                raise InputError(f"{key} is a group of options: {', '.join(f'{key}.{name}' for name in known[key])}.")
            for name in config[key].keys() - known[key].keys():
                raise InputError(f"There is no option '{key}.{name}'. {suggestion(name, known[key])}")
