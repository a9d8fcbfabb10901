"""Finding the configs, and filling them with the defaults of the Python API."""

import re
import sys
import uuid
import zlib
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from mftorch import settings
from mftorch.cli.messages import plain_messages
from mftorch.cli.secrets import resolved
from mftorch.errors import InputError, suggestion
from mftorch.papers import settings as paper_settings

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_OPTIONS = settings.CONFIGS | paper_settings.CONFIGS
_NUMBERS = {
    "seed": (int, 0),
    "threads": (int, 1),
    "budget.episodes": (int, 0),
    "budget.steps": (int, 0),
    "budget.seconds": (float, 0),
    "eval.episodes": (int, 0),
    "eval.points": (int, 1),
}

# Null leaves each of these to the task.
_LOOP = ("controller", "safe", "history", "max_action_change")
_BUILT_IN = ("sources", "low", "target", "parameters", "reward", "gamma", "horizon", "workers", *_LOOP)
_TASK = ("high", *_BUILT_IN, "state_map", "action_levels", "action_mask", "periodic", "observation_names", "score")


@dataclass(frozen=True)
class Line:
    """A command line: Hydra's overrides, and the flags that say where its configs are."""

    overrides: list[str]
    folder: Path | None = None
    name: str = "config"
    multirun: bool = False

    @classmethod
    def parse(cls, arguments: list[str]) -> tuple[Line, list[str]]:
        """The line, and any further flags, which are Hydra's."""
        parser = _with_line(ArgumentParser(add_help=False, allow_abbrev=False))
        given, rest = parser.parse_known_intermixed_args(arguments)
        return cls._of(given), rest

    @classmethod
    def of_command(cls, parser: ArgumentParser, arguments: list[str]) -> tuple[Line, Namespace]:
        """The line, and the command's own options, which `parser` declares."""
        given = _with_line(parser).parse_intermixed_args(arguments)
        return cls._of(given), given

    @classmethod
    def _of(cls, given: Namespace) -> Line:
        if given.config_dir is not None:
            _refuse_shadowed(given.config_dir)
        return cls(given.overrides, given.config_dir, given.config_name, given.multirun)

    def plus(self, *overrides: str) -> Line:
        return replace(self, overrides=[*self.overrides, *overrides])

    def parsed(self) -> list[Override]:
        try:
            return OverridesParser.create().parse_overrides(self.overrides)
        except HydraException as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"Cannot read the option {getattr(error, 'override', '')!r}: {cause}.") from None

    def sets(self, key: str) -> bool:
        return any(override.key_or_group == key for override in self.parsed())

    def compose(self, with_hydra: bool = False) -> DictConfig:
        """The config of a run, or of a sweep's first run."""
        _register()
        single = [] if self.folder is None else [f"hydra.searchpath=[{quoted(f'file://{self.folder.resolve()}')}]"]
        for override in self.parsed():
            if not override.is_sweep_override():
                single.append(str(override.input_line))
            elif override.is_choice_sweep() or override.is_range_sweep():
                with suppress(HydraException, StopIteration):  # a glob has no first value until Hydra runs
                    single.append(f"{override.get_key_element()}={next(override.sweep_string_iterator())}")
        try:
            config = self._compose(single, with_hydra)
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            raise InputError(self._explain(error, single)) from None
        _refuse_unknown(config)
        return config

    def _compose(self, overrides: list[str], with_hydra: bool) -> DictConfig:
        root = CONF
        if self.name != "config" and self.folder is not None:
            root, overrides = self.folder.resolve(), [f"hydra.searchpath=[{quoted(f'file://{CONF}')}]", *overrides[1:]]
        with hydra.initialize_config_dir(str(root)):
            return hydra.compose(self.name, overrides, return_hydra_config=with_hydra)

    def _explain(self, error: Exception, overrides: list[str]) -> str:
        if unknown := re.match(r"Could not override '([\w.]+)'", str(error)):
            group, _, name = unknown[1].rpartition(".")
            with suppress(HydraException):
                rest = self._compose([text for text in overrides if not text.startswith(f"{unknown[1]}=")], True)
                if isinstance(node := OmegaConf.select(rest, group), DictConfig):
                    choices = [str(key) for key in node if key != "_target_"]
                    own = f" An option of your own class is added with +{unknown[1]}=..." if "_target_" in node else ""
                    return f"There is no option '{unknown[1]}'. {suggestion(name, choices)}{own}"
        return re.sub(r"\s*\n\s+", " ", str(error).split("Config search path")[0]).strip()


def compose(overrides: list[str]) -> DictConfig:
    return Line(overrides).compose()


def quoted(text: object) -> str:
    """Text as the value of an override."""
    return QuotedString(str(text), Quote.single).with_quotes()


def launch(job: Callable[[DictConfig], Any], arguments: list[str] | Line) -> None:
    """Let Hydra compose the command line and call `job` with each config. A config is the user's own program, and may
    name any code. One that comes from a run folder is checked in `saved.py`."""
    line, flags = (arguments, []) if isinstance(arguments, Line) else Line.parse(arguments)
    if not flags:
        _require_folder(line.compose(with_hydra=True), line.multirun)
        folder = [] if line.folder is None else ["--config-dir", str(line.folder)]
        arguments = [*folder, "--config-name", line.name, *["--multirun"] * line.multirun, *line.overrides]
    assert isinstance(arguments, list)
    _register()

    def checked_job(config: DictConfig) -> Any:
        with plain_messages():
            return job(config)

    original, sys.argv = sys.argv, ["mftorch", *arguments]
    try:
        hydra.main(str(CONF), "config", execution_whitelist=UNSAFE_DISABLE_EXECUTION_CHECKS)(checked_job)()
    finally:
        sys.argv = original


def _require_folder(config: DictConfig, multirun: bool) -> None:
    """Hydra makes a run's folder before the job starts, and would answer a failure with a traceback."""
    node: Any = config.hydra.sweep if multirun else config.hydra.run
    with suppress(OmegaConfBaseException):  # it may be named after what only the job knows
        folder, raw = Path(str(node.dir)).absolute(), str(OmegaConf.to_container(node, resolve=False)["dir"])  # type: ignore[call-overload,index]
        try:
            (folder.parent if "${" in raw else folder).mkdir(parents=True, exist_ok=True)
            with TemporaryFile(dir=folder.parent if "${" in raw else folder):
                pass
        except OSError as error:
            raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from None


def options_of(target: object) -> type[settings.Options] | None:
    """The options of the built-in learner or Q-function that this _target_ names, without importing it."""
    for name, kind in _OPTIONS.items():
        if any(f"_target_: {target}\n" in path.read_text() for path in CONF.glob(f"*/{name}.yaml")):
            return kind
    return None


def check_values(config: DictConfig) -> None:
    """Refuse numbers that are out of range now, and not after the second that PyTorch takes to load."""
    for key, (kind, least) in _NUMBERS.items():
        if (value := OmegaConf.select(config, key)) is not None:
            settings.checked(key, value, kind, least)
    for node in (config.get("learner"), config.get("q")):
        if isinstance(node, DictConfig) and (options := options_of(node.get("_target_"))):
            given: Any = resolved(node)
            options(**{item.name: given[item.name] for item in fields(options) if given.get(item.name) is not None})


def _with_line(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("overrides", nargs="*", metavar="name=value", help="as for a single run")
    parser.add_argument("--config-dir", "-cd", type=Path, help="a folder of your own configs")
    parser.add_argument("--config-name", "-cn", default="config", help=SUPPRESS)
    parser.add_argument("--multirun", "-m", action="store_true", help=SUPPRESS)
    return parser


def _register() -> None:
    options = {name: asdict(kind()) for name, kind in _OPTIONS.items()}
    for name, node in (options | {"built_in": dict.fromkeys(_BUILT_IN), "task": dict.fromkeys(_TASK)}).items():
        ConfigStore.instance().store(name, node, group="hydra/options", replace=True)
    # Runs started in the same second must not share a folder.
    unique = uuid.uuid4().hex[:6]
    OmegaConf.register_resolver("unique", lambda: unique, replace=True)
    OmegaConf.register_resolver("swept", _swept, replace=True)


def _swept(*, _root_: DictConfig) -> str:
    """A folder name for the swept overrides, which may hold slashes and be of any length. Hydra's own name for them
    would spell out the environment variables that they read."""
    node = _root_.hydra if "hydra" in _root_ else HydraConfig.get()
    given: Any = OmegaConf.to_container(node.overrides.task, resolve=False)
    fixed = set(node.job.config.override_dirname.exclude_keys)
    text = ",".join(sorted(str(each.input_line) for each in Line(given).parsed() if each.key_or_group not in fixed))
    plain = re.sub(r"[^\w=,.+-]", "_", text)[:120]
    return plain or "run" if plain == text else f"{plain}_{zlib.crc32(text.encode()):08x}"


def _refuse_shadowed(folder: Path) -> None:
    """Hydra would silently prefer the built-in config of the same name."""
    if not folder.is_dir():
        raise InputError(f"There is no config folder {folder}.")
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
